import numpy as np
import pytest
from support.built import Built
from support.updates import elements_written, one_write_a_row, scatters, slice_assignments

from planish.errors import ExecutionError
from planish.ir.graph import SliceUpdate
from planish.ops.core import elementwise, parts

AT = np.int64([2, 1, 39])


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("axis", [0, 1])
def test_slice_assignments_cost_what_they_write(axis, dtype):
    source = slice_assignments(axis, dtype)
    assert elements_written(source) < 2 * 96 * 192
    source.check(tolerance=1e-3)


def test_slice_assignments_to_a_tensor_of_any_length():
    slice_assignments(1, rows="n").check({"n": 3}, {"n": 0}, {"n": 100})


def test_assignments_that_fuse_are_written_apart():
    def assign(x, new):
        y = elementwise.pointwise(lambda a: -a, x)
        for start in (0, 1, 30, 50, 94):
            y = parts.with_slice(y, new, 0, start, 1)
        return y

    source = Built(assign, x=[96, 192], new=[2, 192])
    assert [kernel.in_place for kernel in source.kernels()] == [False, *[True] * 4]
    source.check()


def test_a_chain_of_scatters_copies_its_input_once():
    source = scatters()
    assert elements_written(source) < 2 * 40 * 24
    feeds = source.feeds() | {"at": AT}
    program, before = source.check(feeds), feeds["x"].copy()
    program.run(feeds)
    np.testing.assert_array_equal(feeds["x"], before)
    with pytest.raises(ExecutionError, match="index out of range"):
        program.run(feeds | {"at": AT + 1})


def test_a_value_that_is_read_later_is_not_overwritten():
    source = scatters(read_again=True)
    source.check(source.feeds() | {"at": AT})


@pytest.mark.parametrize("shape", [[1, 5], [19, 5], [3, 5, 20], [1, 5, 2, 3]])
def test_updates_that_cannot_meet_run_in_parallel(shape):
    source = one_write_a_row(shape)
    assert [type(kernel) for kernel in source.kernels()] == [SliceUpdate]
    feeds = source.feeds() | {"at": np.arange(shape[0]) * 3 % 10 - 5}
    program = source.check(feeds)
    feeds["at"][-1] = 5
    with pytest.raises(ExecutionError, match="index out of range"):
        program.run(feeds)
