"""Operators that work element by element."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from planish.errors import ModelError
from planish.frontends.tensorflow.operators.checks import require_all
from planish.frontends.tensorflow.registry import family, operator
from planish.frontends.tensorflow.tensors import dtype_named
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, one_of
from planish.ops.core import elementwise, special, views
from planish.ops.core.elementwise import apply, pointwise
from planish.ops.nn import activations
from planish.ops.quant import quantization

_SAME_NAME = (
    "Abs Neg Sqrt Exp Expm1 Log Log1p Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh "
    "Atanh"
)


@family({name: Op[name.lower()] for name in _SAME_NAME.split()})
@family({"LogicalNot": Op.not_, "Invert": Op.not_})
def unary(op: Op, x: Tensor) -> Tensor:
    return apply(op, x)


@family({"Floor": Op.floor, "Ceil": Op.ceil, "Round": Op.rint, "Rint": Op.rint})
def rounding(op: Op, x: Tensor) -> Tensor:
    return x if x.dtype.is_integer else apply(op, x)


@family(
    {
        "Rsqrt": special.rsqrt,
        "Reciprocal": lambda x: 1 / x,
        "Inv": lambda x: 1 / x,
        "Erfc": special.erfc,
        "Sigmoid": activations.sigmoid,
        "Softplus": activations.softplus,
        "Softsign": activations.softsign,
        "Elu": partial(activations.elu, alpha=1),
        "Selu": activations.selu,
    }
)
def of_floats(function: Callable[[Expr], Expr], x: Tensor) -> Tensor:
    return activations.activate(function, x)


@family(
    {
        "Square": lambda x: x * x,
        "Relu": activations.relu,
        "Relu6": lambda x: expr.minimum(activations.relu(x), 6),
    }
)
def of_numbers(function: Callable[[Expr], Expr], x: Tensor) -> Tensor:
    return pointwise(function, x)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.2) -> Tensor:
    return activations.activate(activations.leaky_relu, x, alpha=alpha)


operator("Sign")(elementwise.sign)


@family({"IsNan": expr.is_nan, "IsInf": special.is_infinite, "IsFinite": special.is_finite})
def classify(test: Callable[[Expr], Expr], x: Tensor) -> Tensor:
    float_dtype(x)
    return pointwise(test, x, dtype=DType.bool)


@family({"Add": Op.add, "AddV2": Op.add, "Sub": Op.sub, "Mul": Op.mul})
@family({"Maximum": Op.max, "Minimum": Op.min, "Less": Op.lt, "LessEqual": Op.le})
@family({"LogicalAnd": Op.and_, "LogicalOr": Op.or_})
@family({"BitwiseAnd": Op.and_, "BitwiseOr": Op.or_, "BitwiseXor": Op.xor})
def binary(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return apply(op, a, b)


@family({"Greater": Op.lt, "GreaterEqual": Op.le})
def swapped(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return apply(op, b, a)


@family({"Equal": False, "NotEqual": True})
def equal(negated: bool, a: Tensor, b: Tensor, *, incompatible_shape_error: bool = True) -> Tensor:
    """Shapes that do not broadcast are an error either way."""
    same = apply(Op.eq, a, b)
    return apply(Op.not_, same) if negated else same


@family({"LeftShift": Op.shl, "RightShift": Op.shr})
def shift(op: Op, x: Tensor, count: Tensor) -> Tensor:
    most = x.dtype.bits - 1
    return apply(op, x, pointwise(lambda n: expr.clip(n, 0, most), count))


@operator("Div", "RealDiv")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return elementwise.divide(a, b)


@operator("TruncateDiv")
def truncate_divide(a: Tensor, b: Tensor) -> Tensor:
    return rounding(Op.trunc, elementwise.divide(a, b))


@operator("FloorDiv")
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Unlike Python's, that of floats is the floor of the rounded quotient."""
    return apply(Op.floor, divide(a, b)) if a.dtype.is_float else special.floor_divide(a, b)


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.dtype.is_integer:
        is_allowed = pointwise(lambda n: n >= 0, exponent, dtype=DType.bool)
        require_all(is_allowed, "an integer cannot be raised to a negative power")
    return elementwise.power(x, exponent)


@family({"FloorMod": True, "Mod": False, "TruncateMod": False})
def remainder(floored: bool, a: Tensor, b: Tensor) -> Tensor:
    return elementwise.remainder(a, b, floored=floored)


def _unless_zero(x: Expr, result: Expr) -> Expr:
    return expr.select(expr.equal(x, 0), 0, result)


@family(
    {
        "Atan2": special.atan2,
        "DivNoNan": lambda x, y: _unless_zero(y, x / y),
        "MulNoNan": lambda x, y: _unless_zero(y, x * y),
        "Xdivy": lambda x, y: _unless_zero(x, x / y),
        "Xlogy": lambda x, y: _unless_zero(x, x * expr.apply(Op.log, y)),
        "Xlog1py": lambda x, y: _unless_zero(x, x * expr.apply(Op.log1p, y)),
    }
)
def of_two_floats(function: Callable[[Expr, Expr], Expr], a: Tensor, b: Tensor) -> Tensor:
    return pointwise(function, a, b, dtype=float_dtype(a, b))


@operator("SquaredDifference")
def squared_difference(a: Tensor, b: Tensor) -> Tensor:
    return pointwise(lambda x, y: (x - y) * (x - y), a, b)


@operator("AddN")
def add_n(*terms: Tensor) -> Tensor:
    return elementwise.combine(Op.add, terms)


@operator("ClipByValue")
def clip_by_value(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return apply(Op.max, apply(Op.min, x, high), low)


operator("SelectV2")(elementwise.where)


@operator("Select")
def select(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    """A condition that is a vector chooses along the first axis."""
    if condition.rank == 1:
        condition = views.unsqueeze(condition, range(1, then.rank))
    return elementwise.where(condition, then, otherwise)


@operator("Cast")
def cast(x: Tensor, *, DstT: str, Truncate: bool = False) -> Tensor:
    dtype = dtype_named(DstT)
    if x.dtype.is_float and dtype.is_float and dtype.bits < x.dtype.bits:
        one_of("Truncate", Truncate, False)
    return elementwise.cast(x, dtype)


@operator("Bitcast")
def bitcast(x: Tensor, *, type: str) -> Tensor:
    return elementwise.bitcast(x, dtype_named(type))


@operator("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(
    x: Tensor, low: Tensor, high: Tensor, *, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    if not 2 <= num_bits <= 16:
        raise ModelError(f"num_bits must be from 2 to 16, not {num_bits}")
    return quantization.fake_quantize(x, low, high, int(narrow_range), (1 << num_bits) - 1)


@operator("FakeQuantWithMinMaxArgs")
def fake_quant_by_attributes(
    x: Tensor, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    low, high = (x.graph.constant(bound, x.dtype) for bound in (min, max))
    return fake_quant(x, low, high, num_bits=num_bits, narrow_range=narrow_range)
