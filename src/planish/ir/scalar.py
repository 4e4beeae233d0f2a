"""Scalar operations, and their meaning in NumPy."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from planish.ir.dtypes import Array, DType


class Op(enum.StrEnum):
    """An operation on operands of one type.

    Integers wrap. Integer `div` and every `rem` truncate, as in C; by zero, integers give 0.
    `min` and `max` keep a NaN. `rint` rounds ties to even. A shift by the type's width or more
    shifts every bit out. `and_`, `or_`, `xor` and `not_` serve booleans and integers.
    """

    neg = enum.auto()
    abs = enum.auto()
    not_ = enum.auto()
    floor = enum.auto()
    ceil = enum.auto()
    trunc = enum.auto()
    rint = enum.auto()
    sqrt = enum.auto()
    exp = enum.auto()
    expm1 = enum.auto()
    log = enum.auto()
    log1p = enum.auto()
    erf = enum.auto()
    sin = enum.auto()
    cos = enum.auto()
    tan = enum.auto()
    asin = enum.auto()
    acos = enum.auto()
    atan = enum.auto()
    sinh = enum.auto()
    cosh = enum.auto()
    tanh = enum.auto()
    asinh = enum.auto()
    acosh = enum.auto()
    atanh = enum.auto()
    add = enum.auto()
    sub = enum.auto()
    mul = enum.auto()
    div = enum.auto()
    rem = enum.auto()
    pow = enum.auto()
    min = enum.auto()
    max = enum.auto()
    and_ = enum.auto()
    or_ = enum.auto()
    xor = enum.auto()
    shl = enum.auto()
    shr = enum.auto()
    eq = enum.auto()
    lt = enum.auto()
    le = enum.auto()


COMPARISONS = frozenset([Op.eq, Op.lt, Op.le])
TRANSCENDENTALS = frozenset(
    [
        *(Op.exp, Op.expm1, Op.log, Op.log1p, Op.erf, Op.pow),
        *(Op.sin, Op.cos, Op.tan, Op.asin, Op.acos, Op.atan),
        *(Op.sinh, Op.cosh, Op.tanh, Op.asinh, Op.acosh, Op.atanh),
    ]
)
"""These take floats only."""


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


NUMPY_FUNCTIONS: dict[Op, Any] = {op: getattr(np, op, None) for op in Op} | {
    Op.neg: np.negative,
    Op.not_: np.invert,
    Op.rint: np.round,
    Op.erf: _erf,
    Op.sub: np.subtract,
    Op.mul: np.multiply,
    Op.div: _divide,
    Op.rem: np.fmod,
    Op.min: np.minimum,
    Op.max: np.maximum,
    Op.and_: np.bitwise_and,
    Op.or_: np.bitwise_or,
    Op.xor: np.bitwise_xor,
    Op.shl: np.left_shift,
    Op.shr: np.right_shift,
    Op.eq: np.equal,
    Op.lt: np.less,
    Op.le: np.less_equal,
}


def compute(op: Op, *operands: Array) -> Array:
    function: Callable[..., Any] = NUMPY_FUNCTIONS[op]
    with np.errstate(all="ignore"):
        return np.asarray(function(*operands))


def convert(x: Array, to: DType) -> Array:
    """Round or wrap to `to`, and return the result in `to.compute`.

    A float becomes an integer through a 64-bit one: it truncates, saturates there (NaN gives 0),
    and then wraps.
    """
    with np.errstate(all="ignore"):
        if x.dtype.kind == "f" and to.is_integer:
            x = _saturate(x, DType.uint64 if to is DType.uint64 else DType.int64)
        elif to.is_float and to.bits < 32:
            x = x if to is DType.float16 else x.astype(np.float32)
        return np.asarray(x.astype(to.numpy).astype(to.compute.numpy))


def _saturate(x: Array, to: DType) -> Array:
    low, high = (to.numpy.type(limit) for limit in to.limits)
    inside = np.where(np.isnan(x), 0, x).astype(to.numpy)
    return np.where(x >= float(high), high, np.where(x <= float(low), low, inside))


def identity(op: Op, dtype: DType) -> bool | int | float:
    """Return what a reduction by `op` gives for no elements."""
    if op in (Op.add, Op.mul):
        return int(op is Op.mul)
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return low if op is Op.max else high
