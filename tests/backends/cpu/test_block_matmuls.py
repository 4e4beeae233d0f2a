"""Matmuls whose activations may be rounded to int8 by block, on each kind of integer unit."""

import numpy as np
import pytest
from support.arrays import noise
from support.built import Built, assert_close
from support.onnx_text import parse
from support.peer import peer
from support.quantized_weights import codes
from support.quantizing import relative_error

import planish
from planish.backends.cpu.dots import BlockDot
from planish.backends.cpu.pipeline import pipeline
from planish.executable.cpu.target import named_target
from planish.ir.dtypes import DType
from planish.ir.evaluator import evaluate
from planish.ir.reductions import anchor_of
from planish.ir.scalar import Op
from planish.ops.core import elementwise, linear
from planish.ops.quant.quantization import dequantize
from planish.rewrite.driver import stages

WEIGHTS = {
    # The type, depth, width, block size, and type of the zero points.
    "uint4 with a short last block": (DType.uint4, 80, 41, 32, DType.uint4),
    "uint4 in two long blocks": (DType.uint4, 128, 16, 64, DType.uint4),
    "uint4 in one block": (DType.uint4, 32, 19, 32, DType.uint4),
    "int4 in long blocks": (DType.int4, 256, 64, 128, None),
    "uint8 in one block": (DType.uint8, 32, 19, 32, DType.uint8),
    "int8 by column": (DType.int8, 100, 48, 0, None),
}
LEVELS = ["x86-64-v2", "x86-64-v3", "cascadelake", "neoverse-n1"]


def layer(name):
    dtype, depth, width, block, zero = WEIGHTS[name]
    shape = (-(-depth // block), width) if block else (width,)

    def function(x):
        scale = x.graph.weight(np.exp2(np.rint(noise(*shape))))
        zeros = zero and x.graph.weight(codes(zero.numpy, *shape))
        levels = x.graph.weight(codes(dtype.numpy, depth, width))
        weight = dequantize(levels, scale, zeros, axis=0 if block else 1, block_size=block)
        return elementwise.apply(Op.abs, linear.matmul(x, weight, may_round=True))

    return Built(function, x=["n", depth])


def exact_rows(count, depth):
    """Each block is whole steps of a power of two, and has the largest, so nothing rounds."""
    x = np.random.default_rng(0).integers(-127, 128, (count, depth)).astype(np.float32)
    x[:, ::32], x[0] = -127, 127
    return x * 2.0 ** -(np.arange(depth) // 32 % 3).astype(np.float32)


@pytest.mark.parametrize("device", LEVELS, indirect=True)
@pytest.mark.parametrize("name", WEIGHTS)
def test_sums_are_exact_for_any_count_of_rows(name, device):
    depth = WEIGHTS[name][1]
    calls = ({"x": exact_rows(rows, depth)} for rows in (1, 2, 3, 14, 200))
    layer(name).check(*calls, device=device, tolerance=1e-6)


@pytest.mark.parametrize(
    ("level", "names"), [("cascadelake", WEIGHTS), ("x86-64-v3", [*WEIGHTS][:4]), ("x86-64", [])]
)
def test_the_pass_takes_what_the_unit_can_and_keeps_the_meaning(level, names):
    for name, (_, depth, *_) in WEIGHTS.items():
        source, x = layer(name), exact_rows(3, depth)
        graph = dict(stages(source.build()[0], pipeline(named_target(level))))["pack_operands"]
        anchors = [anchor_of(node.body) for node in graph.nodes]
        assert any(isinstance(each, BlockDot) for each in anchors) == (name in names)
        assert_close(evaluate(graph, [x])[0], source.expected({"x": x})[0], 1e-5)


def test_an_outlier_affects_only_its_own_block_and_row():
    source, x = layer("int8 by column"), noise(9, 100)
    program = source.program()
    alone = program.run({"x": x[:1]})["y0"]
    x[1, 0], x[2, 50], x[3] = 1e30, np.nan, 0
    y = program.run({"x": x})["y0"]
    np.testing.assert_array_equal(y[:1], alone)
    assert np.isnan(y[2]).all() and not y[3].any()
    assert relative_error(y[4:], source.expected({"x": x[4:]})[0]) < 0.02


@pytest.mark.parametrize("level", [0, 4])
def test_matmul_n_bits_rounds_only_at_accuracy_level_4(level):
    def model(level):
        text = f"""g (float[n, 64] x) => (float[n, 24] y) {{
            y = com.microsoft.MatMulNBits<K = 64, N = 24, bits = 4, block_size = 32,
                accuracy_level = {level}>(x, b, scales)
        }}"""
        return parse(text, b=codes(np.uint8, 24, 2, 16), scales=noise(24, 2))

    feeds = {"x": noise(7, 64)}
    got = planish.compile(model(level)).run(feeds)["y"]
    error = relative_error(got, peer(model(1)).run(None, feeds)[0])
    has_unit = named_target("native").integers.left.is_integer
    assert 1e-3 < error < 1e-2 if level and has_unit else error < 1e-5
