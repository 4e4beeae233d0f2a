"""Operators whose result has a size that depends on data. The size is read, never assumed."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from planish.ir import expr, reductions, row_major
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, common_dtype, require_rank, same_shape
from planish.ops.core.creation import full, pick, vector
from planish.ops.core.elementwise import broadcast_shapes, broadcast_to, cast, same_value
from planish.ops.core.indexing import checked_load, gather
from planish.ops.core.ordering import argsort
from planish.ops.core.scans import cumulative
from planish.ops.core.scatter import scatter
from planish.ops.core.views import flatten, reshape, transpose

_MOST_SORTED_COLUMNS = 64
"""Rows are sorted once for each column; longer ones are compared in pairs instead."""


def true_positions(mask: Tensor) -> Tensor:
    """Return the row-major positions of the elements that are not zero."""
    graph, flags = mask.graph, reshape(cast(mask, DType.bool), [mask.size])
    running = cumulative(Op.add, cast(flags, DType.int64), 0)
    total = full(graph, (), DType.int64, running.padded([flags.size - 1]))
    return scatter(
        full(graph, graph.sizes(total, signed=False), DType.int64, 0),
        graph.map(flags.shape, DType.int64, lambda i: i),
        lambda i: [running[i] - 1],
        only=lambda i: flags[i],
        from_end=False,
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
    first, inverse, counts = _groups(x, axis, _sort_rows(_rows(x, axis)), same)
    if not ascending:
        appearance = argsort(first, 0)
        first, counts = gather(first, appearance, 0), gather(counts, appearance, 0)
        inverse = gather(argsort(appearance, 0), inverse, 0)
    return Unique(gather(x, first, axis), first, inverse, counts)


def runs(x: Tensor, axis: int, same: Sameness) -> Unique:
    """Like `unique`, but only neighbouring slices are merged."""
    axis = axis_of(axis, x.rank)
    as_given = x.graph.map([x.shape[axis]], DType.int64, lambda k: k)
    first, inverse, counts = _groups(x, axis, as_given, same)
    return Unique(gather(x, first, axis), first, inverse, counts)


def _rows(x: Tensor, axis: int) -> Tensor:
    return flatten(transpose(x, sorted(range(x.rank), key=lambda other: other != axis)), 1)


def _groups(x: Tensor, axis: int, order: Tensor, same: Sameness) -> tuple[Tensor, Tensor, Tensor]:
    """Group the slices that are the same as the one before them in some order.

    Return the first slice of each group, the group of each slice, and the sizes of the groups.
    """
    graph, ordered = x.graph, gather(_rows(x, axis), order, 0)
    count, length = ordered.shape

    def starts_group(k: Dim) -> Expr:
        def differs(column: Dim) -> Expr:
            return ~same(ordered[k, column], ordered.padded([k - 1, column]))

        return expr.equal(k, 0) | reductions.reduce(Op.max, [length], differs)

    starts = graph.map([count], DType.bool, starts_group)
    edges = true_positions(starts)
    first = gather(order, edges, 0)
    counts = graph.map(edges.shape, DType.int64, lambda g: edges.padded([g + 1], count) - edges[g])
    seen = cumulative(Op.add, cast(starts, DType.int64), 0)
    groups = graph.map([count], DType.int64, lambda k: seen[k] - 1)
    inverse = scatter(full(graph, [count], DType.int64, 0), groups, lambda k: [order[k]])
    return first, inverse, counts


def _sort_rows(rows: Tensor) -> Tensor:
    """Return the indices that put the rows of a matrix in dictionary order."""
    graph, (count, length) = rows.graph, rows.shape
    if not isinstance(length, int) or length > _MOST_SORTED_COLUMNS:
        return argsort(_count_lesser_rows(rows), 0)
    order = graph.map([count], DType.int64, lambda k: k)
    for column in reversed(range(length)):
        keys = gather(graph.map([count], rows.dtype, lambda k: rows[k, column]), order, 0)
        order = gather(order, argsort(keys, 0), 0)
    return order


def _count_lesser_rows(rows: Tensor) -> Tensor:
    count, length = rows.shape

    def is_lesser(other: Dim, row: Dim) -> Expr:
        def verdict(column: Dim) -> Expr:
            # The least verdict is that of the first column that differs; it is odd for "lesser".
            a, b = rows[other, column], rows[row, column]
            lesser = expr.cast((a < b) | expr.is_nan(b), DType.int64)
            return expr.select(same_value(a, b), 2 * length, lesser + 2 * column)

        return reductions.reduce(Op.min, [length], verdict) & 1

    return rows.graph.map(
        [count],
        DType.int64,
        lambda row: reductions.reduce(Op.add, [count], lambda other: is_lesser(other, row)),
    )
