"""Builds and matches the expression of a quantised weight, `(level - zero) * scale`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Apply, Cast, Computed, Const, Expr, Load, Value
from planish.ir.reductions import Dot
from planish.ir.scalar import Op
from planish.ir.terms import substitute, variables_of, walk

Look = Callable[[Expr], Expr]
"""From a load to the expression that it stands for, or to itself."""

_ZERO, _ONE = expr.const(0, DType.float32), expr.const(1, DType.float32)
_WIDEST_CODE = 8


class RoundableDot(Dot):
    """A matmul with quantised weights whose left operand a back end may quantise too.

    It may become float8 by row if the weights are float8, and otherwise int8 by block.
    """


@dataclass(frozen=True)
class Quantized:
    """`zero` and `scale` are float32: each a literal, a load, or a load that is cast."""

    codes: Load
    """Integers or floats of at most 8 bits, one to an element, which a back end may pack."""
    table: Value | None = None
    """If given, a code's level is the float32 at that place in it; else it is the code itself."""
    zero: Expr = _ZERO
    scale: Expr = _ONE

    @staticmethod
    def of(x: Expr, look: Look = lambda x: x) -> Quantized | None:
        """Take a weight apart, or return None if it has another form."""
        if x.dtype is not DType.float32:
            return None
        x = _seen_through(x, look)
        if isinstance(x, Apply) and x.op is Op.mul:
            for steps, factor in (x.operands, x.operands[::-1]):
                found, scale = _unscaled(steps, look), _parameter(factor, look)
                if found is not None and scale is not None:
                    return Quantized(found.codes, found.table, found.zero, scale)
        return _unscaled(x, look)

    def steps(self, code: Expr) -> Expr:
        """Return `level - zero` for a code, however a back end came by it."""
        if self.table is None:
            level = expr.cast(code, DType.float32)
        else:
            level = expr.load(self.table, [expr.computed(code, self.table.size)])
        return self.less_zero(level)

    def less_zero(self, level: Expr) -> Expr:
        return level if self.zero is _ZERO else level - self.zero

    @property
    def element(self) -> Expr:
        return self.steps(self.codes) * self.scale

    def block(self, depth: Index) -> int:
        """Return how long the runs of `depth` are that share a scale and a zero point.

        The last may be short. It is 1 where blocks run another way, or are picked by data.
        """
        return run_length(depth, self.zero, self.scale)


def run_length(depth: Index, *shared: Expr) -> int:
    """Return the length of the runs of `depth` over which some expressions stay the same."""
    length = dims.estimate(depth.extent)
    if depth not in variables_of(*shared):
        return length
    divisors = (
        term.right
        for term in walk(*shared)
        if isinstance(term, dims.FloorDiv) and depth in term.variables
    )
    common = math.gcd(*(size for size in divisors if isinstance(size, int))) or 1
    # Blocks that run on from one column into the next start afresh at a smaller step.
    for size in (common, math.gcd(common, length)):
        number, place = dims.fresh_indices([-(-length // size), size])
        at = {depth: number * size + place}
        if place not in variables_of(*(substitute(x, at) for x in shared)):
            return size
    return 1


def _seen_through(x: Expr, look: Look) -> Expr:
    while (inner := look(x)) is not x:
        x = inner
    return x


def _last_load(x: Expr, look: Look) -> Load | None:
    """Follow views back to what is stored."""
    while isinstance(inner := look(x), Load) and inner is not x and inner.mask is TRUE:
        x = inner
    return x if isinstance(x, Load) and x.mask is TRUE else None


def _parameter(x: Expr, look: Look) -> Expr | None:
    if isinstance(x, Cast) and x.to is DType.float32:
        stored = _last_load(x.operand, look)
        return None if stored is None else expr.cast(stored, DType.float32)
    return x if isinstance(x, Const) else _last_load(x, look)


def _unscaled(x: Expr, look: Look) -> Quantized | None:
    inner = _seen_through(x, look)
    if isinstance(inner, Apply) and inner.op is Op.sub:
        found, zero = _level(inner.operands[0], look), _parameter(inner.operands[1], look)
        return None if found is None or zero is None else Quantized(found.codes, found.table, zero)
    return _level(x, look)


def _level(x: Expr, look: Look) -> Quantized | None:
    if (codes := _codes(x, look)) is not None:
        return Quantized(codes)
    x = _seen_through(x, look)
    if isinstance(x, Cast) and x.to.is_float and x.to.bits >= 16:  # These hold any code exactly.
        return None if (codes := _codes(x.operand, look)) is None else Quantized(codes)
    if isinstance(x, Load) and x.mask is TRUE and len(x.index) == 1:
        [place] = x.index
        if isinstance(place, Computed) and isinstance(place.source, Cast):
            codes = _codes(place.source.operand, look)
            is_full = codes is not None and x.value.size == 1 << codes.value.dtype.bits
            if codes is not None and is_full and codes.value.dtype.kind == "uint":
                return Quantized(codes, x.value)
    return None


def _codes(x: Expr, look: Look) -> Load | None:
    load = _last_load(x, look)
    if load is None or load.value.dtype is DType.bool:
        return None
    return load if load.value.dtype.bits <= _WIDEST_CODE else None
