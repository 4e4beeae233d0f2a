"""Small ONNX models made of a few lines of nodes, whose inputs and outputs go without saying."""

import numpy as np
from onnx import helper
from support.arrays import as_array, noise
from support.onnx_text import parse
from support.peer import check_against_onnxruntime

import planish

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def attributes(**values):
    """Spell attributes in onnx's text syntax, leaving out those that are None."""
    given = [f"{name}={value!r}" for name, value in values.items() if value is not None]
    return "<" + ", ".join(given).replace("'", '"') + ">" if given else ""


def make_model(nodes, feeds, opset=21, *, fixed=(), **constants):
    """Make a model of `nodes`, in onnx's text syntax. What no node uses is an output.

    The inputs are like `feeds`, but each size may vary on its own, unless they are `fixed`.
    """
    model = parse(f"test () => () {{ {nodes} }}", opset, **constants)
    graph = model.graph
    for name, array in as_feeds(feeds).items():
        shape = array.shape if name in fixed else [None] * array.ndim
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(name, element, shape))
    used = {name for node in graph.node for name in node.input}
    made = [name for node in graph.node for name in node.output if name and name not in used]
    graph.output.extend(map(helper.make_empty_tensor_value_info, made))
    return model


def run(nodes, feeds, opset=21, **constants):
    """Return planish's outputs, in order."""
    program = planish.compile(make_model(nodes, feeds, opset, **constants))
    return list(program.run(as_feeds(feeds)).values())


def agree(nodes, *runs, opset=21, tolerance=1e-5, fixed=(), **constants):
    """Compare with ONNX Runtime: with symbolic sizes, then with those of the first run fixed.

    Only a run with an empty input may compile again.
    """
    runs = [as_feeds(feeds) for feeds in runs]
    empty = sum(not all(array.size for array in feeds.values()) for feeds in runs)
    symbolic = make_model(nodes, runs[0], opset, fixed=fixed, **constants)
    check_against_onnxruntime(symbolic, *runs, variants=1 + empty, tolerance=tolerance)
    static = make_model(nodes, runs[0], opset, fixed=runs[0], **constants)
    check_against_onnxruntime(static, runs[0], tolerance=tolerance)


def as_feeds(values):
    return {name: as_array(data) for name, data in values.items()}


def shaped(*shapes, dtype=np.float32):
    """Return runs that feed noise of each shape as `x`."""
    return [{"x": noise(*shape, dtype=dtype)} for shape in shapes]
