"""Conversions that clamp or choose their rounding, where a plain cast overflows or wraps."""

from __future__ import annotations

from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ops.builder import Tensor
from planish.ops.checks import choice
from planish.ops.core.elementwise import cast, pointwise

_LARGEST = {
    DType.float8_e4m3fn: 448,
    DType.float8_e4m3fnuz: 240,
    DType.float8_e5m2: 57344,
    DType.float8_e5m2fnuz: 57344,
}
"""Smaller floats have neither infinity nor NaN, so they saturate anyway."""


def saturated(x: Expr, dtype: DType) -> Expr:
    """Cast a float that has been clamped to what a float8 holds."""
    if dtype in _LARGEST:
        x = expr.clip(x, -_LARGEST[dtype], _LARGEST[dtype])
    return expr.cast(x, dtype)


def convert(x: Tensor, dtype: DType, *, saturate: bool, rounding: str) -> Tensor:
    """Cast, with a say in what float8 overflows to and in how float8_e8m0fnu rounds."""
    wide = DType.float64 if x.dtype is DType.float64 else DType.float32
    if x.dtype is dtype:
        return x
    if dtype is DType.float8_e8m0fnu:
        return pointwise(
            lambda a: _power_of_two(expr.cast(a, wide), saturate, rounding), x, dtype=dtype
        )
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 8:
        return pointwise(lambda a: _or_zero(a, dtype), x, dtype=dtype)
    rounds_twice = dtype.is_float and dtype.bits < 32 and dtype is not DType.float16
    if rounds_twice and x.dtype.bits >= 32 and x.dtype is not DType.float32:
        x = pointwise(_rounded_to_odd, cast(x, DType.float64), dtype=DType.float32)
    if saturate and dtype in _LARGEST:
        return pointwise(lambda a: saturated(expr.cast(a, DType.float32), dtype), x, dtype=dtype)
    return cast(x, dtype)


def _rounded_to_odd(x: Expr) -> Expr:
    """Return a float32 that is odd unless it is exact, so that it never becomes a false tie."""
    near = expr.cast(x, DType.float32)
    back, bits = abs(expr.cast(near, x.dtype)), expr.bitcast(near, DType.int32)
    odd = expr.select(back > abs(x), (bits - 1) | 1, expr.select(back < abs(x), bits | 1, bits))
    return expr.bitcast(odd, DType.float32)


def _or_zero(x: Expr, dtype: DType) -> Expr:
    """No format defines what a float that does not fit becomes; in ml_dtypes it is zero."""
    low, high = dtype.limits
    return expr.cast(expr.select((x > low - 1) & (x < high + 1), x, 0), dtype)


def _power_of_two(x: Expr, saturate: bool, rounding: str) -> Expr:
    """Round a magnitude "up", "down" or to the "nearest" (ties up) power of two."""
    least, largest, fraction = 2.0**-127, 2.0**127, (1 << 52) - 1
    carry = choice("rounding mode", rounding, {"up": fraction, "nearest": 1 << 51, "down": 0})
    # In float64 every power that is wanted is a normal number.
    magnitude = expr.cast(abs(x), DType.float64)
    bits = (expr.bitcast(magnitude, DType.int64) + carry) & ~fraction
    power = expr.select(expr.is_nan(x), magnitude, expr.bitcast(bits, DType.float64))
    if saturate:
        power = expr.clip(power, least, largest)
    else:
        power = expr.select((magnitude < least) | (power > largest), float("nan"), power)
    return expr.cast(power, DType.float32)
