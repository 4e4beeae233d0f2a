"""`planish.backend`, beyond what the conformance suite calls."""

import numpy as np
import pytest
from onnx import helper
from support.onnx_text import parse

import planish
from planish.errors import InputError

X = np.float32([1, -2])


def test_inputs_by_name_in_order_or_alone():
    prepared = planish.backend.prepare(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    for inputs in ({"x": X}, [X], X):
        results = prepared.run(inputs)
        assert results[0].tolist() == results["y"].tolist() == [-1, 2]
    with pytest.raises(InputError, match="2 inputs were given"):
        prepared.run([X, X])


def test_run_node():
    node = helper.make_node("Clip", ["x", "", "most"], ["y"])
    assert planish.backend.run_node(node, [X, np.float32(0)])[0].tolist() == [0, -2]


def test_what_is_supported():
    assert planish.backend.supports_device("CPU")
    assert not planish.backend.supports_device("TPU")
    text = "g (float[2] x) => (float[2] y) {{ y = {}(x) }}"
    assert planish.backend.is_compatible(parse(text.format("Neg")))
    assert not planish.backend.is_compatible(parse(text.format("Frobnicate")))


def test_options_reach_the_compiler_or_are_refused():
    model = parse("g (float[2] x) => (float[2] y) { t = Abs(x) y = Neg(t) }")
    assert planish.backend.run_model(model, X, outputs=["t"], rtol=0.1)["t"].tolist() == [1, 2]
    with pytest.raises(InputError, match="no option 'precison'"):
        planish.backend.prepare(model, precison="float16")
