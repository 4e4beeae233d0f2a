"""ONNX Runtime, as the judge of planish's results."""

import onnx
import onnxruntime
from support.arrays import assert_same

import planish


def peer(model, *, optimise=False):
    """Return an ONNX Runtime session, which by default runs the model's own nodes as they are."""
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Without this, its products of uint8 and int8 saturate on AVX2.
    options.add_session_config_entry("session.x64quantprecision", "1")
    is_message = isinstance(model, onnx.ModelProto)
    return onnxruntime.InferenceSession(model.SerializeToString() if is_message else model, options)


def check_against_onnxruntime(model, *calls, variants=1, tolerance=1e-5, atol=None):
    """Make each call on one program, which may be compiled `variants` times."""
    program, session = planish.compile(model), peer(model)
    for feeds in calls:
        assert_same(program.run(feeds).values(), session.run(None, feeds), tolerance, atol)
    assert len(program._variants) <= variants
