"""Small ONNX models made of a few lines of nodes, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import planish

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def as_array(data):
    """Python's floats become float32, and its ints int64."""
    array = np.asarray(data)
    plain = not isinstance(data, np.ndarray | np.generic)
    return array.astype(np.float32) if plain and array.dtype == np.float64 else array


def attributes(**values):
    """Spell attributes in onnx's text syntax, leaving out those that are None."""
    given = [f"{name}={value!r}" for name, value in values.items() if value is not None]
    return "<" + ", ".join(given).replace("'", '"') + ">" if given else ""


def make_model(nodes, feeds, opset=21, *, fixed=(), **constants):
    """Make a model of `nodes`, in onnx's text syntax. What no node uses is an output.

    The inputs are like `feeds`, but each size may vary on its own, unless they are `fixed`.
    """
    graph = onnx.parser.parse_graph(f"test () => () {{ {nodes} }}")
    for name, array in feeds.items():
        array = as_array(array)
        shape = array.shape if name in fixed else [None] * array.ndim
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(name, element, shape))
    used = {name for node in graph.node for name in node.input}
    made = [name for node in graph.node for name in node.output if name and name not in used]
    graph.output.extend(map(helper.make_empty_tensor_value_info, made))
    graph.initializer.extend(numpy_helper.from_array(as_array(a), n) for n, a in constants.items())
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def run(nodes, feeds, opset=21, **constants):
    """Return planish's outputs, in order."""
    program = planish.compile(make_model(nodes, feeds, opset, **constants))
    return list(program.run({name: as_array(data) for name, data in feeds.items()}).values())


def peer(model):
    """Return an ONNX Runtime session that runs the model's own nodes, with no rewrites."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Without this, its products of uint8 and int8 saturate on AVX2.
    options.add_session_config_entry("session.x64quantprecision", "1")
    is_message = isinstance(model, onnx.ModelProto)
    return onnxruntime.InferenceSession(model.SerializeToString() if is_message else model, options)


def assert_same(got, wanted, tolerance=1e-5):
    """Types and shapes must be equal; floats may differ by the tolerance, absolute or relative."""
    for a, b in zip(got, map(as_array, wanted), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        else:
            np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance)


def assert_like_peer(model, runs, tolerance=1e-5):
    """One program must match ONNX Runtime on every run, and only an empty input may recompile."""
    program, session = planish.compile(model), peer(model)
    compiled = set()
    for feeds in runs:
        feeds = {name: as_array(data) for name, data in feeds.items()}
        assert_same(program.run(feeds).values(), session.run(None, feeds), tolerance)
        if all(array.size for array in feeds.values()):
            compiled |= set(program._variants)
    assert len(compiled) <= 1


def agree(nodes, *runs, opset=21, tolerance=1e-5, fixed=(), **constants):
    """Compare with ONNX Runtime: with symbolic sizes, then with those of the first run fixed."""
    assert_like_peer(make_model(nodes, runs[0], opset, fixed=fixed, **constants), runs, tolerance)
    static = make_model(nodes, runs[0], opset, fixed=runs[0], **constants)
    assert_like_peer(static, runs[:1], tolerance)


def shaped(*shapes, dtype=np.float32):
    """Return runs that feed noise of each shape as `x`."""
    return [{"x": noise(*shape, dtype=dtype)} for shape in shapes]
