"""Matmuls and convolutions that skip the zeros of a ReLU."""

import ml_dtypes
import numpy as np
import pytest
from support.built import Built
from support.kernels import between_layers, conv, dense, relu, windows

from planish.backends.cpu.dots import SparseDot
from planish.executable.cpu.target import host_target, named_target
from planish.ir.reductions import anchor_of
from planish.ops.core import linear
from planish.runtime.cpu.device import CpuDevice

pytestmark = pytest.mark.skipif(not host_target().has("avx2"), reason="x86 has the schedule")


def skips_zeros(program):
    [segment] = program._variants[0].graph.nodes
    return isinstance(anchor_of(segment.nodes[-1].body), SparseDot)


def thinned(source, rows):
    """Return feeds in which the rows' shares of zeros run from none to all."""
    x = np.abs(source.feeds(n=rows)["x"]) + 0.1
    is_kept = np.random.default_rng(0).random(x.shape) < np.arange(rows)[:, None] % 23 / 22
    return {"x": np.where(is_kept, x, -x)}


@pytest.mark.parametrize("target", ["native", "x86-64-v3"])
@pytest.mark.parametrize(("depth", "width"), [(64, 128), (320, 245)])
def test_matmul(target, depth, width):
    source = Built(lambda x: dense(relu(x), width), x=["n", depth])
    calls = (thinned(source, rows) for rows in (0, 1, 2, 50, 700))
    assert skips_zeros(source.check(*calls, device=CpuDevice(3, named_target(target))))


@pytest.mark.parametrize(
    ("channels", "window"),
    [
        (64, windows(1, stride=2)),
        (128, windows(3, stride=2, pad=1)),
        (2112, [linear.Window(3, 2, 1, 1, 1), linear.Window(2, 1, 1, 0, 0)]),
    ],
)
def test_convolution(channels, window):
    layers = between_layers(lambda x: conv(relu(conv(x, channels, windows(1))), 128, window))
    source = Built(layers, x=["b", "h", 7, 8])
    assert skips_zeros(source.check({"b": 2, "h": 9}, {"b": 1, "h": 1}))


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_16_bit_weights(dtype):
    source = Built(lambda x: dense(relu(dense(x, 192)), 128), x=(dtype, ["n", 40]))
    device = CpuDevice(2, named_target("x86-64-v3"))
    assert skips_zeros(source.check({"n": 1}, {"n": 50}, device=device, tolerance=2e-2))


def test_a_row_has_the_same_bits_beside_any_others():
    source = Built(lambda x: dense(relu(x), 128), x=["n", 192])
    program, x = source.program(), thinned(source, 46)["x"]
    alone = [program.run({"x": row[None]})["y0"][0] for row in x]
    np.testing.assert_array_equal(program.run({"x": x})["y0"], alone)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nothing_that_is_not_finite_is_skipped(poison):
    w = np.ones((128, 256), np.float32)
    w[70, 130] = poison
    source = Built(lambda x: linear.matmul(relu(x), x.graph.weight(w)), x=["n", 128])
    feeds = thinned(source, 23)
    feeds["x"][3, 5] = poison
    assert skips_zeros(source.check(feeds))
