"""Quantised weights stay codes up to their users, whatever the device."""

import ml_dtypes
import numpy as np
import pytest
from support.arrays import noise
from support.built import assert_close
from support.onnx_models import make_model
from support.onnx_text import evaluated, read
from support.passes import stages
from support.quantized_weights import MATMULS, check_matmul, codes, model

import planish
from planish.ir.evaluator import evaluate
from planish.ir.reductions import reductions_in
from planish.numerics.quantized_weights import Quantized


def fused(made):
    return next(graph for name, graph in stages(read(made).build(None)[0]) if name == "fuse")


def matmul_in(graph):
    [dot] = reductions_in(*(node.body for node in graph.nodes))
    return dot


@pytest.mark.parametrize("name", MATMULS)
def test_a_matmul_reads_codes(name):
    made, bits, block = MATMULS[name]
    graph = fused(made)
    dot = matmul_in(graph)
    weight = Quantized.of(dot.right)
    assert (weight.codes.value.dtype.bits, weight.block(*dot.over)) == (bits, block)
    check_matmul(made, noise(3, dot.extent), lambda x: evaluate(graph, [x])[0])


@pytest.mark.parametrize(
    "nodes",
    [
        "v = DequantizeLinear(q, s)  half = Cast <to=10> (v)  w = Cast <to=1> (half)",
        "f = Cast <to=1> (q)  v = Mul(f, s)  half = Cast <to=16> (v)  w = Cast <to=1> (half)",
        """f = Cast <to=1> (q)  v = Mul(f, s)  half = Cast <to=10> (v)  u = Cast <to=1> (half)
        w = Add(u, s)""",
    ],
)
def test_a_rounding_that_the_model_wrote_is_kept(nodes):
    made = model(f"{nodes}  y = MatMul(x, w)", 40, q=codes(np.int8, 40, 20), s=0.37)
    x = np.eye(40, dtype=np.float32)
    assert_close(planish.compile(made).run({"x": x})["y"], *evaluated(read(made), x=x), 0)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float4_e2m1fn, np.int8])
def test_a_table_stays_packed(dtype):
    table, ids = codes(dtype, 500, 65), np.array([[3, -1], [499, 0]])
    nodes = "w = DequantizeLinear <axis=1, block_size=64> (q, s)  y = Gather(w, ids)"
    made = make_model(nodes, {"ids": ids}, 23, q=table, s=noise(500, 2))
    program = planish.compile(made)
    assert_close(program.run({"ids": ids})["y"], *evaluated(read(made), ids=ids), 0)
    # A kernel may also keep a table of the positions in one row.
    held = sum(x.nbytes for x in program._variants[0].weights.values() if x.size > 65)
    assert held == 500 * (8 + (65 if dtype is np.int8 else 33))
    with pytest.raises(planish.PlanishError, match="index out of range"):
        program.run({"ids": ids + 1})
