"""Cumulative sums, products and extrema along an axis."""

from __future__ import annotations

import math

from planish.ir import dims, expr
from planish.ir.dims import Dim, with_item
from planish.ir.expr import Expr, Value
from planish.ir.graph import Scan
from planish.ir.scalar import Op, identity
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, float_dtype
from planish.ops.core.elementwise import cast
from planish.ops.core.reduction import log_sum_exp
from planish.ops.core.views import flip

_BLOCK = 16
_LEVELS = 3
"""A log-sum-exp of every prefix is quadratic, so it is taken within blocks, then across them."""


def cumulative(
    op: Op, x: Tensor, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """Combine each element with those before it; with `exclusive`, only those before it."""
    axis = axis_of(axis, x.rank)
    if reverse:
        return flip(cumulative(op, flip(x, axis), axis, exclusive=exclusive), axis)
    index = dims.axes(x.shape)
    body = x.padded(with_item(index, axis, index[axis] - exclusive), identity(op, x.dtype))
    [totals] = x.graph.emit(Scan(Value(x.dtype.compute, x.shape), body, axis, op))
    return cast(totals, x.dtype)


def cumulative_log_sum_exp(x: Tensor, axis: int) -> Tensor:
    wide = cast(x, float_dtype(x).compute)
    return cast(_prefix_log_sum_exp(wide, axis_of(axis, x.rank), _LEVELS), x.dtype)


def _prefix_log_sum_exp(x: Tensor, axis: int, levels: int) -> Tensor:
    graph, size = x.graph, x.shape[axis]
    last = levels == 0 or dims.at_most(size, _BLOCK)
    block = size if last else _BLOCK

    def term(*index: Dim) -> Expr:
        *place, back = index
        inside = expr.at_most(back, dims.mod(place[axis], block))
        return expr.branch(inside, x[with_item(place, axis, place[axis] - back)], -math.inf)

    within = log_sum_exp(graph.map((*x.shape, block), x.dtype, term), [-1], keep=False)
    if last:
        return within
    totals = graph.map(
        with_item(x.shape, axis, dims.floordiv(size, block)),
        x.dtype,
        lambda *i: within[with_item(i, axis, (i[axis] + 1) * block - 1)],
    )
    across = _prefix_log_sum_exp(totals, axis, levels - 1)

    def part(*index: Dim) -> Expr:
        *place, side = index
        earlier = with_item(place, axis, dims.floordiv(place[axis], block) - 1)
        return expr.select(expr.equal(side, 0), across.padded(earlier, -math.inf), within[place])

    return log_sum_exp(graph.map((*x.shape, 2), x.dtype, part), [-1], keep=False)
