"""Rewrites an integer `Dot` for tensor cores, which take int8 operands with no zero points."""

from __future__ import annotations

from collections.abc import Sequence

from planish.backends import integers
from planish.backends.kernel import by_falling_stride
from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Expr
from planish.ir.graph import Graph
from planish.ir.reductions import Dot, Reduce
from planish.ir.scalar import Op
from planish.numerics.integer_operands import NOTHING, Steps
from planish.rewrite.rewriter import Rewriter

_LONGEST_SUM = 2**31 // 128**2 - 1
"""An integer operator wraps, where some matrix instructions saturate."""


def remove_zero_points(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)

    def removed(dot: Dot, axes: Sequence[Index]) -> Expr | None:
        return None if dot.dtype.is_float else _without_zero_points(dot, axes, rewriter)

    return rewriter.replace_anchors(Dot, removed)


def _without_zero_points(dot: Dot, axes: Sequence[Index], rewriter: Rewriter) -> Expr:
    left, right = (Steps.of(side, dot.over) for side in dot.children)
    batch, rows, columns = dot.roles(axes)
    suits = rows and columns and dims.at_most(dot.extent, _LONGEST_SUM)
    if left is None or right is None or not suits:
        return dot.spelled_out()
    left, right = left.recoded(DType.int8), right.recoded(DType.int8)
    # Tensor cores read 8-bit operands only along their depth.
    order = [*batch, *columns, *by_falling_stride(dot.over, left.codes)]
    order = [index for index in order if index in right.as_type().variables]
    right = Steps(rewriter.staged(order, right.filled), right.zero)
    # A load can pad with zero bits alone, so that is what the padding is multiplied as.
    padded = Steps(expr.select(left.inside, left.codes, 0))
    sums = Dot(dot.over, padded.as_type(), expr.cast(right.codes, DType.int32), dot.precision)
    if left.inside is TRUE:
        return sums - integers.excess(left, right, dot.over, axes, rewriter)
    of_rows = integers.excess(padded, right, dot.over, axes, rewriter)
    return sums - of_rows - _excess_inside(left, right, dot.over, axes, rewriter)


def _excess_inside(
    left: Steps, right: Steps, over: Sequence[Index], axes: Sequence[Index], rewriter: Rewriter
) -> Expr:
    """Return the left zero point times the right steps, summed over the taps that are inside."""
    if left.zero is NOTHING:
        return NOTHING

    def summed(indices: Sequence[Index], x: Expr) -> Expr:
        total = Reduce(Op.add, tuple(indices), x) if indices else x
        kept = [i for i in (*over, *rows, *columns) if i in total.variables]
        return rewriter.staged(kept, total)

    columns = [axis for axis in axes if axis in right.as_type().variables]
    rows = [axis for axis in axes if axis not in columns]
    taps = [index for index in over if index in left.inside.variables]
    of_taps = summed([index for index in over if index not in taps], right.as_type())
    if left.zero.reads_memory:
        return left.zero * summed(taps, expr.select(left.inside, of_taps, 0))
    return summed(taps, expr.select(left.inside, left.zero * of_taps, 0))
