"""A program keeps many variants, and finds the right one."""

import itertools

import numpy as np
from support.arrays import assert_same, noise
from support.onnx_text import parse

import planish
from planish.backends.backend import Backend
from planish.jit import variants

SUMS = "g (float[2, 3, 4, 5] x, int64[k] axes) => (y) { y = ReduceSum(x, axes) }"
CHOICES = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(4), count)]


def run_all(program):
    x = noise(2, 3, 4, 5)
    for axes in CHOICES:
        assert_same(program.run({"x": x, "axes": np.array(axes)})["y"], x.sum(axes, keepdims=True))


def test_taking_turns_among_many_compiles_each_once(monkeypatch):
    run_all(program := planish.compile(parse(SUMS)))
    monkeypatch.setattr(Backend, "build", None)
    run_all(program)


def test_their_count_is_bounded(monkeypatch):
    monkeypatch.setattr(variants, "_MOST", 3)
    run_all(program := planish.compile(parse(SUMS)))
    assert len(program._variants) == 3
