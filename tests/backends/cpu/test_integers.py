import numpy as np
import pytest
from support.built import Built, weight
from support.integer_models import MODELS, codes, feeds, windows

from planish.ir.dtypes import DType
from planish.ir.expr import Apply
from planish.ir.reductions import Dot, reductions_in
from planish.ir.scalar import Op
from planish.ir.terms import walk
from planish.ops.core import elementwise, linear, padding, views
from planish.ops.nn import activations
from planish.ops.quant import integer_matmul
from planish.ops.quant.integer_matmul import Codes
from planish.ops.quant.quantization import dequantize, quantize


def matmul_types(source):
    found = (r for node in source.kernels() for r in reductions_in(node.body))
    return [r.dtype for r in found if isinstance(r, Dot)]


def test_a_quantised_network_is_all_integer_matmuls_and_stores_only_codes():
    source, _ = MODELS["network"]
    assert matmul_types(source) == [DType.int32] * 3
    assert [node.output.dtype for node in source.kernels()] == [DType.int8] * 4 + [DType.float32]


def test_operands_of_any_size_compile_once():
    source = Built(
        lambda a, b, zero: integer_matmul.matmul(Codes(a, zero), Codes(b, zero)),
        a=("uint8", ["g", "m", "k"]),
        b=("uint8", ["g", "k", "n"]),
        zero=("uint8", []),
    )
    sizes = [(1, 1, 1, 1), (2, 7, 0, 5), (3, 13, 4101, 33), (1, 9, 6, 0), (2, 5, 31, 97)]
    source.check(*(feeds(source, **dict(zip("gmkn", each, strict=True))) for each in sizes))


@pytest.mark.parametrize(
    ("channels", "window"),
    [
        (1, windows(3, pad=1)),
        (4, windows(3, dilation=2)),
        (3, windows(14, 14)),
        (2, windows(1, pad=1)),
    ],
)
def test_few_channels(channels, window):
    def layer(x):
        filters = codes(np.uint8, 5, channels, window[0].size, window[0].size)
        zero = x.graph.constant(9, DType.uint8)
        return integer_matmul.conv(Codes(x, zero), Codes(x.graph.weight(filters), zero), window)

    source = Built(layer, x=("uint8", [1, channels, 28, 15]))
    source.check(feeds(source))


def scaled(x, zero=9, scale=0.5, **axis):
    constant = x.graph.constant
    return dequantize(x, constant(scale, DType.float32), constant(zero, x.dtype), **axis)


def weights(like, *shape):
    return scaled(like.graph.weight(codes(np.int8, *shape)), 0)


@pytest.mark.parametrize("pads_codes", [False, True])
def test_padding_with_the_code_zero_is_not_padding_with_the_number(pads_codes):
    def layer(x):
        def padded(y):
            return padding.pad(y, {2: (1, 1), 3: (1, 1)})

        image = scaled(padded(x)) if pads_codes else padded(scaled(x))
        return linear.conv(image, weights(x, 6, 8, 3, 3), windows(3, pad=1))

    source = Built(layer, x=("uint8", [1, 8, 5, 6]))
    assert matmul_types(source) == [DType.int32]
    source.check(feeds(source), tolerance=0)


def test_a_scale_that_varies_along_the_sum_leaves_it_in_floats():
    def layer(x):
        return linear.matmul(scaled(x, [1, 2, 3], [0.5, 1, 2], axis=1), weights(x, 3, 4))

    source = Built(layer, x=("uint8", [5, 3]))
    assert matmul_types(source) == [DType.float32]
    source.check(feeds(source), tolerance=0)


def test_a_float_matmul_too_long_for_int32_does_not_wrap():
    def layer(x):
        return linear.matmul(
            scaled(x, 0), scaled(x.graph.weight(np.full((70000, 2), 255, "u1")), 0)
        )

    # Equal terms all round one way in float32, by an amount that depends on the CPU's blocks.
    source = Built(layer, x=("uint8", [2, 70000]))
    source.check({"x": np.full((2, 70000), 255, np.uint8)}, tolerance=1e-4)


def test_a_folded_scale_moves_only_codes_that_were_all_but_tied():
    def layer(x):
        y = linear.matmul(scaled(x, scale=0.0137), weights(x, 64, 48))
        y = activations.activate(activations.relu, elementwise.apply(Op.add, y, weight(y, 48)))
        scale = x.graph.constant(7.31, DType.float32)
        return quantize(y, scale, None, DType.uint8)

    source = Built(layer, x=("uint8", [500, 64]))
    [kernel] = source.kernels()
    assert not [x for x in walk(kernel.body) if isinstance(x, Apply) and x.op is Op.div]
    x, bias = feeds(source)["x"], np.random.default_rng(1).integers(-32, 33, 48) / 64
    sums = (x.astype(int) - 9) @ codes(np.int8, 64, 48)
    exact = np.clip((sums * float(np.float32(0.0137)) / 2 + bias) / np.float32(7.31), 0, 255)
    got = source.program().run({"x": x})["y0"]
    assert len(np.unique(got)) > 200
    assert np.abs(got - exact).max() <= 0.5 + 255 * 2.0**-21


@pytest.mark.parametrize("dtype", [DType.uint8, DType.int8, DType.int4, DType.int32])
def test_nan_gets_the_lowest_code(dtype):
    def layer(x):
        zero = x.graph.constant(3, dtype)
        return quantize(x, x.graph.constant(1, DType.float32), zero, dtype)

    x, (low, high) = np.float32([np.nan, -np.inf, np.inf, 2.5] * 5), dtype.limits
    got = Built(layer, x=[20]).program().run({"x": x})["y0"]
    assert got.astype(int).tolist() == [low, low, high, 5] * 5


@pytest.mark.parametrize("channels", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_planes_are_interleaved(channels, dtype):
    source = Built(lambda x: views.transpose(x, [0, 2, 1]), x=(dtype, [2, channels, "n"]))
    source.check(*(feeds(source, n=n) for n in (0, 1, 16, 45)), tolerance=0)
