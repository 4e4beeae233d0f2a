"""The special functions of probability distributions. Most compute in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps

from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.core.special import copysign, erfc, is_infinite

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""The even numbers, from the second on."""
_SERIES_START = 10
"""From here on Stirling's series is exact to rounding. A smaller argument is shifted up."""
_HALLEY_STEPS = 3
_INVERSE_ERF_CENTER = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_INVERSE_ERF_TAIL = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)
"""Giles's polynomials for float32, highest power first."""


def _in_float64(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return wraps(function)(lambda x: expr.cast(function(expr.cast(x, DType.float64)), x.dtype))


def _log(x: Expr) -> Expr:
    return expr.apply(Op.log, x)


def _series(z: Expr, divisor: Callable[[int], int]) -> Expr:
    """Return the sum over even n of B(n) / (divisor(n) * z ** n)."""
    total = expr.as_expr(0, z.dtype)
    for k, number in reversed([*enumerate(_BERNOULLI, 1)]):
        total = (total + number / divisor(2 * k)) / (z * z)
    return total


def _half_turns(x: Expr) -> Expr:
    """Return the angle of least magnitude that differs from `pi * x` by a multiple of pi."""
    return (x - expr.apply(Op.rint, x)) * math.pi


@_in_float64
def log_gamma(x: Expr) -> Expr:
    """Return the logarithm of the magnitude of the gamma function."""
    y = expr.select(x < 0, 1 - x, x)
    z, passed = expr.select(y < _SERIES_START, y + _SERIES_START, y), y
    for step in range(1, _SERIES_START):
        passed *= y + step
    series = z * _series(z, lambda n: n * (n - 1))
    result = (z - 0.5) * _log(z) - z + math.log(2 * math.pi) / 2 + series
    result -= expr.select(y < _SERIES_START, _log(abs(passed)), 0)
    result = expr.select(expr.equal(y, 1) | expr.equal(y, 2), 0, result)
    reflected = math.log(math.pi) - _log(abs(expr.apply(Op.sin, _half_turns(x)))) - result
    return expr.select(is_infinite(x), math.inf, expr.select(x < 0, reflected, result))


@_in_float64
def digamma(x: Expr) -> Expr:
    y = expr.select(x < 0, 1 - x, x)
    z = y + _SERIES_START
    result = _log(z) - 0.5 / z - _series(z, lambda n: n)
    for step in range(_SERIES_START):
        result -= 1 / (y + step if step else y)
    angle = _half_turns(x)
    reflected = result - math.pi / expr.apply(Op.tan, angle)
    return expr.select(x < 0, expr.select(expr.equal(angle, 0), math.nan, reflected), result)


def inverse_erf(y: Expr) -> Expr:
    if y.dtype is DType.float64:
        return _precise_inverse_erf(y)
    w = -_log((1 - y) * (1 + y))
    t, factor = expr.select(w < 5, w - 2.5, expr.apply(Op.sqrt, w) - 3), expr.as_expr(0, y.dtype)
    for pair in zip(_INVERSE_ERF_CENTER, _INVERSE_ERF_TAIL, strict=True):
        factor = factor * t + expr.select(w < 5, *(expr.const(c, y.dtype) for c in pair))
    return expr.select(expr.equal(abs(y), 1), math.inf, factor) * y


def _precise_inverse_erf(y: Expr) -> Expr:
    central, tail = abs(y), 1 - abs(y)
    is_central = central < 0.5
    logarithm = expr.select(
        is_central, expr.apply(Op.log1p, -central * central), _log(tail * (2 - tail))
    )
    # Winitzki's approximation is the first guess, and Halley's method improves it.
    middle, ratio = 2 / (math.pi * 0.147) + logarithm / 2, -logarithm / 0.147
    x = expr.apply(Op.sqrt, expr.apply(Op.sqrt, middle * middle + ratio) - middle)
    for _ in range(_HALLEY_STEPS):
        error = expr.select(is_central, expr.apply(Op.erf, x) - central, tail - erfc(x))
        step = error * expr.apply(Op.exp, x * x) * (math.sqrt(math.pi) / 2)
        x -= step / (1 + x * step)
    return copysign(expr.select(expr.equal(tail, 0), math.inf, x), y)
