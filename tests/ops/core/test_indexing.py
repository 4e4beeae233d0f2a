import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.onnx_models import agree, run, shaped

from planish import PlanishError


@pytest.mark.parametrize(
    "indices", [0, -1, [0, 2], [2, 1, 0], [-1, 0], [[1, 1], [0, 2]], [1, -2, 2]]
)
def test_gather_by_constant_and_by_fed_indices(indices):
    runs = shaped((2, 3, 4), (1, 7, 1))
    agree("y = Gather<axis=-2>(x, i)", *runs, i=indices)
    agree("y = Gather<axis=-2>(x, i)", *({"i": np.int32(indices), **feeds} for feeds in runs))


def test_gathers_with_empty_and_partial_indices():
    agree("y = Gather(x, i)", {"x": noise(3, 2), "i": np.zeros((0, 4), np.int64)})
    agree(
        "y = GatherElements<axis=1>(x, i)", {"x": noise(4, 3), "i": [[2, -3, 0, 1], [0, 0, 1, -1]]}
    )
    agree("y = GatherND<batch_dims=1>(x, i)", {"x": noise(2, 3, 4), "i": [[[-1], [0]], [[1], [2]]]})


@pytest.mark.parametrize("index", [3, -4, 2**40, -(2**63)])
@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize(
    "node",
    [
        "Gather(x, i)",
        "GatherElements(x, i)",
        "GatherND(x, i)",
        "ScatterElements(x, i, one)",
        'ScatterND<reduction="add">(x, i, zero)',
    ],
)
def test_an_index_out_of_range_is_an_error(node, fed, index):
    feeds, constants = ({"i": [index]}, {}) if fed else ({}, {"i": [index]})
    with pytest.raises(PlanishError, match="out of range"):
        run(f"y = {node}", {"x": noise(3), **feeds}, one=[1.0], zero=0.0, **constants)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_with_repeated_indices(reduction):
    runs = [
        {"x": noise(3, 5), "i": [[0, -1, 4], [2, 2, 2]], "u": noise(2, 3)},
        {"x": noise(1, 1), "i": [[0, 0]], "u": noise(1, 2)},
        {"x": noise(2, 2), "i": np.zeros((2, 0), np.int64), "u": noise(2, 0)},
    ]
    agree(f'y = ScatterElements<axis=1, reduction="{reduction}">(x, i, u)', *runs)
    rows = {"x": noise(4, 3), "i": [[1], [-3], [0]], "u": noise(3, 3)}
    agree(f'y = ScatterND<reduction="{reduction}">(x, i, u)', rows)


def test_a_scatter_adds_float16_in_float32():
    feeds = {"x": np.float16([2048]), "i": np.zeros(100, np.int64), "u": np.ones(100, np.float16)}
    assert_same(
        run('y = ScatterElements<reduction="add">(x, i, u)', feeds), [np.float16([2148])], 0
    )


def test_a_scattered_mean_of_integers_is_exact():
    x, updates = [2**63 - 1, -(2**63), -3], [2**63 - 2, 2**63 - 9, -(2**63) + 1, 0]
    feeds = {"x": x, "i": [0, 0, 1, 2], "u": updates}
    wanted = [(x[0] + updates[0] + updates[1]) // 3, (x[1] + updates[2]) // 2, -2]
    assert_same(run('y = ScatterElements<reduction="mean">(x, i, u)', feeds, 29), [wanted])


@pytest.mark.parametrize("start", [3, -1])
def test_a_write_outside_a_cache_wraps_or_fails(start):
    feeds = {"cache": np.zeros((1, 4, 1), np.float32), "new": [[[1.0], [2.0]]], "at": [start]}
    [y] = run('y = TensorScatter<mode="circular">(cache, new, at)', feeds, 24)
    assert y.ravel().tolist() == [2, 0, 0, 1]
    with pytest.raises(PlanishError, match="out of range"):
        run("y = TensorScatter(cache, new, at)", feeds, 24)


def test_reverse_sequence():
    agree("y = ReverseSequence(x, n)", {"x": noise(4, 3, 2), "n": [4, 0, 2]})
    with pytest.raises(PlanishError, match="out of range"):
        run("y = ReverseSequence(x, n)", {"x": noise(4, 1), "n": [5]})
