"""Whole ONNX models, written in onnx's text syntax."""

import onnx
import onnx.parser
from support.arrays import as_array

from planish.frontends.onnx.source import OnnxSource
from planish.ir.evaluator import evaluate


def parse(text, opset=21, **weights):
    """Parse a graph and its functions, which may be in the domain `local`."""
    opsets = f'"": {opset}, "local": 1, "ai.onnx.ml": 5, "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]>\n{text}")
    for name, weight in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(weight), name))
    return model


def read(model, outputs=None):
    return OnnxSource(model, {}, outputs)


def evaluated(source, **feeds):
    """Build a graph for these inputs, and run it with no back end."""
    graph, _ = source.build(feeds)
    return evaluate(graph, [feeds[value.name] for value in graph.inputs])


def kinds_of_nodes(model):
    graph, _ = read(model).build(None)
    return {type(node).__name__ for node in graph.nodes}
