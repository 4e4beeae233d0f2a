"""NonZero, Compress, Unique and other operators whose output size depends on data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from planish.ir import dims, expr, reductions, row_major
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Operand
from planish.ir.scalar import Op
from planish.numerics.ordering import sort_key
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, common_dtype, require_rank, same_shape
from planish.ops.core import control
from planish.ops.core.creation import full, pick, vector
from planish.ops.core.elementwise import broadcast_shapes, broadcast_to, cast, same_value
from planish.ops.core.indexing import checked_load, gather
from planish.ops.core.ordering import argsort
from planish.ops.core.scans import cumulative
from planish.ops.core.scatter import scatter
from planish.ops.core.views import flatten, item_at, reshape, transpose

_MOST_SORTED_COLUMNS = 4
"""Rows up to this length are sorted once for each column."""


def true_positions(mask: Tensor) -> Tensor:
    """Return the row-major positions of the elements that are not zero."""
    graph, flags = mask.graph, reshape(cast(mask, DType.bool), [mask.size])
    running = cumulative(Op.add, cast(flags, DType.int64), 0)
    total = full(graph, (), DType.int64, running.padded([flags.size - 1]))
    [count] = graph.sizes(total, signed=False)
    return scatter(
        full(graph, [count], DType.int64, 0),
        graph.map(flags.shape, DType.int64, lambda i: i),
        lambda i: [expr.computed(running[i] - 1, count)],
        only=lambda i: flags[i],
    )


def nonzero(x: Tensor) -> Tensor:
    """Return the indices of the elements that are not zero, as [axis, element]."""
    positions = true_positions(x)

    def element(axis: Dim, k: Dim) -> Expr:
        return pick(row_major.unflatten(expr.computed(positions[k], x.size), x.shape), axis)

    return x.graph.map((x.rank, positions.size), DType.int64, element)


def compress(x: Tensor, condition: Tensor, axis: int) -> Tensor:
    """Keep the slices along `axis` for which a vector, which may be shorter, is true."""
    require_rank(condition, 1, 1)
    return gather(x, true_positions(condition), axis)


def spread_into(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Replace the elements of `x` where `mask` holds by those of `source`, in row-major order."""
    shape = broadcast_shapes(x.graph, x.shape, mask.shape)
    x, mask, source = broadcast_to(x, shape), broadcast_to(mask, shape), reshape(source, [-1])
    running = cumulative(Op.add, cast(reshape(mask, [mask.size]), DType.int64), 0)

    def element(*index: Dim) -> Expr:
        taken = checked_load(source, [running[row_major.flatten(index, shape)] - 1])
        return expr.branch(mask[index], taken, x[index])

    return x.graph.map(shape, common_dtype(x, source), element)


def repeated_positions(counts: Tensor) -> Tensor:
    """Return each position of a vector as often as its element says."""
    require_rank(counts, 1, 1)
    graph, counts = counts.graph, cast(counts, DType.int64)
    ends = cumulative(Op.add, counts, 0)
    least = reductions.reduce(Op.min, counts.shape, lambda i: counts[i])
    total, fewest = graph.sizes(vector(graph, [ends.padded([ends.size - 1]), least]))
    graph.require(expr.at_most(0, fewest), "cannot repeat an element {} times", fewest)
    passed = scatter(
        full(graph, [total], DType.int64, 0),
        full(graph, counts.shape, DType.int64, 1),
        lambda i: [ends[i]],
        Op.add,
        only=lambda i: ends[i] < total,
    )
    return cumulative(Op.add, passed, 0)


def tally(bins: Tensor, amounts: Tensor, fewest_bins: Dim) -> Tensor:
    """Add each amount to its bin. There are as many bins as the greatest needs."""
    require_rank(bins, 1, 1)
    graph, bins = bins.graph, cast(bins, DType.int64)
    same_shape(graph, bins.shape, amounts.shape, "the shapes of bins and of their amounts")
    greatest = expr.maximum(reductions.reduce(Op.max, bins.shape, lambda i: bins[i]), -1)
    needed = full(graph, (), DType.int64, expr.maximum(greatest + 1, fewest_bins))
    zeros = full(graph, graph.sizes(needed, signed=False), amounts.dtype, 0)
    return scatter(zeros, amounts, lambda i: [bins[i]], Op.add, from_end=False)


class Unique(NamedTuple):
    values: Tensor
    first_indices: Tensor
    inverse: Tensor
    counts: Tensor


Sameness = Callable[[Expr, Expr], Expr]


def unique(x: Tensor, axis: int, *, ascending: bool = True, same: Sameness = same_value) -> Unique:
    """Find the distinct slices along `axis`, in ascending order or in that of first appearance."""
    axis = axis_of(axis, x.rank)
    order = _sort_rows(rows := _rows(x, axis))
    edges, groups, counts = _runs(gather(rows, order, 0), same)
    first = gather(order, edges, 0)
    inverse = scatter(full(x.graph, order.shape, DType.int64, 0), groups, lambda k: [order[k]])
    if not ascending:
        appearance = argsort(first, 0)
        first, counts = gather(first, appearance, 0), gather(counts, appearance, 0)
        inverse = gather(argsort(appearance, 0), inverse, 0)
    return Unique(gather(x, first, axis), first, inverse, counts)


def runs(x: Tensor, axis: int, same: Sameness) -> Unique:
    """Like `unique`, but only neighbouring slices are merged."""
    axis = axis_of(axis, x.rank)
    first, inverse, counts = _runs(_rows(x, axis), same)
    return Unique(gather(x, first, axis), first, inverse, counts)


def _rows(x: Tensor, axis: int) -> Tensor:
    return flatten(transpose(x, sorted(range(x.rank), key=lambda other: other != axis)), 1)


def _runs(ordered: Tensor, same: Sameness) -> tuple[Tensor, Tensor, Tensor]:
    """Group the rows that are the same as the one before them.

    Return the first row of each group, the group of each row, and the sizes of the groups.
    """
    graph, (count, length) = ordered.graph, ordered.shape

    def starts_group(k: Dim) -> Expr:
        def differs(column: Dim) -> Expr:
            return ~same(ordered[k, column], ordered.padded([k - 1, column]))

        return expr.equal(k, 0) | reductions.reduce(Op.max, [length], differs)

    starts = graph.map([count], DType.bool, starts_group)
    edges = true_positions(starts)
    counts = graph.map(edges.shape, DType.int64, lambda g: edges.padded([g + 1], count) - edges[g])
    seen = cumulative(Op.add, cast(starts, DType.int64), 0)
    return edges, graph.map([count], DType.int64, lambda k: seen[k] - 1), counts


def _sort_rows(rows: Tensor) -> Tensor:
    """Return the indices that put the rows of a matrix in dictionary order."""
    graph, (count, length) = rows.graph, rows.shape
    order = graph.map([count], DType.int64, lambda k: k)
    if isinstance(length, int) and length <= _MOST_SORTED_COLUMNS:
        return _sorted_by([item_at(rows, 1, column) for column in range(length)], order)
    tied = full(graph, [count], DType.bool, True)
    return control.loop(graph, length, [order, tied], partial(_break_ties, rows))[0][0]


def _sorted_by(keys: Sequence[Tensor], order: Tensor) -> Tensor:
    """The first key counts most."""
    for key in reversed(keys):
        order = gather(order, argsort(gather(key, order, 0), 0), 0)
    return order


def _break_ties(rows: Tensor, _: Dim, order: Tensor, tied: Tensor) -> control.LoopStep:
    """One round of a quicksort. `tied` marks each row that is in the run of the one before it.

    A run is sorted by the column where each row first differs from the run's middle row, and by its
    value there. That settles at least one column and halves most runs, so few rounds are needed.
    """
    graph, (count, length) = rows.graph, rows.shape

    def vector_of(element: Callable[[Dim], Operand]) -> Tensor:
        return graph.map([count], DType.int64, element)

    def key(k: Dim, column: Dim) -> Expr:
        return expr.cast(sort_key(rows[expr.computed(order[k], count), column]), DType.int64)

    def pivot(k: Dim) -> Dim:
        return expr.computed((firsts[k] + lasts[k]) >> 1, count)

    def first_difference(k: Dim) -> Expr:
        def candidate(column: Dim) -> Expr:
            return expr.select(expr.equal(key(k, column), key(pivot(k), column)), length, column)

        return reductions.reduce(Op.min, [length], candidate)

    def at_difference(k: Dim, row: Dim) -> Expr:
        return key(row, expr.computed(expr.minimum(columns[k], length - 1), length))

    def side(k: Dim) -> Expr:
        """Lesser rows that differ early go first, and greater ones last."""
        is_lesser = values[k] < at_difference(k, pivot(k))
        place = expr.select(is_lesser, columns[k], 2 * length - columns[k])
        return firsts[k] * (2 * length + 1) + place

    def stays_tied(k: Dim) -> Expr:
        here, before = (expr.computed(moves[at], count) for at in (k, dims.maximum(k - 1, 0)))
        return expr.equal(sides[here], sides[before]) & expr.equal(values[here], values[before])

    def is_unsettled(k: Dim) -> Expr:
        return expr.less(0, k) & still[k] & (columns[expr.computed(moves[k], count)] < length)

    firsts = cumulative(Op.max, vector_of(lambda k: expr.select(tied[k], 0, k)), 0)
    ends = vector_of(lambda k: expr.select(tied.padded([k + 1]), count - 1, k))
    lasts = cumulative(Op.min, ends, 0, reverse=True)
    columns = vector_of(first_difference)
    values = vector_of(lambda k: at_difference(k, k))
    sides = vector_of(side)
    moves = _sorted_by([sides, values], vector_of(lambda k: k))
    still = graph.map([count], DType.bool, stays_tied)
    go_on = full(graph, (), DType.bool, reductions.reduce(Op.max, [count], is_unsettled))
    return control.LoopStep([gather(order, moves, 0), still], go_on=go_on)
