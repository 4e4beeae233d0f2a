"""Which function reads which operator, and what such a function is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from planish.frontends.torch.tensors import dtype_of
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Operand
from planish.ops.builder import Builder, Tensor
from planish.ops.core.creation import full
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.views import reshape

Argument: TypeAlias = "Tensor | Operand"
"""A SymInt is a dim; a SymFloat or a SymBool is an expression."""

Decoder = TypeVar("Decoder", bound=Callable[..., Any])

_DECODERS: dict[object, Callable[..., Any]] = {}
_COMPLEX_DECODERS: dict[object, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Call:
    """A node that is being read. Its decoder gets this, and then the node's own arguments.

    The reader casts each result to the type that PyTorch traced, and makes one of a single element
    a scalar where PyTorch does. A result that the decoder leaves out must go unused.
    """

    graph: Builder
    node: Any

    @property
    def dtype(self) -> DType:
        """The type of the first result, or of its parts if it is complex."""
        result = self.node.meta["val"]
        return dtype_of((result[0] if isinstance(result, list | tuple) else result).dtype.to_real())

    def common_dtype(self, count: int) -> DType:
        """Return the type to which PyTorch promotes the first so many arguments."""
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
        traced = map(self.traced, range(count))
        return dtype_of(elementwise_dtypes(*traced, type_promotion_kind=kind)[1])

    def traced(self, position: int) -> Any:
        """Return an argument as PyTorch traced it: a tensor without data, or a number."""
        argument = self.node.args[position]
        return argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument

    def tensor(self, x: Argument, dtype: DType) -> Tensor:
        if isinstance(x, Tensor):
            return converted(x, dtype)
        return full(self.graph, (), dtype, scalar(x, dtype))


def converted(x: Tensor, dtype: DType) -> Tensor:
    """Cast as PyTorch does."""
    if dtype is DType.float8_e4m3fn and x.dtype is not dtype and (largest := _float8_saturation()):
        x = pointwise(lambda a: expr.clip(a, -largest, largest), cast(x, DType.float32))
    return cast(x, dtype)


@cache
def _float8_saturation() -> float | None:
    """Return what an overflow of float8_e4m3fn gives, unless it is NaN, as in older releases."""
    result = float(torch.tensor(math.inf, device="cpu").to(torch.float8_e4m3fn))
    return None if math.isnan(result) else result


def scalar(x: Operand, dtype: DType) -> Expr:
    """Return a number as an expression, rounded to `dtype`."""
    own = DType.float64 if isinstance(x, float) else DType.int64
    return expr.cast(expr.as_expr(x, own), dtype)


def with_axis(x: Tensor) -> Tensor:
    """PyTorch lets a scalar be indexed and reduced along axis 0."""
    return x if x.rank else reshape(x, [1])


def _register(table: dict[object, Any], targets: Sequence[object], decoder: Decoder) -> Decoder:
    table.update(dict.fromkeys(targets, decoder))
    return decoder


def reads(*targets: object) -> Callable[[Decoder], Decoder]:
    """Register a decoder for functions, operators, and ATen's "name.overload" or "name"."""
    return partial(_register, _DECODERS, targets)


def reads_complex(*targets: object) -> Callable[[Decoder], Decoder]:
    """Register a decoder for nodes that take or give a complex tensor, which it sees as a Pair."""
    return partial(_register, _COMPLEX_DECODERS, targets)


def decoder_for(target: Any, *, is_complex: bool = False) -> Callable[..., Any] | None:
    table = _COMPLEX_DECODERS if is_complex else _DECODERS
    if not isinstance(target, torch._ops.OpOverload):
        return table.get(target)
    if target._schema.is_mutable:
        return None
    name = str(target).removeprefix("aten.")
    return table.get(target) or table.get(name) or table.get(name.rpartition(".")[0])


def operators(*, is_complex: bool = False) -> list[str]:
    """Return the names of the ATen operators that have a decoder."""
    table = _COMPLEX_DECODERS if is_complex else _DECODERS
    return [target for target in table if isinstance(target, str)]
