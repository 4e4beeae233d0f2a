"""Convolutions of repeated pixels."""

import re

import numpy as np
import pytest
from support.built import Built, assert_close, weight

from planish.backends.gpu.passes import upsampling
from planish.ir.dims import estimate
from planish.ir.reductions import Dot, anchor_of
from planish.ops.core import linear
from planish.ops.core.linear import Window
from planish.ops.nn import resize

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(upsampling, "_FEWEST_ROWS", 0)


def depth_of(program):
    [runner] = program._variants[0].runners.values()
    [dot] = (x for node in runner.segment.nodes if isinstance(x := anchor_of(node.body), Dot))
    return estimate(dot.extent)


def same(size):
    return Window(size, before=size // 2, after=size // 2)


def upsampled(x, factors):
    scalings = {
        axis: resize.Scaling(size, size * n, n, 1, resize.Alignment.asymmetric)
        for axis, (size, n) in enumerate(zip(x.shape[2:], factors, strict=True), 2)
    }
    return resize.nearest(x, scalings, resize.Rounding.floor)


def convolved(x, windows, groups=1):
    filters = weight(x, 24, x.shape[1] // groups, *(each.size for each in windows))
    return linear.conv(x, filters, windows, groups)


@pytest.mark.parametrize(
    ("dtype", "shape", "factors", "windows", "groups", "taps"),
    [
        ("float16", [2, 16, 5, 6], [2, 2], [same(3)] * 2, 1, 4),
        ("bfloat16", ["n", 16, "h", 4], [2, 2], [same(3), same(5)], 1, 6),
        ("float32", [1, 32, 4, 4], [2, 4], [same(3), same(5)], 1, 4),
        ("float16", [1, 32, 4, 5], [2, 2], [Window(3), Window(3, before=2)], 2, 4),
        ("float16", [1, 16, 3, 4, 4], [1, 2, 2], [same(3)] * 3, 1, 12),
        ("float16", [2, 16, 9], [3], [same(7)], 1, 3),
        # The phases would meet unequal counts of pixels.
        ("float16", [1, 16, 4, 4], [3, 2], [same(3), Window(2)], 1, 6),
        ("float16", [1, 16, 4, 4], [2, 2], [Window(3, 2), Window(3, dilation=2)], 1, 9),
    ],
)
def test_taps_on_one_repeated_pixel_are_added(gpu, dtype, shape, factors, windows, groups, taps):
    source = Built(lambda x: convolved(upsampled(x, factors), windows, groups), x=(dtype, shape))
    feeds = source.feeds(n=2, h=3)
    feeds["x"].flat[[5, -7]] = np.nan
    program = source.check(feeds, device=gpu, tolerance=TOLERANCES[dtype])
    assert depth_of(program) == taps * shape[1] // groups


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_an_infinite_pixel_is_nan_under_weights_of_both_signs(gpu, dtype):
    def model(x):
        return convolved(upsampled(x, [2, 2]), [same(3)] * 2)

    source = Built(model, x=(dtype, [1, 32, 4, 6]))
    feeds = source.feeds()
    feeds["x"][0, 3, 1, 1], feeds["x"][0, 7, 3, 5] = np.inf, -np.inf
    [want] = source.expected(feeds)
    assert all(test(want).any() for test in (np.isnan, np.isposinf, np.isneginf, np.isfinite))
    program = source.check(feeds, device=gpu, tolerance=TOLERANCES[dtype])
    assert depth_of(program) == 4 * 32
    [runner] = program._variants[0].runners.values()
    [shape] = runner.shapes.values()
    text = "".join(x.source.text for choice in shape.choices for x in choice.candidate.routines)
    assert "tl.dot" in text
    assert re.search(r'if .* == float\("inf"\).*:\n +for ', text), "finite tiles skip the long sum"


def test_sums_of_large_fed_weights_do_not_overflow(gpu):
    def model(x, filters):
        return linear.conv(upsampled(x, [2, 2]), filters, [same(3)] * 2)

    source = Built(model, x=("float16", [1, 16, 4, 4]), filters=("float16", [8, 16, 3, 3]))
    feeds = source.feeds()
    feeds["x"] /= 1024
    feeds["filters"][1] = 60000
    [got], [want] = (program := source.program(gpu)).run(feeds).values(), source.expected(feeds)
    assert depth_of(program) == 4 * 16
    for channel in range(8):
        assert_close(got[:, channel] * 8, want[:, channel] * 8, 2e-3)
