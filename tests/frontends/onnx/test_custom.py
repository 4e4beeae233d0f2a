"""Operators that a user registers."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.onnx_text import parse

import planish
from planish.errors import InputError, ModelError
from planish.frontends.onnx import registry

X = np.float32([[1, 5, 3]])


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_decoders", dict(registry._decoders))


def run(nodes):
    model = parse(f"g (float[n, 3] x) => (float[] y) {{ {nodes} }}")
    return planish.compile(model).run({"x": X})["y"].tolist()


def test_the_example_in_the_manual(capsys):
    manual = (Path(__file__).parents[3] / "docs" / "onnx.md").read_text()
    section = manual.partition("## Your own operators")[2]
    code, printed = re.findall(r"```\w*\n(.*?)```", section, re.DOTALL)[:2]
    exec(code, {})
    assert capsys.readouterr().out == printed


def test_several_results_optional_inputs_and_versions():
    @planish.register_operator("local", "Best")
    def best(op, x, bias=None, *, count):
        return op.TopK(x if bias is None else op.Add(x, bias), [count], outputs=2)

    @planish.register_operator("local", "Best", since=2)
    def later(op, x):
        return x

    assert run("y, at = local.Best<count = 2>(x)") == [[5, 3]]
    assert run("top, y = local.Best<count = 2>(x, x)") == [[1, 2]]
    with pytest.raises(ModelError, match="attribute 'count' is missing"):
        run("y = local.Best(x)")


def test_the_latest_registration_counts():
    for factor in (2, 3):
        planish.register_operator("local", "Times")(lambda op, x: op.Mul(x, factor))
        assert run("y = local.Times(x)") == (X * factor).tolist()


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (
            lambda op, x: op.Frobnicate(x),
            r"\(Bad\).*\(Frobnicate\): this operator is not supported",
        ),
        (lambda op, x: 3, "must return what operators of `op` gave it"),
    ],
)
def test_a_faulty_builder(builder, message):
    planish.register_operator("local", "Bad")(builder)
    with pytest.raises(ModelError, match=message):
        run("y = local.Bad(x)")


def test_a_standard_operator_keeps_its_meaning():
    with pytest.raises(InputError, match="needs a domain"):
        planish.register_operator("", "Relu")
