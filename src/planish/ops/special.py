"""Functions of elements that are spelled in the primitive ones."""

from __future__ import annotations

import math

from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.elementwise import divide, pointwise


def sign_bit(x: Expr) -> Expr:
    """Unlike `x < 0`, this holds for -0."""
    return (expr.bitcast(x, DType[f"int{x.dtype.bits}"]) if x.dtype.is_float else x) < 0


def copysign(x: Expr, sign: Expr) -> Expr:
    return expr.select(sign_bit(sign), -abs(x), abs(x))


def logarithm(x: Expr, base: float) -> Expr:
    """A power of the base gives a whole number, which callers often floor."""
    result = expr.apply(Op.log, x) * (1 / math.log(base))
    whole = expr.apply(Op.rint, result)
    return expr.select(expr.equal(expr.apply(Op.pow, base, whole), x), whole, result)


def _smaller_over_larger(a: Expr, b: Expr) -> Expr:
    """Of two magnitudes. Two zeros give 0, and two infinities 1."""
    ratio = expr.minimum(a, b) / expr.maximum(a, b)
    return expr.select(expr.equal(a, b), expr.cast(a > 0, a.dtype), ratio)


def atan2(y: Expr, x: Expr) -> Expr:
    angle = expr.apply(Op.atan, _smaller_over_larger(abs(y), abs(x)))
    angle = expr.select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(expr.select(sign_bit(x), math.pi - angle, angle), y)


def hypot(x: Expr, y: Expr) -> Expr:
    ratio = _smaller_over_larger(abs(x), abs(y))
    length = expr.maximum(abs(x), abs(y)) * expr.apply(Op.sqrt, ratio * ratio + 1)
    is_infinite = expr.equal(abs(x), math.inf) | expr.equal(abs(y), math.inf)
    return expr.select(is_infinite, math.inf, length)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """As Python's `//`, which is not the floor of a rounded quotient: 1 // 0.1 is 9."""

    def element(x: Expr, y: Expr, quotient: Expr) -> Expr:
        rest = expr.apply(Op.rem, x, y)
        short = expr.cast(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), x.dtype)
        if not x.dtype.is_float:
            return quotient - short
        whole = expr.apply(Op.rint, (x - rest) / y - short)
        return expr.select(expr.equal(y, 0), quotient, copysign(whole, quotient))

    return pointwise(element, a, b, divide(a, b))
