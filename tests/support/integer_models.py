"""Small models of 8-bit codes that between them take every way through an integer matmul."""

import numpy as np
from support.built import Built

from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.ops.core import elementwise, linear, views
from planish.ops.nn import activations, pooling
from planish.ops.quant import integer_matmul
from planish.ops.quant.integer_matmul import Codes
from planish.ops.quant.quantization import dequantize, quantize, quantize_dynamically


def codes(dtype, *shape, seed=0):
    """Half are the type's extremes, at which a sum of neighbours would saturate 16 bits."""
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    extremes = rng.choice([limits.min, limits.max], shape)
    others = rng.integers(limits.min, limits.max + 1, shape)
    return np.where(rng.random(shape) < 0.5, extremes, others).astype(dtype)


def feeds(source, seed=0, **sizes):
    made = source.feeds(seed, **sizes)
    return {
        k: codes(x.dtype, *x.shape, seed=seed) if x.itemsize == 1 else x for k, x in made.items()
    }


def windows(size, stride=1, dilation=1, pad=0):
    return [linear.Window(size, stride, dilation, pad, pad)] * 2


def matmuls(a, signed, fed, zero):
    def weight(dtype, *shape):
        return a.graph.weight(codes(dtype, *shape, seed=1))

    depth = a.shape[-1]
    return [
        integer_matmul.matmul(Codes(a), Codes(weight(np.int8, depth, 70))),
        integer_matmul.matmul(
            Codes(signed, weight(np.int8)),
            Codes(weight(np.uint8, 4500, 19), weight(np.uint8, 19)),
        ),
        integer_matmul.matmul(Codes(a, zero), Codes(fed)),
    ]


def convolutions(x):
    """The first reads an input, and the others codes that were made channels-last."""
    graph = x.graph

    def layer(image, filters, window, groups=1, zero=77):
        shape = (filters, image.shape[1] // groups, window[0].size, window[0].size)
        weight = Codes(graph.weight(codes(np.int8, *shape, seed=filters)))
        image = Codes(image, graph.constant(zero, image.dtype))
        return integer_matmul.conv(image, weight, window, groups)

    first = layer(x, 24, windows(5, stride=2, pad=2))
    inner = elementwise.cast(first, DType.uint8)
    return [
        first,
        layer(inner, 40, windows(3, pad=1)),
        layer(inner, 17, windows(3, dilation=2, pad=2), zero=0),
        layer(inner, 12, windows(3, pad=1), groups=4),
        layer(inner, 24, windows(3, pad=1), groups=24),
    ]


def network(x):
    """Float operators between quantisations, with scales at which nothing rounds."""
    graph = x.graph

    def rounded(y, scale, zero):
        scale, zero = graph.constant(scale, DType.float32), graph.constant(zero, DType.int8)
        return dequantize(quantize(y, scale, zero, DType.int8), scale, zero)

    def weight(*shape, axis):
        scales = graph.weight(np.float32(2.0 ** -(7 + np.arange(shape[axis]) % 3)))
        return dequantize(graph.weight(codes(np.int8, *shape)), scales, axis=axis)

    stem = linear.conv(rounded(x, 1 / 32, 3), weight(16, 3, 3, 3, axis=0), windows(3, pad=1))
    stem = rounded(activations.activate(activations.relu, stem), 1 / 32, -128)
    stem = rounded(pooling.pool(Op.max, stem, windows(3, stride=2, pad=1)), 1 / 32, -128)
    inner = linear.conv(stem, weight(16, 16, 3, 3, axis=0), windows(3, pad=1))
    block = rounded(elementwise.apply(Op.add, stem, rounded(inner, 1 / 4, 5)), 1 / 4, -20)
    return linear.matmul(views.transpose(block, [0, 2, 3, 1]), weight(16, 10, axis=1))


def dynamic(x):
    steps, scale, zero = quantize_dynamically(x)
    weight = Codes(x.graph.weight(codes(np.int8, x.shape[-1], 50)))
    return integer_matmul.rescale(integer_matmul.matmul(Codes(steps, zero), weight), scale)


def _with_calls(source, *sizes):
    return source, [feeds(source, **each) for each in sizes]


MODELS = {
    "matmuls": _with_calls(
        Built(
            matmuls,
            a=("uint8", ["m", 803]),
            signed=("int8", ["m", 4500]),
            fed=("int8", [803, "n"]),
            zero=("uint8", ["m", 1]),
        ),
        {"m": 1, "n": 3},
        {"m": 23, "n": 37},
    ),
    "convolutions": _with_calls(
        Built(convolutions, x=("uint8", [2, 3, "h", 13])), {"h": 11}, {"h": 1}
    ),
    "network": _with_calls(Built(network, x=["n", 3, 12, 9]), {"n": 2}),
    "dynamic": _with_calls(Built(dynamic, x=[2, "n", 96]), {"n": 7}),
}
