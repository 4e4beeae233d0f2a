"""Variances spelled as E[x²] - E[x]², on data whose mean is far greater than its spread."""

import numpy as np
import pytest
from support.arrays import assert_same
from support.onnx_models import run

MEANS = "m = ReduceMean(x, axes) q = Mul(x, x) e = ReduceMean(q, axes) "
SUMS = "s = ReduceSum(x, axes) t = ReduceSumSquare(x, axes) "
COUNT = "z = Shape<start=1>(x) n = Cast<to=1>(z) "
DIFFERENCE = " p = Mul(m, m) y = Sub(e, p)"
SPELLINGS = {
    "means": MEANS + DIFFERENCE,
    "negated": MEANS + "p = Pow(m, two) g = Neg(p) y = Add(g, e)",
    "with an epsilon": MEANS + "f = Add(e, two) p = Mul(m, m) g = Sub(f, p) y = Sub(g, two)",
    "two equal means": MEANS + "k = ReduceMean(x, axes) p = Mul(m, k) y = Sub(e, p)",
    "counted": SUMS + COUNT + "m = Div(s, n) e = Div(t, n)" + DIFFERENCE,
    "reciprocal": SUMS + COUNT + "r = Reciprocal(n) m = Mul(s, r) e = Mul(r, t)" + DIFFERENCE,
    "divided last": SUMS + COUNT + "p = Mul(s, s) g = Div(p, n) h = Sub(t, g) y = Div(h, n)",
    "norm": COUNT + "m = ReduceMean(x, axes) l = ReduceL2(x, axes) q = Mul(l, l) e = Div(q, n)"
    + DIFFERENCE,
    "magnitude": MEANS.replace("q = Mul(x, x)", "a = Abs(x) q = Pow(a, two)") + DIFFERENCE,
    "narrowed": "w = Cast<to=11>(x) k = ReduceMean(w, axes) m = Cast<to=1>(k) q = Mul(w, w) "
    "f = ReduceMean(q, axes) e = Cast<to=1>(f)" + DIFFERENCE,
}  # fmt: skip
X = np.float32(80000 + np.arange(3 * 24).reshape(3, 24) % 7)


@pytest.mark.parametrize("nodes", SPELLINGS.values(), ids=SPELLINGS)
def test_no_spelling_cancels(nodes):
    got = run(nodes, {"x": X}, axes=[1], two=2.0)
    assert_same(got, [np.float32(np.float64(X).var(1, keepdims=True))], 1e-4)


def test_a_rounded_reciprocal_stands_for_the_count():
    nodes = SUMS + "m = Mul(s, r) e = Mul(t, r)" + DIFFERENCE
    got = run(nodes, {"x": X}, fixed=["x"], axes=[1], r=1 / 24)
    assert_same(got, [np.float32(np.float64(X).var(1, keepdims=True))], 1e-4)


def test_means_taken_one_axis_at_a_time():
    nodes = """k = ReduceMean(x, a) m = ReduceMean(k, b)
        q = Mul(x, x) f = ReduceMean(q, a) e = ReduceMean(f, b)"""
    got = run(nodes + DIFFERENCE, {"x": X}, a=[0], b=[1])
    assert_same(got, [np.float32(np.float64(X).var(keepdims=True))], 1e-4)


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        (SUMS + "m = Mul(s, half) e = Mul(t, half)" + DIFFERENCE, -2.0),
        (MEANS + "p = Mul(m, m) y = Add(e, p)", 26 / 3),
        (MEANS.replace("Mul(x, x)", "Mul(x, half)") + DIFFERENCE, -3.0),
    ],
)
def test_what_only_looks_like_a_variance_keeps_its_value(nodes, wanted):
    assert_same(run(nodes, {"x": [1.0, 2.0, 3.0]}, fixed=["x"], axes=[0], half=0.5), [[wanted]])


def test_in_float64_a_factor_near_one_is_not_a_rounding():
    x, factor = np.float64(X), np.float64(1 - 1e-7)
    got = run(MEANS + "p = Mul(m, m) g = Mul(p, k) y = Sub(e, g)", {"x": x}, axes=[1], k=factor)
    wanted = x.var(1, keepdims=True) + (1 - factor) * x.mean(1, keepdims=True) ** 2
    assert_same(got, [wanted], 1e-6)
