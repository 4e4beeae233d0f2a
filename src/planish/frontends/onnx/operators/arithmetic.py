"""Decoders of elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from functools import partial

from planish.frontends.onnx.registry import operator
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice, float_dtype
from planish.ops.core import elementwise
from planish.ops.core.elementwise import pointwise

_UNARY = {
    **{name: Op[name.lower()] for name in ("Abs", "Neg", "Ceil", "Floor", "Sqrt", "Erf")},
    **{name: Op[name.lower()] for name in ("Exp", "Expm1", "Log", "Log1p")},
    **{name: Op[name.lower()] for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: Op[name.lower()] for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
    "Round": Op.rint,
    "Not": Op.not_,
    "BitwiseNot": Op.not_,
}
_BINARY = {
    "Add": Op.add,
    "Sub": Op.sub,
    "Mul": Op.mul,
    "And": Op.and_,
    "Or": Op.or_,
    "Xor": Op.xor,
    "BitwiseAnd": Op.and_,
    "BitwiseOr": Op.or_,
    "BitwiseXor": Op.xor,
    "Equal": Op.eq,
    "Less": Op.lt,
    "LessOrEqual": Op.le,
}


def _unary(op: Op, x: Tensor) -> Tensor:
    return elementwise.apply(op, x)


def _binary(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return elementwise.apply(op, a, b)


def _swapped(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return elementwise.apply(op, b, a)


def _variadic(op: Op, *operands: Tensor) -> Tensor:
    return elementwise.combine(op, operands)


for _name, _op in _UNARY.items():
    operator(_name)(partial(_unary, _op))
for _name, _op in _BINARY.items():
    operator(_name)(partial(_binary, _op))
for _name, _op in {"Greater": Op.lt, "GreaterOrEqual": Op.le}.items():
    operator(_name)(partial(_swapped, _op))
for _name, _op in {"Sum": Op.add, "Min": Op.min, "Max": Op.max}.items():
    operator(_name)(partial(_variadic, _op))
operator("Div")(elementwise.divide)
operator("Pow")(elementwise.power)
operator("Sign")(elementwise.sign)
operator("Where")(elementwise.where)


@operator("Clip")
def clip_by_attributes(
    x: Tensor, *, min: float = -3.4028234663852886e38, max: float = 3.4028234663852886e38
) -> Tensor:
    return pointwise(lambda a: expr.clip(a, min, max), x)


@operator("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return elementwise.clip(x, low, high)


@operator("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    float_dtype(x)
    return pointwise(expr.is_nan, x, dtype=DType.bool)


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    def element(a: Expr) -> Expr:
        negative = expr.equal(a, -math.inf) & bool(detect_negative)
        return negative | (expr.equal(a, math.inf) & bool(detect_positive))

    float_dtype(x)
    return pointwise(element, x, dtype=DType.bool)


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return pointwise(lambda a: 1 / a, x, dtype=float_dtype(x))


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return elementwise.remainder(a, b, floored=choice("fmod", fmod, {0: True, 1: False}))


@operator("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    op = choice("direction", direction, {"LEFT": Op.shl, "RIGHT": Op.shr})
    return elementwise.shift(op, x, count)


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return elementwise.average(operands)
