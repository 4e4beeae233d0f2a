import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.onnx_models import agree, attributes, run, shaped

from planish import PlanishError


@pytest.mark.parametrize("seed", range(16))
def test_pools(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    kernel = rng.integers(1, 4, rank).tolist()
    window = {"kernel_shape": kernel, "strides": rng.integers(1, 4, rank).tolist()}
    if seed < 12:
        window["pads"] = rng.integers(0, kernel * 2).tolist()
        window |= {"dilations": rng.integers(1, 3, rank).tolist(), "ceil_mode": seed % 2}
    else:
        window["strides"] = np.minimum(window["strides"], kernel).tolist()
        window["auto_pad"] = ["SAME_UPPER", "SAME_LOWER"][seed % 2]
    nodes = f"""
        largest, at = MaxPool{attributes(storage_order=seed // 2 % 2, **window)}(x)
        mean = AveragePool{attributes(**window)}(x)
        padded_mean = AveragePool{attributes(count_include_pad=1, **window)}(x)
        length = LpPool{attributes(p=3, **window)}(x)
    """
    shapes = [(batch, 3, *rng.integers(5, 12, rank)) for batch in (2, 1, 3)]
    agree(nodes, *shaped(*shapes), opset=22)


def test_large_overlapping_windows():
    nodes = "largest, at = MaxPool<kernel_shape = [9, 7], pads = [4, 3, 2, 1]>(x)"
    agree(nodes, *shaped((2, 3, 20, 11), (1, 3, 3, 4)), opset=22)


def test_global_pools():
    nodes = "a = GlobalAveragePool(x) b = GlobalMaxPool(x) c = GlobalLpPool(x)"
    agree(nodes, *shaped((2, 3, 5, 7), (1, 1, 1, 1)), opset=7)


def test_no_window_starts_in_the_padding():
    node = "y = MaxPool<kernel_shape=[2], strides=[3], pads=[0, 1], ceil_mode=1>(x)"
    assert_same(run(node, {"x": [[[-6.0, -5, -4, -3, -2, -1]]]}), [[[[-5.0, -2.0]]]])


def test_zeros_from_a_pad_are_data():
    nodes = "p = Pad(x, pads) a = MaxPool<kernel_shape=[2]>(p) b = AveragePool<kernel_shape=[2]>(p)"
    got = run(nodes, {"x": [[[-4.0, -2.0]]]}, pads=[0, 0, 1, 0, 0, 0])
    assert_same(got, [[[[0.0, -2.0]]], [[[-2.0, -3.0]]]])


@pytest.mark.parametrize("x", [np.int8([-128, -128, 3]), np.float32([-np.inf, -np.inf, np.nan])])
def test_padding_is_never_the_maximum(x):
    got = run("y, at = MaxPool<kernel_shape=[2], pads=[1, 0]>(x)", {"x": x[None, None]})
    assert_same(got, [x[None, None], [[[0, 0, 2]]]])


def test_max_unpool_inverts_max_pool():
    window = "<kernel_shape=[2, 2], strides=[2, 2]>"
    nodes = f"p, at = MaxPool{window}(x) y = MaxUnpool{window}(p, at)"
    agree(nodes, *shaped((2, 3, 4, 6), (1, 1, 2, 2)))
    with pytest.raises(PlanishError, match="out of range"):
        run(f"y = MaxUnpool{window}(x, at)", {"x": noise(1, 1, 1, 1), "at": [[[[4]]]]})


def test_a_window_that_does_not_fit_is_an_error():
    with pytest.raises(PlanishError, match="a window of 5 does not fit a padded size of 2"):
        run("y = MaxPool<kernel_shape=[5]>(x)", {"x": noise(1, 1, 2)})
