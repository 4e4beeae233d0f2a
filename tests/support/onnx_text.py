"""Whole ONNX models, written in onnx's text syntax."""

import numpy as np
import onnx
import onnx.parser
import pytest
from support.onnx_models import peer

import planish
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


def assert_same(got, want, tolerance=1e-5):
    """Compare results that may be lists, dicts or None."""
    if isinstance(want, list):
        assert isinstance(got, list)
        for pair in zip(got, want, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(want, dict):
        assert got == pytest.approx(want, rel=tolerance, abs=tolerance)
    elif want is None:
        assert got is None
    elif want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def check_against_onnxruntime(model, *calls, variants=1, tolerance=1e-5):
    """Make each call on one program, which may be compiled `variants` times."""
    session = peer(model)
    program = planish.compile(model)
    for feeds in calls:
        assert_same(list(program.run(feeds).values()), session.run(None, feeds), tolerance)
    assert len(program._variants) <= variants


def kinds_of_nodes(model):
    graph, _ = read(model).build(None)
    return {type(node).__name__ for node in graph.nodes}
