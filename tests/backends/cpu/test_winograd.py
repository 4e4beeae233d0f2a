import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.built import Built, weight
from support.kernels import between_layers, conv, windows

from planish.backends.cpu.dots import WinogradDot
from planish.backends.cpu.schedules.winograd import Winograd
from planish.ir.reductions import anchor_of
from planish.ir.scalar import Op
from planish.ops.core import elementwise, linear, views

pytestmark = pytest.mark.usefixtures("no_bfloat16_unit")


def uses_winograd(program):
    [segment] = program._variants[0].graph.nodes
    return any(isinstance(anchor_of(node.body), WinogradDot) for node in segment.nodes)


@pytest.fixture
def never_direct(monkeypatch):
    """Or a screen that is too strict would show only as lost time."""
    monkeypatch.setattr(Winograd, "_convolve_directly", lambda *_: None)


def winograd_layer(channels, filters, pad, dtype="float32"):
    def layer(x):
        y = linear.conv(x, weight(x, filters, channels, 3, 3), windows(3, pad=pad))
        return elementwise.apply(Op.add, y, weight(x, filters, 1, 1))

    return Built(between_layers(layer), x=(dtype, ["b", "h", "w", channels]))


@pytest.mark.usefixtures("never_direct")
@pytest.mark.parametrize(("channels", "filters", "pad"), [(16, 16, 1), (37, 70, 0), (256, 130, 1)])
def test_winograd_is_within_its_bound(channels, filters, pad):
    sizes = [{"b": 2, "h": 14, "w": 33}, {"b": 1, "h": 3, "w": 3}, {"b": 0, "h": 8, "w": 8}]
    assert uses_winograd(winograd_layer(channels, filters, pad).check(*sizes, tolerance=1e-5))


def test_winograd_on_a_small_image_of_fixed_size():
    source = Built(between_layers(lambda x: conv(x, 128)), x=["b", 14, 14, 32])
    feeds = source.feeds(b=3)
    feeds["x"][1, 5, 6, 3] = 1000  # Its patches are computed directly.
    assert uses_winograd(source.check({"b": 1}, feeds))


@pytest.mark.usefixtures("never_direct")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), (ml_dtypes.bfloat16, 2e-2)])
def test_winograd_with_16_bit_filters(dtype, tolerance):
    source = winograd_layer(32, 40, 1, dtype)
    assert uses_winograd(source.check({"b": 1, "h": 14, "w": 17}, tolerance=tolerance))


@pytest.mark.parametrize("poison", [np.nan, np.inf, 3e38])
def test_winograd_spreads_nothing_beyond_the_window(poison):
    source = winograd_layer(32, 40, 1)
    feeds = source.feeds(b=2, h=11, w=10)
    feeds["x"][1, 5, 6, 3] = poison
    [got], [want] = source.program().run(feeds).values(), source.expected(feeds)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-3)


def line_layer(taps, dilation, pad, dtype="float32"):
    def layer(x):
        window = linear.Window(taps, 1, dilation, pad, 0)
        y = linear.conv(views.transpose(x, [0, 2, 1]), weight(x, 35, 40, taps), [window])
        return views.transpose(y, [0, 2, 1])

    return Built(layer, x=(dtype, ["b", "n", 40]))


@pytest.mark.parametrize(
    ("taps", "dilation", "pad"), [(3, 1, 0), (3, 7, 14), (4, 1, 2), (5, 2, 0), (11, 5, 25)]
)
def test_winograd_along_one_axis_is_within_its_bound(taps, dilation, pad):
    lengths = [(2, 331), (1, 300), (3, 60), (0, 300)]
    sizes = ({"b": b, "n": n} for b, n in lengths)
    assert uses_winograd(line_layer(taps, dilation, pad).check(*sizes, tolerance=1e-5))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_winograd_along_one_axis_spreads_nothing_beyond_the_window(poison):
    source = line_layer(11, 5, 25)
    feeds = source.feeds(b=2, n=300)
    feeds["x"][0, -1, 3] = feeds["x"][1, 150, 0] = poison
    [got], [want] = source.program().run(feeds).values(), source.expected(feeds)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), (ml_dtypes.bfloat16, 2e-2)])
def test_short_and_long_lines_with_16_bit_filters(dtype, tolerance):
    source = line_layer(3, 1, 1, dtype)
    assert uses_winograd(source.check({"b": 1, "n": 20}, {"b": 1, "n": 300}, tolerance=tolerance))


def outliers(x):
    """Yield copies of channels-last data with values that are far from their neighbours'."""
    rank = x.ndim - 2
    for start, length, channels in itertools.product(range(8, 12), (1, 2, 9), (3, slice(None))):
        for scale, shift in [(0, 1e2), (0, 1e3), (0, 1e4), (0, 1e7), (0, -1e36), (1e-3, 0), (0, 0)]:
            changed = x.copy()
            region = (0, *[slice(start, start + length)] * rank, channels)
            changed[region] = changed[region] * scale + shift
            yield changed
    yield changed * np.float32(1e-25)
    yield x * (np.random.default_rng(0).random((*x.shape[:-1], 1)) < 0.1)


@pytest.mark.parametrize(
    ("shape", "taps"), [((26, 26, 16), 3), ((200, 32), 3), ((200, 32), 5), ((200, 32), 11)]
)
def test_error_is_bounded_by_each_output_s_own_terms(shape, taps):
    *sides, channels = shape
    axes, rng = range(1, len(shape)), np.random.default_rng(0)
    filters = rng.standard_normal((48, channels, *[taps] * len(sides)), np.float32)
    filters[:, 5] *= 1e-5  # A channel in other units must not hide the others' outliers.
    filters[7] *= np.float32(1e-40)  # Weight decay leaves those of dead channels subnormal.

    def layer(x):
        window = [linear.Window(taps, 1, 1, 0, 0)] * len(sides)
        y = linear.conv(
            views.transpose(x, [0, len(shape), *axes]), x.graph.constant(filters), window
        )
        return views.transpose(y, [0, *(axis + 1 for axis in axes), 1])

    program = Built(layer, x=[2, *shape]).program()
    assert uses_winograd(program)
    plain = rng.standard_normal((2, *shape), np.float32)
    plain[..., 5] *= 1e5
    untouched = program.run({"x": plain})["y0"][1]
    for x in outliers(plain):
        got = program.run({"x": x})["y0"]
        terms = sliding_window_view(
            x[0].astype(np.float64), filters.shape[2:], [*range(len(sides))]
        )
        exact, size = (
            np.inner(f(terms).reshape(*got.shape[1:-1], -1), f(filters).reshape(48, -1))
            for f in (np.positive, np.abs)
        )
        assert (abs(got[0] - exact) <= 1e-4 * size + 1e-42).all()
        if (x[1] == plain[1]).all():
            np.testing.assert_array_equal(got[1], untouched)
