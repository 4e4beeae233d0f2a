"""Builds and matches the operands of an integer matmul: 8-bit values less their zero points.

Both operands are quantised here. `quantized_weights.py` is about weights that multiply floats.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from planish.ir import expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Apply, Cast, Expr, Select
from planish.ir.scalar import Op

NOTHING: Expr = expr.const(0, DType.int32)


class Steps(NamedTuple):
    """`codes - zero` where `inside` holds, and 0 in the padding around that."""

    codes: Expr
    zero: Expr = NOTHING
    """An int32 that the codes' type can hold, and that is the same all along a sum."""
    inside: Expr = TRUE

    def as_type(self, dtype: DType = DType.int32) -> Expr:
        steps = expr.cast(self.codes, dtype)
        if self.zero is not NOTHING:
            steps -= expr.cast(self.zero, dtype)
        return expr.select(self.inside, steps, 0)

    @staticmethod
    def of(operand: Expr, over: Sequence[Index]) -> Steps | None:
        """The inverse of `as_type`. It fails if the codes have turned out to be literals."""
        zero = NOTHING
        inside: Expr = TRUE
        if isinstance(operand, Select) and operand.otherwise is NOTHING:
            inside, operand = operand.condition, operand.then
        if isinstance(operand, Apply) and operand.op is Op.sub:
            operand, zero = operand.operands
        if not isinstance(operand, Cast) or not zero.variables.isdisjoint(over):
            return None
        return Steps(operand.operand, zero, inside)

    @property
    def filled(self) -> Expr:
        """The codes, with the zero point in the padding."""
        return expr.select(self.inside, self.codes, expr.cast(self.zero, self.codes.dtype))

    def recoded(self, dtype: DType) -> Steps:
        """Return the same steps, with codes of another type."""
        shift = shift_between(self.codes.dtype, dtype)
        return Steps(recode(self.codes, dtype), self.zero + shift, self.inside)


def shift_between(old: DType, new: DType) -> int:
    return new.limits[0] - old.limits[0] if old.bits == new.bits == 8 else 0


def recode(codes: Expr, dtype: DType) -> Expr:
    """Convert codes with no loss: between int8 and uint8 they move by 128."""
    converted = expr.cast(codes, dtype)
    if not shift_between(codes.dtype, dtype):
        return converted
    return converted ^ expr.cast(expr.const(128, DType.uint8), dtype)
