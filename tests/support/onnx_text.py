"""Whole ONNX models, written in onnx's text syntax."""

import onnx
import onnx.parser

from planish.frontends.onnx.source import OnnxSource
from planish.ir.evaluator import evaluate


def parse(text, opset=21):
    """Parse a graph and its functions, which may be in the domain `local`."""
    opsets = f'"": {opset}, "local": 1, "ai.onnx.ml": 5'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]>\n{text}")


def read(model, outputs=None):
    return OnnxSource(model, {}, outputs)


def evaluated(source, **feeds):
    """Build a graph for these inputs, and run it with no back end."""
    graph, _ = source.build(feeds)
    return evaluate(graph, [feeds[value.name] for value in graph.inputs])
