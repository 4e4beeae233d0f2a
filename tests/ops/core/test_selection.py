"""Sizes that depend on data: each test's runs share one compilation."""

import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.onnx_models import agree, run, shaped

from planish import PlanishError


def few_values(*shape):
    return np.rint(noise(*shape) * 0.6) + np.float32(0)


def test_nonzero():
    arrays = [few_values(3, 5, 4), np.zeros((2, 1, 2), np.float32), noise(1, 9, 7), noise(2, 0, 2)]
    agree("y = NonZero(x)", *({"x": x} for x in arrays))
    assert_same(run("y = NonZero(x)", {"x": [np.nan, -0.0, 2.0]}), [[[0, 2]]])
    assert run("y = NonZero(x)", {"x": 2.0})[0].shape == (0, 1)


@pytest.mark.parametrize("axis", ["", "<axis=-1>"])
def test_compress(axis):
    conditions = [[True, False, True, True], [False] * 4, [False, True]]
    agree(f"y = Compress{axis}(x, c)", *({"x": noise(3, 4), "c": c} for c in conditions))


@pytest.mark.parametrize("given", ["", "<sorted=0>", "<axis=0>", "<axis=-1, sorted=0>"])
def test_unique(given):
    arrays = [few_values(30, 2), few_values(2, 30), np.ones((1, 1), np.float32), noise(4, 3)]
    agree(f"y, first, inverse, counts = Unique{given}(x)", *({"x": x} for x in arrays))


def test_unique_of_nothing_and_of_nans():
    node = "y, first, inverse, counts = Unique(x)"
    assert [each.shape for each in run(node, {"x": noise(0)})] == [(0,)] * 4
    got = run(node, {"x": [np.nan, 1.0, np.nan]})
    assert_same(got, [[1.0, np.nan], [1, 0], [1, 0, 1], [1, 2]])


@pytest.mark.parametrize("given", ["", "<axis=0, largest=0>"])
def test_top_k_is_stable(given):
    sizes = [(4, 6, 3), (9, 9, 9), (1, 1, 1), (3, 40, 0)]
    runs = [{"x": few_values(rows, columns), "k": [k]} for rows, columns, k in sizes]
    agree(f"y, i = TopK{given}(x, k)", *runs)
    agree(f"y, i = TopK{given}(x, k)", {"x": few_values(7, 9)}, k=[1])


@pytest.mark.parametrize("given", ["", "<largest=0>"])
@pytest.mark.parametrize("most", [1, 2, 30])
def test_top_k_of_at_most_a_constant(most, given):
    nodes = f"n = Shape<start=1>(x) k = Min(n, most) y, i = TopK{given}(x, k)"
    agree(nodes, *({"x": few_values(3, n)} for n in (500, 1, 29, 30, 31)), most=[most])


def test_top_k_takes_nan_for_the_greatest():
    x = [2.0, 1.0, np.inf, np.nan, 0.0, np.nan]
    got = run("a, i = TopK(x, k) b, j = TopK<largest=0>(x, k)", {"x": x}, k=[3])
    assert_same(got, [[np.nan, np.nan, np.inf], [3, 5, 2], [0.0, 1.0, 2.0], [4, 1, 0]])


def test_top_k_by_attribute():
    agree("y, i = TopK<k=2>(x)", *shaped((3, 5), (1, 2)), opset=9)


@pytest.mark.parametrize("k", [4, -1])
def test_top_k_of_too_many_is_an_error(k):
    with pytest.raises(PlanishError, match=f"cannot take {k} of 3"):
        run("y, i = TopK(x, k)", {"x": noise(3), "k": [k]})


def test_arg_extrema():
    nodes = "a = ArgMax<axis=-1>(x) b = ArgMin<keepdims=0, select_last_index=1>(x)"
    agree(nodes, {"x": few_values(5, 37)}, {"x": few_values(1, 1)})
    assert_same(run(nodes, {"x": [[1.0, np.nan, 9.0], [0.0, 3.0, 9.0]]}), [[[1], [2]], [1, 0, 1]])
    with pytest.raises(PlanishError, match="is empty"):
        run("y = ArgMax(x)", {"x": noise(0, 2)})


def test_unique_of_long_rows():
    rng = np.random.default_rng(0)
    kinds = [rng.integers(0, 2, (90, 12)), np.tri(40), np.eye(33), rng.integers(-9, 9, (70, 9))]
    runs = [{"x": rng.choice(np.float32(rows), 150)} for rows in kinds]
    agree("y, first, inverse, counts = Unique<axis=0>(x)", *runs, {"x": np.ones((3, 7), "f")})
