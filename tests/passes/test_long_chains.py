"""Chains whose fused expression would be too deep to walk, or would double with each step."""

import ml_dtypes
import numpy as np
from support.arrays import assert_same, noise
from support.onnx_models import run

X = noise(6, 10)


def repeated(step, count, **feeds):
    """In `step`, $ is the last result and @ the next."""
    steps = (step.replace("$", f"x{n}").replace("@", f"x{n + 1}") for n in range(count))
    return run(" ".join(steps), {"x0": X, **feeds}, pads=[1, 0, 0, 0], first=[0], last=[-1])


def test_emulated_casts():
    got = repeated("@a = Cast<to=17>($) @ = Cast<to=1>(@a)", 30)
    assert_same(got, [np.float32(X.astype(ml_dtypes.float8_e4m3fn))], 0)


def test_shuffles():
    wanted = X
    for _ in range(40):
        wanted = wanted.T.reshape(X.shape)
    assert_same(repeated("@s = Shape($) @a = Transpose($) @ = Reshape(@a, @s)", 40), [wanted], 0)


def test_gathers():
    got = repeated("@ = Gather($, places)", 50, places=[1, 2, 3, 4, 5, 0])
    assert_same(got, [np.roll(X, -50, 0)], 0)


def test_reflections():
    got = repeated('@a = Pad<mode="reflect">($, pads) @ = Slice(@a, first, last)', 30)
    assert_same(got, [X[[0, 1] * 3]], 0)


def test_gathers_at_places_that_are_worked_out():
    nodes = """n = Size(x) all = Range(zero, n, two) halves = Div(all, two) a = Gather(x, halves)
        m = Size(a) some = Range(zero, m, two) from_end = Sub(some, m) y = Gather(a, from_end)"""
    x = noise(21)
    assert_same(run(nodes, {"x": x}, zero=0, two=2), [x[:11:2]], 0)
