"""ONNX Runtime, as the judge of planish's results."""

import onnx
import onnxruntime
from support.arrays import assert_same

import planish

_INTEGER_MATMULS = {
    *("MatMulInteger", "QLinearMatMul", "QLinearConv", "QGemm", "QAttention"),
    *("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
}


def _least_exact_level(model):
    """`session.x64quantprecision` is an extended optimisation, and does nothing at lower levels."""
    if not isinstance(model, onnx.ModelProto):
        model = onnx.load(model, load_external_data=False)
    levels = onnxruntime.GraphOptimizationLevel
    may_saturate = any(node.op_type in _INTEGER_MATMULS for node in model.graph.node)
    return levels.ORT_ENABLE_EXTENDED if may_saturate else levels.ORT_DISABLE_ALL


def peer(model, *, optimise=False):
    """Return an ONNX Runtime session, which by default runs the model's own nodes as they are."""
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = _least_exact_level(model)
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Without this, its matmuls of uint8 and int8 saturate on AVX2.
    options.add_session_config_entry("session.x64quantprecision", "1")
    is_message = isinstance(model, onnx.ModelProto)
    return onnxruntime.InferenceSession(model.SerializeToString() if is_message else model, options)


def check_against_onnxruntime(model, *calls, variants=1, tolerance=1e-5, atol=None):
    """Make each call on one program, which may be compiled `variants` times."""
    program, session = planish.compile(model), peer(model)
    for feeds in calls:
        assert_same(program.run(feeds).values(), session.run(None, feeds), tolerance, atol)
    assert len(program._variants) <= variants
