"""Functions of elements that are no single scalar operation."""

from __future__ import annotations

import math

from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op

_ERFC_TAIL = 2
_ERFC_STEPS = {DType.float32: 6, DType.float64: 28}
_ERFC_VANISHES = 30


def rsqrt(x: Expr) -> Expr:
    return 1 / expr.apply(Op.sqrt, x)


def is_infinite(x: Expr) -> Expr:
    return expr.equal(abs(x), math.inf)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def round_half_away(x: Expr) -> Expr:
    whole = expr.apply(Op.trunc, x)
    return expr.select(abs(x - whole) >= 0.5, expr.select(x < 0, whole - 1, whole + 1), whole)


def erfc(x: Expr) -> Expr:
    """`1 - erf(x)` cancels in the tail, so there it is the even part of Laplace's fraction."""
    far = expr.minimum(x, _ERFC_VANISHES)
    square, steps = far * far, _ERFC_STEPS[x.dtype]
    top, bottom = square + (2 * steps + 0.5), expr.as_expr(1, x.dtype)
    for k in range(steps, 0, -1):
        top, bottom = (square + (2 * k - 1.5)) * top - bottom * (k * (k - 0.5)), top
    tail = far * bottom / (top * math.sqrt(math.pi)) * expr.apply(Op.exp, -square)
    return expr.select(x > _ERFC_TAIL, tail, 1 - expr.apply(Op.erf, x))


def atan2(y: Expr, x: Expr) -> Expr:
    def is_negative(a: Expr) -> Expr:
        return (a < 0) | (1 / a < 0)

    flat = expr.equal(y, 0) & ~expr.is_nan(x)
    slope = expr.select(flat, 0, expr.select(expr.equal(abs(y), abs(x)), 1, abs(y / x)))
    acute = expr.apply(Op.atan, slope)
    angle = expr.select(is_negative(x), math.pi - acute, acute)
    return expr.select(is_negative(y), -angle, angle)
