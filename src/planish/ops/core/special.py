"""Special functions, built from the primitive scalar operations."""

from __future__ import annotations

import math

from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.core.elementwise import divide, pointwise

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


def sign_bit(x: Expr) -> Expr:
    """Unlike `x < 0`, this holds for -0."""
    return (expr.bitcast(x, DType[f"int{x.dtype.bits}"]) if x.dtype.is_float else x) < 0


def copysign(x: Expr, sign: Expr) -> Expr:
    return expr.select(sign_bit(sign), -abs(x), abs(x))


def ldexp(x: Expr, exponent: Expr) -> Expr:
    """Return `x * 2**exponent`, for an integer exponent whose power alone may not fit the type."""
    rest, powers = expr.cast(exponent, DType.int64), []
    for _ in range(3 if x.dtype is DType.float64 else 1):
        step = expr.clip(rest, -1022, 1023)
        powers.append(expr.bitcast((step + 1023) << 52, DType.float64))
        rest -= step
    result = expr.cast(x, DType.float64)
    for power in reversed(powers):  # The largest step is last, so a subnormal is rounded once.
        result *= power
    return expr.cast(result, x.dtype)


def exp2(x: Expr) -> Expr:
    """It is exact for a whole number."""
    if x.dtype is DType.float64:
        return expr.apply(Op.pow, 2, x)
    inside = expr.clip(x, -200, 200)
    whole = expr.apply(Op.rint, inside)
    result = expr.apply(Op.exp, (inside - whole) * math.log(2))
    count = expr.bitcast(whole + 1.5 * 2**23, DType.int32) - 0x4B400000
    for half in (count >> 1, count - (count >> 1)):  # The power itself may be out of range.
        result *= expr.bitcast((half + 127) << 23, x.dtype)
    return result


def logarithm(x: Expr, base: float) -> Expr:
    """A power of the base gives a whole number, which callers often floor."""
    result = expr.apply(Op.log, x) * (1 / math.log(base))
    whole = expr.apply(Op.rint, result)
    return expr.select(expr.equal(expr.apply(Op.pow, base, whole), x), whole, result)


def _smaller_over_larger(a: Expr, b: Expr) -> Expr:
    """Return the ratio of two magnitudes. Two zeros give 0, and two infinities 1."""
    ratio = expr.minimum(a, b) / expr.maximum(a, b)
    return expr.select(expr.equal(a, b), expr.cast(a > 0, a.dtype), ratio)


def atan2(y: Expr, x: Expr) -> Expr:
    angle = expr.apply(Op.atan, _smaller_over_larger(abs(y), abs(x)))
    angle = expr.select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(expr.select(sign_bit(x), math.pi - angle, angle), y)


def hypot(x: Expr, y: Expr) -> Expr:
    ratio = _smaller_over_larger(abs(x), abs(y))
    length = expr.maximum(abs(x), abs(y)) * expr.apply(Op.sqrt, ratio * ratio + 1)
    unbounded = is_infinite(x) | is_infinite(y)
    return expr.select(unbounded, math.inf, length)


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
