"""`quantize=` on a GPU: weights are rounded there, and float8 quantises activations by row."""

import numpy as np
import pytest
from support.arrays import noise
from support.built import Built, weight
from support.gpus import A100
from support.quantizing import relative_error

from planish.backends.gpu.pipeline import pipeline
from planish.executable.gpu.target import H100
from planish.ir.dtypes import DType
from planish.ir.graph import Segment
from planish.ir.reductions import Dot, reductions_in
from planish.ir.scalar import Op
from planish.ops.core import elementwise, linear, reduction
from planish.ops.nn.grouped_matmul import grouped_matmul
from planish.quantization.ir.weights import quantize_weights
from planish.rewrite.driver import optimise


def projections(x):
    """Two siblings with biases, and a matmul after them."""
    a, b = (
        elementwise.apply(
            Op.add, linear.matmul(x, weight(x, 64, 32, seed=n)), weight(x, 32, seed=n)
        )
        for n in (1, 2)
    )
    return linear.matmul(elementwise.apply(Op.sub, a, b), weight(x, 32, 16, seed=3))


def matmuls(rows, target):
    graph = quantize_weights(Built(projections, x=("float16", [rows, 64])).build()[0], "fp8")
    segments = [x for x in optimise(graph, pipeline(target)).nodes if isinstance(x, Segment)]
    nodes = [node for segment in segments if not segment.prepares for node in segment.nodes]
    return [(x, node) for node in nodes for x in reductions_in(node.body) if isinstance(x, Dot)]


@pytest.mark.parametrize("rows", [64, "n"])
def test_many_rows_take_float8_tensor_cores_and_are_scaled_in_the_epilogue(rows):
    found = matmuls(rows, H100)
    assert {dot.precision for dot, _ in found} == {DType.float8_e4m3fn}
    assert [node.output.dtype for node in dict.fromkeys(node for _, node in found)] == [
        DType.float16
    ] * 2


@pytest.mark.parametrize(("rows", "target"), [(1, H100), (64, A100)])
def test_few_rows_and_older_cards_keep_their_activations(rows, target):
    assert {dot.precision for dot, _ in matmuls(rows, target)} == {DType.float16}


@pytest.mark.parametrize(("scheme", "most"), [("int8", 0.02), ("int4", 0.15), ("fp8", 0.1)])
@pytest.mark.parametrize("rows", [1, 40])
def test_results_are_close(gpu, scheme, most, rows):
    source = Built(projections, x=("float16", [rows, 64]))
    feeds = {"x": (noise(rows, 64) * np.logspace(0, 2, rows)[:, None]).astype(np.float16)}
    got, [want] = source.program(gpu, quantize=scheme).run(feeds)["y0"], source.expected(feeds)
    assert 0.002 < relative_error(got, want) < most
    assert max(map(relative_error, got, want)) < 3 * most


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_norm_is_quantised_by_row_in_its_own_kernel(gpu, dtype):
    def block(x):
        normal = elementwise.cast(reduction.standardize(x, [1], 1e-5), x.dtype)
        return linear.matmul(elementwise.apply(Op.tanh, normal), weight(x, 96, 32))

    source = Built(block, x=(dtype, ["n", 96]))
    program, feeds = source.program(gpu, quantize="fp8"), source.feeds(n=41)
    assert relative_error(program.run(feeds)["y0"], source.expected(feeds)[0]) < 0.06
    [runner] = program._variants[0].runners.values()
    assert len(runner.code.launches) == 2


@pytest.mark.parametrize("rows", [2, 32])
def test_experts_stay_packed(gpu, rows):
    def experts(x, ends):
        return grouped_matmul(x, weight(x, 3, 64, 32), ends)

    source = Built(experts, x=("float16", [rows, 64]), ends=("int64", [3]))
    feeds = {"x": noise(rows, 64).astype(np.float16), "ends": np.array([1, 1, rows])}
    program = source.program(gpu, quantize="int4")
    assert relative_error(program.run(feeds)["y0"], source.expected(feeds)[0]) < 0.1
    assert sum(x.nbytes for x in program._variants[0].weights.values()) < 3 * 64 * 32 * 0.65
