"""Sizes, and conditions on them, at run time."""

import itertools

import pytest

from planish.ir import dims, expr
from planish.ir.dims import Symbol
from planish.ir.dtypes import DType
from planish.ir.requirements import holds

A, B = Symbol("a", True), Symbol("b", False)
SIZES = list(itertools.product(range(-9, 10), range(4)))


def test_halving_twice_is_one_division():
    quarter = dims.ceildiv(dims.ceildiv(A, 2), 2)
    assert quarter is dims.ceildiv(A, 4)
    ninth = ((A + 1) // 3 - 2) // 3
    assert all(dims.evaluate(ninth, {A: a}) == ((a + 1) // 3 - 2) // 3 for a in range(-30, 30))


@pytest.mark.parametrize(
    ("condition", "want"),
    [
        (
            expr.less(A // B, 1) & ~expr.equal(A % B, 1),
            lambda a, b: not b or (a < b and a % b != 1),
        ),
        (
            expr.at_most(dims.maximum(A, B), 2) | expr.equal(A, 5),
            lambda a, b: max(a, b) < 3 or a == 5,
        ),
        (
            expr.as_expr(A, DType.float32) / 2 < expr.as_expr(B, DType.float32),
            lambda a, b: a < 2 * b,
        ),
    ],
)
def test_conditions(condition, want):
    assert [holds(condition, {A: a, B: b}) for a, b in SIZES] == [want(*each) for each in SIZES]
