"""Python's arithmetic on sizes and numbers, and the assertions that tracing leaves."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from planish.errors import ModelError
from planish.frontends.torch.registry import Call, reads, scalar
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Operand
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import only_element, only_size
from planish.ops.core.elementwise import floored_remainder

_ARITHMETIC: dict[object, Callable[..., Expr]] = {
    **{
        getattr(operator, name): getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge", "and_", "or_")
    },
    operator.pos: lambda x: x,
    operator.eq: expr.equal,
    operator.ne: lambda a, b: ~expr.equal(a, b),
    operator.mod: floored_remainder,
    torch.sym_not: operator.invert,
    torch.sym_min: expr.minimum,
    torch.sym_max: expr.maximum,
}
_ON_FLOATS: dict[object, Callable[..., Expr]] = {
    operator.truediv: operator.truediv,
    torch.sym_float: lambda x: x,
    torch.sym_int: partial(expr.apply, Op.trunc),
    math.trunc: partial(expr.apply, Op.trunc),
    math.floor: partial(expr.apply, Op.floor),
    math.ceil: partial(expr.apply, Op.ceil),
    round: partial(expr.apply, Op.rint),
    torch._sym_sqrt: partial(expr.apply, Op.sqrt),
}


def _type_of(x: Operand) -> DType:
    if isinstance(x, Expr):
        return x.dtype
    if isinstance(x, bool):
        return DType.bool
    return DType.float64 if isinstance(x, float) else DType.int64


def _as_traced(call: Call, x: Expr) -> Operand:
    """An integer becomes a dim, if need be by being read at run time."""
    if type(call.node.meta["val"]) not in (int, torch.SymInt):
        return x
    dim = expr.as_dim(x)
    return only_size(call.tensor(x, DType.int64)) if dim is None else dim


@reads(*_ARITHMETIC)
def arithmetic(call: Call, *operands: Operand) -> Operand:
    widest = max(map(_type_of, operands), key=[DType.bool, DType.int64, DType.float64].index)
    return _as_traced(call, _ARITHMETIC[call.node.target](*(scalar(x, widest) for x in operands)))


@reads(*_ON_FLOATS)
def float_arithmetic(call: Call, *operands: Operand) -> Operand:
    function = _ON_FLOATS[call.node.target]
    return _as_traced(call, function(*(scalar(x, DType.float64) for x in operands)))


@reads(operator.floordiv)
def floor_divide(call: Call, a: Any, b: Any) -> Dim:
    if DType.float64 in map(_type_of, (a, b)) or not call.graph.presume_nonnegative(b):
        raise ModelError("only an integer divided by a positive one is supported")
    return dims.floordiv(a, b)


@reads(operator.pow)
def power(call: Call, base: Any, exponent: Operand) -> Operand:
    if _type_of(base) is DType.int64 and isinstance(exponent, int) and exponent >= 0:
        return dims.product([base] * exponent)
    wide = (scalar(x, DType.float64) for x in (base, exponent))
    return _as_traced(call, expr.apply(Op.pow, *wide))


@reads(torch.sym_sum)
def total(_: Call, sizes: list[Dim]) -> Dim:
    return dims.total(sizes)


@reads(torch.sym_ite)
def choose(call: Call, condition: Operand, a: Operand, b: Operand) -> Operand:
    sides = (scalar(x, _type_of(a)) for x in (a, b))
    return _as_traced(call, expr.select(scalar(condition, DType.bool), *sides))


@reads("sym_size.int")
def size(_: Call, x: Tensor, axis: int) -> Dim:
    return x.shape[axis]


@reads("sym_numel")
def count(_: Call, x: Tensor) -> Dim:
    return x.size


@reads("_local_scalar_dense")
def item(call: Call, x: Tensor) -> Operand:
    element = only_element(x)
    return _as_traced(call, scalar(element, DType.float64) if x.dtype.is_float else element)


@reads("_assert_scalar", "_assert_async.msg")
def require(call: Call, condition: Tensor | Operand, message: str) -> None:
    holds = scalar(
        only_element(condition) if isinstance(condition, Tensor) else condition, DType.bool
    )
    if holds.reads_memory:
        holds = expr.equal(only_size(call.tensor(holds, DType.int64)), 1)
    call.graph.require(holds, message.replace("{", "{{").replace("}", "}}"))


@reads("_assert_tensor_metadata", "sym_constrain_range_for_size", "sym_constrain_range")
def settled_by_tracing(*_: object, **__: object) -> None:
    pass
