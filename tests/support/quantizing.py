"""Small models for the quantiser, and an independent judge of the files that it writes."""

from collections import Counter

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from support.arrays import noise
from support.onnx_text import parse
from support.peer import peer

from planish.quantization.onnx.draft import nodes_in

MLP = """g (float[batch, 48] x) => (float[batch, 16] y) {
    [first] a = MatMul(x, w)
    b = Relu(a)
    [second] y = Gemm <transB = 1> (b, v, bias)
}"""


def mlp(dtype=np.float32, opset=17, **changes):
    weights = {"w": noise(48, 80) / 7, "v": noise(16, 80) / 7, "bias": noise(16), **changes}
    text = MLP.replace("float", "float16") if dtype == np.float16 else MLP
    return parse(text, opset, **{name: x.astype(dtype) for name, x in weights.items()})


def operators(path):
    return Counter(node.op_type for node in nodes_in(onnx.load(path).graph))


def weights_in(path):
    return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


def judged(model, feeds):
    """The first output by ONNX Runtime, or by onnx's own evaluator for the type that it lacks."""
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    onnx.checker.check_model(model, full_check=True)
    if any(x.data_type == x.FLOAT4E2M1 for x in model.graph.initializer):
        return ReferenceEvaluator(model).run(None, feeds)[0]
    return peer(model, optimise=True).run(None, feeds)[0]


def relative_error(got, want):
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want.astype(np.float64))


def error_of(path, original, feeds):
    return relative_error(judged(path, feeds), judged(original, feeds))
