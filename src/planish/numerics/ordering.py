"""The order of a sort, as an integer key."""

from __future__ import annotations

from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr


def sort_key(x: Expr, descending: bool = False) -> Expr:
    """Return an int32 or an int64 that rises in the order wanted. NaN is greatest; -0 equals 0."""
    word = DType.int64 if x.dtype.bits == 64 else DType.int32
    least, greatest = word.limits
    if x.dtype.is_float:
        bits = expr.bitcast(x, word)
        key = expr.select(expr.is_nan(x), greatest, expr.select(bits < 0, -(bits & greatest), bits))
    elif x.dtype.kind == "uint" and x.dtype.bits == word.bits:
        key = expr.bitcast(x, word) ^ least
    else:
        key = expr.cast(x, word)
    return ~key if descending else key
