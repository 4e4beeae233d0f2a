"""The search finds every variant that some call needs, and no other."""

import pytest
from support.built import Built

from planish.errors import ModelError
from planish.export.coverage import TooManyVariantsError, other_examples
from planish.ir import expr
from planish.ir.dtypes import DType


def found(ask, **inputs):
    """Return the sizes of the other variants, where `ask` takes a builder and the sizes."""

    def model(x, **more):
        ask(x.graph, *x.shape, **more)
        return [x]

    source = Built(model, x=["a", "b"], **inputs)
    return [example["x"].shape for example in other_examples(source, *source.build(None))]


@pytest.mark.parametrize(
    "condition",
    [
        lambda a, b: expr.equal(a, 0),
        lambda a, b: expr.equal((a - 400) // 160, 3000),
        lambda a, b: expr.equal(a * a + b * b, 2 * 777**2),
        lambda a, b: expr.equal(a % 97, 50) & expr.equal(a % 89, 7),
        lambda a, b: expr.equal(a, 700) & expr.equal(b, 900),
        lambda a, b: expr.less(5_000_000, a),
        lambda a, b: expr.equal(expr.cast(expr.position(a), DType.float32) * 0.25, 333.0),
    ],
)
def test_sizes_that_few_calls_have(condition):
    [sizes] = found(lambda graph, a, b: graph.decide(condition(a, b), likely=False))
    assert condition(*sizes) is expr.TRUE


def test_what_no_sizes_reach_is_left_out():
    assert not found(lambda graph, a, b: graph.decide(expr.equal(a * a % 4, 2), likely=False))


@pytest.mark.parametrize("fails_at_once", [False, True])
def test_a_variant_among_sizes_that_are_refused(fails_at_once):
    def ask(graph, a, b):
        if graph.decide(expr.equal(a, b), likely=True):
            return
        if not fails_at_once:
            graph.require(expr.equal(a, b + 1234), "no")
        elif not graph.decide(expr.equal(a, b + 1234), likely=True):
            raise ModelError("no")

    [(a, b)] = found(ask)
    assert a == b + 1234


def test_a_variant_that_depends_on_values_is_refused_by_name():
    def ask(graph, a, b, axes):
        if graph.decide(expr.equal(a, 40), likely=False):
            graph.array(axes)

    with pytest.raises(TooManyVariantsError, match=r"the values of \['axes'\]"):
        found(ask, axes=("int64", [1]))


def test_a_variant_for_each_size_is_refused():
    def ask(graph, a, b):
        if graph.decide(expr.less(100, a), likely=False):
            graph.static(a)

    with pytest.raises(TooManyVariantsError, match=r"x.shape\[0\]"):
        found(ask)
