"""Sorting, top-k, medians and argmax. Ties go to the lower index."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim, Index, Shape, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Value
from planish.ir.graph import Sort, Suppress
from planish.ir.scalar import Op
from planish.numerics.ordering import sort_key
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import axis_of
from planish.ops.core.elementwise import pointwise, same_value
from planish.ops.core.indexing import gather_elements
from planish.ops.core.reduction import reduce
from planish.ops.core.scans import cumulative
from planish.ops.core.views import reshape, squeeze, strided, transpose

_LONGEST_SORTED = 1 << 32
"""The CPU packs a position into 32 bits."""


def argsort(x: Tensor, axis: int, *, descending: bool = False) -> Tensor:
    """NaN is the greatest."""
    axis = axis_of(axis, x.rank)
    return _ranks(x, axis, 0, x.shape[axis], descending)


def _ranks(x: Tensor, axis: int, start: Dim, stop: Dim, descending: bool) -> Tensor:
    """Return the indices of the elements that sorting would put in [start, stop)."""
    if dims.product(x.shape[axis + 1 :]) != 1:  # A sort goes over its row many times.
        swap = with_item(with_item(range(x.rank), axis, x.rank - 1), x.rank - 1, axis)
        return transpose(_ranks(transpose(x, swap), x.rank - 1, start, stop, descending), swap)
    _require_sortable(x.graph, x.shape[axis])
    body = x[dims.axes(x.shape)]
    [order] = x.graph.emit(Sort(Value(DType.int64, x.shape), body, axis, descending, stop, start))
    return strided(order, {axis: (start, stop - start, 1)})


def _require_sortable(graph: Builder, length: Dim) -> None:
    fits = expr.at_most(length, _LONGEST_SORTED)
    graph.require(fits, "cannot sort {} elements; the limit is {}", length, _LONGEST_SORTED)


def top_k(x: Tensor, k: Dim, axis: int, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Return the values, in order, and their indices."""
    graph, axis = x.graph, axis_of(axis, x.rank)
    size = x.shape[axis]
    graph.require(expr.in_range([k], [size + 1]), "cannot take {} of {} elements", k, size)
    if k == 1 and largest:
        indices = arg_extreme(Op.max, x, axis)
    else:
        indices = _ranks(x, axis, 0, dims.maximum(k, 0), largest)
    return gather_elements(x, indices, axis), indices


def arg_kth(x: Tensor, rank: Dim, axis: int) -> Tensor:
    """Return where the element is that has `rank` lesser ones before it, in an axis of size 1."""
    axis = axis_of(axis, x.rank)
    size = x.shape[axis]
    x.graph.require(expr.in_range([rank], [size]), "{} elements have no rank {}", size, rank + 1)
    return _ranks(x, axis, rank, rank + 1, False)


def arg_median(x: Tensor, axis: int, *, skip_nan: bool) -> Tensor:
    """Return where the lower median is or, unless they are skipped, the first NaN."""
    graph, axis = x.graph, axis_of(axis, x.rank)
    size = x.shape[axis]
    middle = dims.floordiv(dims.maximum(size - 1, 0), 2)
    if not x.dtype.is_float:
        return arg_kth(x, middle, axis)
    is_nan = pointwise(lambda a: expr.cast(expr.is_nan(a), DType.int64), x, dtype=DType.int64)
    if not skip_nan:
        places = graph.map(
            x.shape, DType.int64, lambda *i: expr.select(is_nan[i] > 0, i[axis], size)
        )
        first = reduce(Op.min, places, [axis])
        return pointwise(lambda a, b: expr.select(a < size, a, b), first, arg_kth(x, middle, axis))

    # As many NaNs go first as put the median of the numbers in the middle of the whole axis.
    def key(element: Expr, seen: Expr, nans: Expr) -> Expr:
        before = middle - expr.maximum(size - nans - 1, 0) / 2
        usual = sort_key(element)
        return expr.select(expr.is_nan(element) & (seen <= before), usual.dtype.limits[0], usual)

    counts = cumulative(Op.add, is_nan, axis), reduce(Op.add, is_nan, [axis])
    word = DType.int64 if x.dtype.bits == 64 else DType.int32
    return arg_kth(pointwise(key, x, *counts, dtype=word), middle, axis)


def suppress(
    graph: Builder,
    shape: Shape,
    score: Callable[..., Expr],
    excludes: Callable[..., Expr],
    most: Dim,
) -> Tensor:
    """Take up to `most` positions along the last axis, best first, and fill up with -1.

    One is passed over if `score(*index)` is NaN, or `excludes(earlier, *index)` for one taken.
    """
    _require_sortable(graph, shape[-1])
    index, [earlier] = dims.axes(shape), dims.fresh_indices(shape[-1:])
    is_excluded = ~expr.equal(earlier, index[-1]) & excludes(earlier, *index)
    body, last = expr.select(is_excluded, math.nan, score(*index)), len(shape) - 1
    loop = earlier if isinstance(earlier, Index) else Index(-1, 1)
    [taken] = graph.emit(Suppress(Value(DType.int64, shape), body, last, True, most, 0, loop))
    return strided(taken, {last: (0, most, 1)})


def arg_extreme(op: Op, x: Tensor, axis: int, *, keep: bool = True, last: bool = False) -> Tensor:
    """Return where the `min` or the `max` is, or as in NumPy where a NaN is."""
    axis = axis_of(axis, x.rank)
    positions = _position_of_extreme(op, x, axis, last=last)
    possible = expr.less(0, x.shape[axis]) | expr.equal(positions.size, 0)
    x.graph.require(possible, f"axis {axis} of {{}} is empty, so it has no {op}", x.shape)
    return positions if keep else squeeze(positions, [axis])


def _position_of_extreme(op: Op, x: Tensor, axis: int, *, last: bool) -> Tensor:
    size, extreme = x.shape[axis], reduce(op, x, [axis])

    def element(*index: Dim) -> Expr:
        def candidate(at: Dim) -> Expr:
            found = same_value(x[with_item(index, axis, at)], extreme[index])
            return expr.select(found, at, -1 if last else size)

        return reductions.reduce(Op.max if last else Op.min, [size], candidate)

    return x.graph.map(extreme.shape, DType.int64, element)


def hardmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Put 1 at the first maximum over some adjacent axes, and 0 elsewhere."""
    first, last = axis_of(axes[0], x.rank), axis_of(axes[-1], x.rank)
    groups = x.shape[:first], x.shape[first : last + 1], x.shape[last + 1 :]
    rows = reshape(x, [*map(dims.product, groups)])
    peaks = _position_of_extreme(Op.max, rows, 1, last=False)
    marked = x.graph.map(
        rows.shape,
        x.dtype,
        lambda a, i, b: expr.cast(expr.equal(peaks[a, 0, b], i), x.dtype.compute),
    )
    return reshape(marked, x.shape)
