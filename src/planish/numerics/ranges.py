"""Range analysis, which proves that a value fits the integer type that it is quantised to."""

from __future__ import annotations

import math
from functools import lru_cache

from planish.ir.dtypes import DType
from planish.ir.expr import Apply, Cast, Const, Expr, Operand, Select, select
from planish.ir.scalar import Op

Range = tuple[float, float]

_WIDEST_FOLLOWED = 2.0**24
"""Up to here every type holds whole numbers exactly."""


def clamped(x: Expr, low: Operand, high: Operand) -> Expr:
    """Unlike `minimum` and `maximum`, this makes NaN `low`, so that the result has a range."""
    raised = select(x > low, x, low)
    return select(raised < high, raised, high)


def unclamped(x: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The inverse of `clamped`."""
    if isinstance(x, Select) and isinstance(raised := x.then, Select):
        parts = raised.then, raised.otherwise, x.otherwise
        return parts if clamped(*parts) is x else None
    return None


def fits(x: Expr, dtype: DType) -> bool:
    """Tell whether `x` is surely a number within the limits of an integer type."""
    return _is_within(_range_of(x), dtype.limits)


def _is_within(inner: Range | None, outer: Range) -> bool:
    return inner is not None and outer[0] <= inner[0] and inner[1] <= outer[1]


@lru_cache(maxsize=256)
def _range_of(x: Expr) -> Range | None:
    found = _from_operands(x)
    if x.dtype.is_integer:
        limits = x.to.limits if isinstance(x, Cast) else x.dtype.limits
        found = found if _is_within(found, limits) else limits
    return found if _is_within(found, (-_WIDEST_FOLLOWED, _WIDEST_FOLLOWED)) else None


def _from_operands(x: Expr) -> Range | None:
    """Bounds are whole numbers, so that no rounding can take a value past them."""
    if isinstance(x, Const):
        return (math.floor(x.value), math.ceil(x.value)) if math.isfinite(x.value) else None
    if isinstance(x, Cast) and (x.to.is_integer or x.to.bits >= 32):
        return _range_of(x.operand)
    if isinstance(x, Apply) and x.op is Op.rint:
        return _range_of(x.operands[0])
    if isinstance(x, Apply) and x.op in (Op.add, Op.sub):
        b = _range_of(x.operands[1])
        if b is None or (a := _range_of(x.operands[0])) is None:
            return None
        return (a[0] + b[0], a[1] + b[1]) if x.op is Op.add else (a[0] - b[1], a[1] - b[0])
    if (parts := unclamped(x)) is not None:
        low, high = map(_range_of, parts[1:])
        return None if low is None or high is None else (min(low[0], high[0]), high[1])
    return None
