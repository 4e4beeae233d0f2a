"""Operators that work element by element. A comparison gives 0 or 1 in its operands' type."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from planish.frontends.mxnet.registry import Ints, dtype_named, family, operator
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice, one_of
from planish.ops.core import elementwise, special, views
from planish.ops.core.elementwise import apply, pointwise
from planish.ops.nn import activations

Binary = Callable[[Tensor, Tensor], Tensor]

_SAME_NAME = "abs sqrt exp expm1 log log1p erf sin cos tan sinh cosh tanh floor ceil trunc"
_INVERSES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")


@family({name: Op[name] for name in _SAME_NAME.split()})
@family({f"arc{name}": Op[f"a{name}"] for name in _INVERSES})
@family({"negative": Op.neg, "fix": Op.trunc})
def unary(op: Op, x: Tensor) -> Tensor:
    return apply(op, x)


def _rint(x: Expr) -> Expr:
    """MXNet's ties go down."""
    low = expr.apply(Op.floor, x)
    return expr.select(x - low <= 0.5, low, low + 1)


_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": activations.relu,
    "sigmoid": activations.sigmoid,
    "softsign": activations.softsign,
}


@family(
    {
        **_ACTIVATIONS,
        "square": lambda x: x * x,
        "rsqrt": special.rsqrt,
        "reciprocal": lambda x: 1 / x,
        "log2": partial(special.logarithm, base=2),
        "log10": partial(special.logarithm, base=10),
        "degrees": lambda x: x * (180 / math.pi),
        "radians": lambda x: x * (math.pi / 180),
        "round": special.round_half_away,
        "rint": _rint,
        "logical_not": lambda x: expr.cast(expr.equal(x, 0), x.dtype),
    }
)
def of_elements(function: Callable[[Expr], Expr], x: Tensor) -> Tensor:
    return pointwise(function, x)


@operator("sign")
def sign(x: Tensor) -> Tensor:
    """The sign of NaN is 0."""
    return pointwise(lambda a: expr.cast(a > 0, a.dtype) - expr.cast(a < 0, a.dtype), x)


@operator("Activation")
def activation(x: Tensor, *, act_type: str) -> Tensor:
    others: dict[str, Callable[[Expr], Expr]] = {
        "tanh": partial(expr.apply, Op.tanh),
        "softrelu": activations.softplus,
    }
    return pointwise(choice("act_type", act_type, {**_ACTIVATIONS, **others}), x)


@operator("LeakyReLU")
def leaky_relu(
    x: Tensor,
    gamma: Tensor | None = None,
    *,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Tensor:
    if act_type == "prelu" and gamma is not None:
        if gamma.rank == 1:
            gamma = views.unsqueeze(gamma, range(1, x.rank - 1))
        return pointwise(activations.leaky_relu, x, gamma)
    kinds: dict[str, Callable[[Expr], Expr]] = {
        "leaky": partial(activations.leaky_relu, alpha=slope),
        "rrelu": partial(activations.leaky_relu, alpha=(lower_bound + upper_bound) / 2),
        "elu": partial(activations.elu, alpha=slope),
        "selu": activations.selu,
        "gelu": activations.gelu,
    }
    return activations.activate(choice("act_type", act_type, kinds), x)


@operator("hard_sigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return activations.activate(activations.hard_sigmoid, x, alpha=alpha, beta=beta)


@operator("clip")
def clip(x: Tensor, *, a_min: float, a_max: float) -> Tensor:
    return elementwise.clip(x, scalar_like(x, a_min), scalar_like(x, a_max))


def _test(function: Callable[[Expr, Expr], Expr]) -> Binary:
    return partial(pointwise, lambda x, y: expr.cast(function(x, y), x.dtype))


def _logical(op: Op) -> Binary:
    return _test(lambda x, y: expr.apply(op, ~expr.equal(x, 0), ~expr.equal(y, 0)))


def _modulo(x: Expr, y: Expr) -> Expr:
    return expr.select(expr.equal(y, 0), 0, elementwise.floored_remainder(x, y))


_BINARY: dict[str, Binary] = {
    "plus": partial(apply, Op.add),
    "minus": partial(apply, Op.sub),
    "mul": partial(apply, Op.mul),
    "div": elementwise.divide,
    "mod": partial(pointwise, _modulo),
    "hypot": partial(pointwise, special.hypot),
    "power": elementwise.power,
    "maximum": partial(apply, Op.max),
    "minimum": partial(apply, Op.min),
    "equal": _test(expr.equal),
    "not_equal": _test(lambda x, y: ~expr.equal(x, y)),
    "greater": _test(lambda x, y: x > y),
    "greater_equal": _test(lambda x, y: x >= y),
    "lesser": _test(expr.less),
    "lesser_equal": _test(expr.at_most),
    "logical_and": _logical(Op.and_),
    "logical_or": _logical(Op.or_),
    "logical_xor": _logical(Op.xor),
}
_NEWER_NAMES = {"add": "plus", "sub": "minus", "mul": "mul", "div": "div"}
_OLDEST = ("plus", "minus", "mul", "div", "power", "maximum", "minimum")
_REVERSED = ("minus", "div", "mod", "power")


@family({prefix + name: _BINARY[name] for name in _BINARY for prefix in ("_", "broadcast_")})
@family({f"elemwise_{new}": _BINARY[old] for new, old in _NEWER_NAMES.items()})
@family({f"broadcast_{new}": _BINARY[old] for new, old in _NEWER_NAMES.items()})
@family({f"_{name.title()}": _BINARY[name] for name in _OLDEST})
def binary(build: Binary, a: Tensor, b: Tensor) -> Tensor:
    return build(a, b)


def _reversed(build: Binary) -> Binary:
    return lambda a, b: build(b, a)


@family({f"_{name}_scalar": build for name, build in _BINARY.items()})
@family({f"_r{name}_scalar": _reversed(_BINARY[name]) for name in _REVERSED})
@family({f"_{name.title()}Scalar": _BINARY[name] for name in _OLDEST})
def with_scalar(build: Binary, x: Tensor, *, scalar: float = 1, is_int: bool = True) -> Tensor:
    return build(x, scalar_like(x, scalar))


def scalar_like(x: Tensor, number: float) -> Tensor:
    with np.errstate(all="ignore"):
        return x.graph.constant(np.array(number).astype(x.dtype.numpy))


@operator("add_n", "ElementWiseSum")
def add_n(*terms: Tensor) -> Tensor:
    return elementwise.combine(Op.add, terms)


@operator("where")
def where(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    """A condition that is a vector chooses along the first axis."""
    condition = views.unsqueeze(condition, range(condition.rank, then.rank))
    return elementwise.where(elementwise.cast(condition, DType.bool), then, otherwise)


@operator("Cast", "cast")
def cast(x: Tensor, *, dtype: str) -> Tensor:
    return elementwise.cast(x, dtype_named(dtype))


@operator("amp_cast")
def cast_floats(x: Tensor, *, dtype: str) -> Tensor:
    return cast(x, dtype=dtype) if x.dtype.is_float else x


@operator("_contrib_div_sqrt_dim")
def divide_by_root_of_size(x: Tensor) -> Tensor:
    return pointwise(lambda a: a / expr.apply(Op.sqrt, expr.as_expr(x.shape[-1], a.dtype)), x)


@operator("_copy", "identity", "BlockGrad", "stop_gradient", "MakeLoss")
@operator("make_loss", outputs=("loss",))
@operator("LinearRegressionOutput", "MAERegressionOutput")
def identity(x: Tensor) -> Tensor:
    return x


operator("LogisticRegressionOutput")(partial(of_elements, activations.sigmoid))


@operator("Dropout")
def dropout(x: Tensor, *, p: float = 0.5, mode: str = "training", axes: Ints = None) -> Tensor:
    one_of("mode", mode, "training")
    return x
