"""Operators that work element by element, with PyTorch's promotion of types."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

from planish.frontends.torch.registry import Argument, Call, reads
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import TRANSCENDENTALS, Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice
from planish.ops.core import elementwise, probability, special
from planish.ops.core.elementwise import pointwise
from planish.ops.nn import activations


def _operands(call: Call, *given: Argument) -> list[Tensor]:
    """A scalar is not rounded to a narrow type. Arithmetic on booleans is done on bytes."""
    dtype = DType.uint8 if call.dtype is DType.bool else call.dtype
    return [
        call.tensor(x, dtype if isinstance(x, Tensor) and x.rank else dtype.compute) for x in given
    ]


def _compute(function: Callable[..., Expr], call: Call, *given: Argument) -> Tensor:
    operands = _operands(call, *given)
    dtype = DType.uint8 if call.dtype is DType.bool else call.dtype
    return pointwise(function, *operands, dtype=dtype)


def _op(op: Op) -> Callable[..., Expr]:
    return partial(expr.apply, op)


def _rounding(op: Op) -> Callable[..., Expr]:
    return lambda x: expr.apply(op, x) if x.dtype.is_float else x


def _ignoring_nan(op: Op) -> Callable[..., Expr]:
    return lambda a, b: expr.select(
        expr.is_nan(a), b, expr.select(expr.is_nan(b), a, expr.apply(op, a, b))
    )


def _elu(x: Expr, alpha: Expr | float = 1, scale: Expr | float = 1, by: Expr | float = 1) -> Expr:
    return expr.select(x < 0, expr.apply(Op.expm1, x * by) * alpha, x) * scale


def _softplus(x: Expr, beta: Expr | float = 1, threshold: Expr | float = 20) -> Expr:
    return expr.select(x * beta > threshold, x, activations.softplus(x * beta) / beta)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{str(op): _op(op) for op in (*(TRANSCENDENTALS - {Op.pow}), Op.sqrt, Op.abs, Op.neg, Op.mul)},
    **{str(op): _rounding(op) for op in (Op.floor, Op.ceil, Op.trunc)},
    "round.default": _rounding(Op.rint),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": special.rsqrt,
    "exp2": special.exp2,
    "log2": lambda x: special.logarithm(x, 2),
    "log10": lambda x: special.logarithm(x, 10),
    "atan2": special.atan2,
    "copysign": special.copysign,
    "hypot": special.hypot,
    "erfc": special.erfc,
    "erfinv": probability.inverse_erf,
    "lgamma": probability.log_gamma,
    "digamma": probability.digamma,
    "angle": lambda x: expr.select(expr.is_nan(x), x, expr.cast(x < 0, x.dtype) * math.pi),
    "sign": lambda x: expr.cast(x > 0, x.dtype) - expr.cast(x < 0, x.dtype),
    "maximum": expr.maximum,
    "minimum": expr.minimum,
    "fmax": _ignoring_nan(Op.max),
    "fmin": _ignoring_nan(Op.min),
    "relu": activations.relu,
    "leaky_relu": lambda x, slope=0.01: activations.leaky_relu(x, slope),
    "elu": _elu,
    "sigmoid": activations.sigmoid,
    "silu": activations.swish,
    "mish": activations.mish,
    "softplus": _softplus,
    "hardswish": activations.hard_swish,
}
for _name, _function in _FUNCTIONS.items():
    reads(_name)(partial(_compute, _function))


@reads("add")
def add(call: Call, a: Argument, b: Argument, alpha: Argument = 1) -> Tensor:
    return _compute(lambda x, y, scale: x + y * scale, call, a, b, alpha)


@reads("sub")
def subtract(call: Call, a: Argument, b: Argument, alpha: Argument = 1) -> Tensor:
    return _compute(lambda x, y, scale: x - y * scale, call, a, b, alpha)


def _widened(call: Call, *given: Argument) -> list[Tensor]:
    return [elementwise.cast(x, x.dtype.compute) for x in _operands(call, *given)]


@reads("div", "true_divide")
def divide(call: Call, a: Argument, b: Argument, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return special.floor_divide(*_widened(call, a, b))
    if not call.dtype.is_float:
        return elementwise.divide(*_operands(call, a, b))
    if rounding_mode is None:
        return _compute(operator.truediv, call, a, b)
    return _compute(lambda x, y: expr.apply(Op.trunc, expr.cast(x / y, call.dtype)), call, a, b)


def _remainder(floored: bool, call: Call, a: Argument, b: Argument) -> Tensor:
    dividend, divisor = (call.tensor(x, call.dtype) for x in (a, b))
    return elementwise.remainder(dividend, divisor, floored=floored)


reads("remainder")(partial(_remainder, True))
reads("fmod")(partial(_remainder, False))


@reads("pow")
def power(call: Call, base: Argument, exponent: Argument) -> Tensor:
    special_cases = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
    if call.dtype.is_float and isinstance(exponent, int | float) and exponent in special_cases:
        return _compute(_FUNCTIONS[special_cases[exponent]], call, base)
    return elementwise.power(*_widened(call, base, exponent))


@reads("round.decimals")
def round_to_decimals(call: Call, x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return _compute(lambda a: expr.apply(Op.rint, a / scale) * scale, call, x)
    return _compute(lambda a: expr.apply(Op.rint, a * scale) / scale, call, x)


@reads("gelu")
def gelu(call: Call, x: Tensor, approximate: str = "none") -> Tensor:
    forms = {"none": activations.gelu, "tanh": activations.gelu_tanh}
    return _compute(choice("approximate", approximate, forms), call, x)


@reads("clamp")
def clamp(
    call: Call, x: Tensor, low: Argument | None = None, high: Argument | None = None
) -> Tensor:
    """The result may be a bound itself, so the bounds are rounded to its type."""
    for op, bound in ((Op.max, low), (Op.min, high)):
        x = x if bound is None else _compute(_op(op), call, x, call.tensor(bound, call.dtype))
    return x


@reads("hardtanh")
def hard_tanh(call: Call, x: Tensor, low: Argument = -1, high: Argument = 1) -> Tensor:
    return clamp(call, x, low, high)


@reads("ldexp.Tensor")
def ldexp(call: Call, x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.dtype.is_float:
        return _compute(lambda a, n: a * special.exp2(n), call, x, exponent)
    return pointwise(special.ldexp, call.tensor(x, call.dtype), exponent, dtype=call.dtype)


@reads("where.self")
def where(call: Call, condition: Tensor, then: Argument, otherwise: Argument) -> Tensor:
    sides = (call.tensor(x, call.dtype) for x in (then, otherwise))
    return elementwise.where(call.tensor(condition, DType.bool), *sides)


def _bitwise(op: Op, call: Call, *given: Argument) -> Tensor:
    operands = [call.tensor(x, call.dtype) for x in given]
    return (elementwise.shift if op in (Op.shl, Op.shr) else elementwise.apply)(op, *operands)


def _logical(op: Op, call: Call, *given: Argument) -> Tensor:
    return elementwise.apply(op, *(call.tensor(x, DType.bool) for x in given))


for _each in (Op.and_, Op.or_, Op.xor, Op.not_):
    reads(f"bitwise_{_each.strip('_')}")(partial(_bitwise, _each))
    reads(f"logical_{_each.strip('_')}")(partial(_logical, _each))
reads("bitwise_left_shift", "__lshift__")(partial(_bitwise, Op.shl))
reads("bitwise_right_shift", "__rshift__")(partial(_bitwise, Op.shr))


def _test(function: Callable[..., Expr], call: Call, *given: Argument) -> Tensor:
    dtype = call.common_dtype(len(given))
    dtype = DType.uint8 if dtype is DType.bool else dtype
    return pointwise(function, *(call.tensor(x, dtype) for x in given), dtype=DType.bool)


_TESTS: dict[str, Callable[..., Expr]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": expr.equal,
    "ne": lambda a, b: ~expr.equal(a, b),
    "isnan": expr.is_nan,
    "isinf": lambda x: special.is_infinite(x) if x.dtype.is_float else expr.FALSE,
    "signbit": special.sign_bit,
}
for _name, _function in _TESTS.items():
    reads(_name)(partial(_test, _function))
