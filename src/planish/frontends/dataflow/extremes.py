"""Makes a search for an extreme pass over NaN, as both frameworks' loops do."""

from __future__ import annotations

from planish.ir import expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.core.creation import finite_limits
from planish.ops.core.elementwise import pointwise


def without_nan(op: Op, x: Tensor) -> Tensor:
    """Replace all that is not beyond the finite limit that a search starts from, NaN included."""
    if not x.dtype.is_float:
        return x
    least, most = finite_limits(x.dtype)
    if op is Op.max:
        return pointwise(lambda a: expr.select(a > least, a, least), x)
    return pointwise(lambda a: expr.select(a < most, a, most), x)
