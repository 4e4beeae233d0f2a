"""Depthwise convolutions and pools that run interleaved with their neighbours."""

import numpy as np
import pytest
from support.built import Built
from support.kernels import between_layers, conv, relu, windows

from planish.backends.cpu import pipeline
from planish.backends.cpu.schedules import bands
from planish.ir.scalar import Op
from planish.ops.core import elementwise
from planish.ops.nn import pooling
from planish.runtime.cpu.device import CpuDevice

POINT = windows(1)


def inverted_residual(window):
    def layer(x):
        wide = relu(conv(relu(conv(x, 8, POINT)), 100, POINT, seed=2))
        return conv(relu(conv(wide, 100, window, groups=100)), 8, POINT, seed=3)

    return layer


def with_a_residual(x):
    x = conv(x, 8, POINT)
    return conv(elementwise.apply(Op.add, x, inverted_residual(windows(3, pad=1))(x)), 8, POINT)


def stem(x):
    return pooling.pool(Op.max, relu(conv(x, 64, windows(3, pad=1))), windows(3, stride=2, pad=1))


def separable(x):
    for seed in range(3):
        x = conv(conv(x, 96, POINT, seed=seed), 96, windows(3, pad=1), groups=96)
    return x


LAYERS = {
    "stride 2": inverted_residual(windows(3, stride=2, pad=1)),
    "no padding": inverted_residual(windows(5)),
    "dilated": inverted_residual(windows(3, dilation=3, pad=3)),
    "skipping lines": inverted_residual(windows(2, stride=3)),
    "only padding": inverted_residual(windows(3, pad=9)),
    "residual": with_a_residual,
    "stem": stem,
    "separable": separable,
}
SIZES = [(3, 61, 77), (1, 5, 8), (0, 40, 40), (1, 7, 3000), (40, 5, 80)]


@pytest.mark.parametrize(
    ("name", "precision"), [*((x, None) for x in LAYERS), ("residual", "bfloat16")]
)
def test_same_bits_as_kernel_by_kernel(name, precision, monkeypatch):
    source = Built(between_layers(LAYERS[name]), x=["b", "h", "w", 8])
    fused = [source.program(CpuDevice(threads), precision) for threads in (1, 3)]
    assert any(len(x.nodes) > 1 for c in fused[0]._variants[0].code.values() for x in c.launches)
    monkeypatch.setattr(pipeline, "fuse_depthwise", lambda graph: graph)
    plain = source.program(CpuDevice(1), precision)
    for b, h, w in SIZES:
        feeds = source.feeds(b=b, h=h, w=w)
        for program in fused:
            np.testing.assert_array_equal(program.run(feeds)["y0"], plain.run(feeds)["y0"])


@pytest.mark.parametrize("shape", [[1, 8, 50, 47], [9, 8, 1, 300], [9, 8, 300, 1]])
def test_fixed_shapes_with_axes_of_size_one(shape):
    layer = inverted_residual(windows(3, pad=1))
    program = Built(layer, x=shape).check(device=CpuDevice(1))
    assert shape[0] > 1 or any(
        len(x.nodes) > 1 for c in program._variants[0].code.values() for x in c.launches
    )


def test_large_images_take_the_driver(monkeypatch):
    source = Built(between_layers(LAYERS["stride 2"]), x=[1, "h", 64, 8])
    source.check({"h": 70}, device=CpuDevice(1))
    monkeypatch.setattr(bands._Driver, "_compute", lambda *_: None)
    source.check({"h": 3}, device=CpuDevice(1))
    feeds = source.feeds(seed=1, h=70)
    got = source.program(CpuDevice(1)).run(feeds)["y0"]
    with np.errstate(all="ignore"):
        assert not np.allclose(got, *source.expected(feeds), atol=1)
