"""On a card, the first call autotunes, and later ones replay a CUDA graph."""

import numpy as np
import pytest
from support.updates import one_write_a_row, scatters, slice_assignments

from planish.errors import ExecutionError
from planish.ir.graph import SliceUpdate


@pytest.mark.parametrize("axis", [0, 1])
def test_slice_assignments(gpu, axis):
    slice_assignments(axis).check({}, {}, {}, device=gpu)


@pytest.mark.parametrize("read_again", [False, True])
def test_a_chain_of_scatters(gpu, read_again):
    source = scatters(read_again)
    source.check(*[source.feeds() | {"at": np.int64([2, 1, 39])}] * 3, device=gpu)


@pytest.mark.parametrize("shape", [[1, 5], [19, 5], [3, 5, 20], [1, 5, 2, 3]])
def test_updates_that_cannot_meet_run_in_parallel(gpu, shape):
    source = one_write_a_row(shape)
    assert [type(kernel) for kernel in source.kernels()] == [SliceUpdate]
    feeds = source.feeds() | {"at": np.arange(shape[0]) * 3 % 10 - 5}
    program = source.check(feeds, device=gpu)
    feeds["at"][-1] = 5
    with pytest.raises(ExecutionError, match="index out of range"):
        program.run(feeds)
