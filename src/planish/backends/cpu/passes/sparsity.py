"""Chooses to skip the zeros of a left operand that a ReLU has made. They are half of it or more."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from planish.backends.cpu.dots import SPARSE_DEPTH, PanelDot, SparseDot
from planish.backends.cpu.passes.operands import Operands
from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import Apply, Const, Expr, Load
from planish.ir.graph import Map
from planish.ir.reductions import reduce
from planish.ir.scalar import Op

_ROWS, _VECTORS = 3, 8
"""A row may be multiplied alone, so its own sums must keep two FMA ports busy."""
_MOST_WASTE = 1 / 8


def where_it_pays(
    dense: PanelDot, weights: Expr, axes: Sequence[Index], operands: Operands
) -> PanelDot:
    """Return a `SparseDot`, with `weights` packed anew, if that is likely to beat `dense`."""
    (batch, _, columns), left = dense.roles(axes), dense.left
    tile = replace(dense.tile, rows=_ROWS, vectors=_VECTORS)
    width, depth = dims.extent_of(columns), dense.over[-1].extent
    # It takes a quick way from a comparison to a word of bits, which Arm lacks.
    if batch or not operands.target.has("avx2") or tile.sums is not DType.float32:
        return dense
    if not (isinstance(left, Load) and isinstance(width, int) and isinstance(dense.extent, int)):
        return dense
    if not operands.rewriter.is_weight(weights):
        return dense
    producer = operands.rewriter.graph.producers.get(left.value)
    if not (isinstance(producer, Map) and _is_rectified(producer.body)):
        return dense
    if dims.mod(depth, SPARSE_DEPTH) != 0 or -width % tile.width > width * _MOST_WASTE:
        return dense
    right = operands.panels(weights, tile, [batch, columns, dense.over, ()])
    assert isinstance(right, Load)
    steps = dims.fresh_indices(right.value.shape[:-1])
    # Zero times a weight that is not finite is NaN. No element equals that, so none is skipped.
    zero = reduce(Op.add, [tile.width], lambda n: expr.load(right.value, [*steps, n]) * 0)
    skipped = expr.load(operands.rewriter.store(steps, zero, DType.float32), right.index[:-1])
    return SparseDot(dense.over, left, right, skipped, tile)


def _is_rectified(x: Expr) -> bool:
    """Tell whether `x` is a ReLU, which may be capped or squared."""
    match x:
        case Apply(op=Op.max, operands=(_, Const(value=0)) | (Const(value=0), _)):
            return True
        case Apply(op=Op.min | Op.mul | Op.pow, operands=(inner, other)):
            return (isinstance(other, Const) or other is inner) and _is_rectified(inner)
    return False
