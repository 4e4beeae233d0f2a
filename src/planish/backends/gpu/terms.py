"""Expressions that are in no graph, only in a GPU's kernels."""

from __future__ import annotations

from typing import Any

from planish.ir import expr
from planish.ir.dims import Symbol
from planish.ir.dtypes import DType
from planish.ir.expr import Const, Expr, Load
from planish.numerics import ranges

_MODERATE = 1e15


class Argument(Expr):
    """A 32-bit constant whose bits the host passes in, as it does sizes. A float is moderate."""

    def __init__(self, number: int, dtype: DType, is_small: bool) -> None:
        self.symbol = Symbol(f"argument{number}", True)
        self.dtype, self.is_small = dtype, is_small


class Kept(Expr):
    """`result`, whose `bits` are stored on the way, as the tensor's `element`."""

    def __init__(self, result: Expr, bits: Expr, element: Expr) -> None:
        self.result, self.bits, self.element = result, bits, element
        self.dtype = result.dtype
        self._adopt(result, bits, element)

    def rebuild(self, children: list[Any]) -> Expr:
        return Kept(*children)

    @property
    def target(self) -> Load:
        return expr.loads_in(self.element)[0]


def is_moderate(x: Expr) -> bool:
    """Tell whether `x` is a float32 constant that is far from both ends of the type's range."""
    is_inside = isinstance(x, Const) and 1 / _MODERATE < abs(x.value) < _MODERATE
    return x.dtype is DType.float32 and (is_inside or isinstance(x, Argument))


def is_small(x: Expr) -> bool:
    """Tell whether `x` is sure to lie within the range of an int16."""
    return x.is_small if isinstance(x, Argument) else ranges.fits(x, DType.int16)
