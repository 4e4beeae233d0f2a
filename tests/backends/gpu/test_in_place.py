"""On a card, the first call autotunes, and later ones replay a CUDA graph."""

import numpy as np
import pytest
from support.built import Built, weight
from support.updates import one_write_a_row, scatters, slice_assignments

from planish.errors import ExecutionError
from planish.ir.graph import SliceUpdate
from planish.ops.core import linear, scatter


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


@pytest.mark.parametrize("rows", [1, 3])
def test_the_writes_of_all_layers_are_checked_by_the_first_kernel(gpu, rows):
    def layers(x, cache, first, second):
        for at in (first, second):
            x = linear.matmul(x, weight(x, 16, 16))
            cache = scatter.scatter(cache, x, lambda i, j, at=at: (at[i], j))
        return cache

    places = {"first": np.arange(rows), "second": np.arange(rows) - 4}
    source = Built(layers, x=[rows, 16], cache=[8, 16], **dict.fromkeys(places, ("int64", [rows])))
    feeds = source.feeds() | places
    program = source.check(feeds, device=gpu)
    [runner] = program._variants[0].runners.values()
    assert runner.launches.fallible == 1
    for name in places:
        with pytest.raises(ExecutionError, match="index out of range"):
            program.run(feeds | {name: np.arange(9 - rows, 9)})
