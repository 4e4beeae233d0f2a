"""Operators that only move elements. Most cost nothing: they fold into the loads of their users."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from planish.errors import ModelError
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Shape, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import as_shape, axes_of, axis_of, common_dtype, require_rank, same_size
from planish.ops.core.creation import vector

_MOST_CONCATENATED = 16
"""Each element of a concatenation costs a test per part, so a longer one is built in stages."""

# Exporters spell "to the end" as 10**9, or as the greatest int32 or int64.
_MEANT_AS_INFINITE = 10**9
_BEYOND_ANY_SIZE = 1 << 60


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """One size may be -1, for whatever is left."""
    graph, new = x.graph, tuple(shape)
    if new.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in new):
        raise ModelError(f"{list(new)} is not a shape")
    if -1 in new:
        # A 0 on both sides cancels, as a symbolic size does: [0, 3, 4] to [0, -1] is [0, 12].
        whole = dims.product(dims.maximum(size, 1) for size in x.shape) if 0 in new else x.size
        rest = dims.product(size for size in new if size not in (-1, 0))
        new = with_item(new, new.index(-1), dims.floordiv(whole, rest))
    fits = expr.equal(dims.product(new), x.size)
    graph.require(fits, "cannot reshape {} to {}", x.shape, tuple(shape))
    if new == x.shape:
        return x
    if x.size == 0:
        return graph.map(new, x.dtype, lambda *_: 0)
    groups = _matching_groups(x.shape, new)

    def element(*index: Dim) -> Expr:
        parts = (
            row_major.unflatten(row_major.flatten(index[outer], new[outer]), x.shape[inner])
            for inner, outer in groups
        )
        return x[[i for part in parts for i in part]]

    return graph.map(new, x.dtype, element)


def reshape_by(x: Tensor, shape: Tensor, *, zero_copies: bool) -> Tensor:
    """Reshape to the elements of a tensor. With `zero_copies`, a 0 keeps that axis of `x`.

    A computed 0 means 0 where the copied size would not fit.
    """
    graph = x.graph
    require_rank(shape, 1, 1)
    copied = x.shape if zero_copies else ()
    sizes = graph.known_sizes(shape)
    if sizes is None or not all(isinstance(n, int) or graph.presume_nonnegative(n) for n in sizes):
        return reshape(x, as_shape(graph, _resolved_at_run_time(x, shape, copied)))
    sizes = [n if isinstance(n, int) else graph.clamp_size(n) for n in sizes]
    by_rule = list(sizes)
    for k, (size, old) in enumerate(zip(sizes, copied, strict=False)):
        is_zero = size != old and graph.decide(expr.equal(size, 0), likely=False)
        if is_zero is None and _copy_may_matter(x, sizes, k):
            return reshape(x, as_shape(graph, _resolved_at_run_time(x, shape, copied)))
        if is_zero:
            by_rule[k] = old
            sizes[k] = old if isinstance(size, int) else size
    if by_rule == sizes or -1 in by_rule:
        return reshape(x, by_rule)
    fits = graph.decide(expr.equal(dims.product(by_rule), x.size), likely=True)
    return reshape(x, by_rule if fits else sizes)


def _copy_may_matter(x: Tensor, sizes: Sequence[Dim], axis: int) -> bool:
    """Tell whether a data-dependent size of 0 could mean a nonzero copy that fits."""

    def vanishes(dim: Dim) -> bool:
        return dims.divide(dim, sizes[axis])[1] == 0

    copy = with_item(sizes, axis, x.shape[axis])
    overfills = vanishes(x.size) and all(dims.at_most(1, size) for size in copy)
    return not (vanishes(x.shape[axis]) or overfills)


def _resolved_at_run_time(x: Tensor, shape: Tensor, copied: Shape) -> list[Dim]:
    given = [expr.cast(shape[k], DType.int64) for k in range(x.graph.static(shape.size))]
    sizes = list(given)
    for k, size in enumerate(copied[: len(sizes)]):
        sizes[k] = expr.select(expr.equal(sizes[k], 0), size, sizes[k])
    # One -1 makes the product negative. With two it is not, and so the shape is refused.
    rest = -math.prod(sizes, start=expr.position(1))
    left_over = expr.select(rest < 0, -1, x.size / rest)
    overfills = expr.equal(x.size, 0) & (rest < 0)
    resolved = [
        expr.select(expr.equal(word, -1), left_over, expr.select(overfills, word, size))
        for word, size in zip(given, sizes, strict=True)
    ]
    return x.graph.sizes(vector(x.graph, resolved))


def flatten(x: Tensor, axis: int) -> Tensor:
    """Make a matrix whose columns are the axes from `axis` on."""
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


def _matching_groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Split two shapes into groups of axes of equal size, so that kept axes need no division."""
    new_ends = {dims.product(new[:end]): end for end in range(len(new), 0, -1)}
    cuts = [(0, 0)]
    for end in range(1, len(old)):
        match = new_ends.get(dims.product(old[:end]), 0)
        if match > cuts[-1][1]:
            cuts.append((end, match))
    cuts.append((len(old), len(new)))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairwise(cuts)]


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = axes_of(order, x.rank)
    if len(order) != x.rank:
        raise ModelError(f"{order} is not a permutation of {x.rank} axes")
    inverse = [order.index(axis) for axis in range(x.rank)]
    shape = [x.shape[axis] for axis in order]
    return x.graph.map(shape, x.dtype, lambda *index: x[[index[axis] for axis in inverse]])


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    source, target = axis_of(source, x.rank), axis_of(target, x.rank)
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(target, source)
    return x if source == target else transpose(x, order)


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    rank = x.rank + len(axes)
    added = axes_of(axes, rank)
    kept = [axis for axis in range(rank) if axis not in added]
    shape = [x.shape[kept.index(axis)] if axis in kept else 1 for axis in range(rank)]
    return x.graph.map(shape, x.dtype, lambda *index: x[[index[axis] for axis in kept]])


def squeeze(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """With no axes, drop every one of size 1."""
    if axes is None:
        ones = [x.graph.decide(expr.equal(size, 1), likely=False) for size in x.shape]
        pairs = zip(ones, x.shape, strict=True)
        ones = [x.graph.static(size) == 1 if one is None else one for one, size in pairs]
        axes = [axis for axis, one in enumerate(ones) if one]
    dropped = axes_of(axes, x.rank)
    for axis in dropped:
        x.graph.require(
            expr.equal(x.shape[axis], 1), f"cannot squeeze axis {axis} of {{}}", x.shape
        )
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    return x.graph.map(
        [x.shape[axis] for axis in kept],
        x.dtype,
        lambda *index: x[
            [index[kept.index(axis)] if axis in kept else 0 for axis in range(x.rank)]
        ],
    )


def strided(x: Tensor, windows: Mapping[int, tuple[Dim, Dim, Dim]]) -> Tensor:
    """Along some axes, take `count` elements from `start` by `step`; all must be in range."""
    whole = [windows.get(axis, (0, size, 1)) for axis, size in enumerate(x.shape)]
    return x.graph.map(
        [count for _, count, _ in whole],
        x.dtype,
        lambda *index: x[
            [start + i * step for i, (start, _, step) in zip(index, whole, strict=True)]
        ],
    )


def sliced(x: Tensor, ranges: Mapping[int, tuple[Dim, Dim, int]]) -> Tensor:
    """Slice some axes by `start, end, step`; a negative position counts from the end."""
    pairs = zip(axes_of(ranges, x.rank), ranges.values(), strict=True)
    windows = {axis: _slice_window(x.graph, x.shape[axis], *bounds) for axis, bounds in pairs}
    whole = all(window == (0, x.shape[axis], 1) for axis, window in windows.items())
    return x if whole else strided(x, windows)


def _slice_window(
    graph: Builder, size: Dim, start: Dim, end: Dim, step: int
) -> tuple[Dim, Dim, Dim]:
    # A start such as `centre - length`, in a table of positions, is not meant to wrap round.
    falls = dims.estimate(start, 1) > max(dims.estimate(start, _BEYOND_ANY_SIZE), 0)
    is_centred = falls and not dims.is_nonnegative(start) and graph.presume_nonnegative(start)
    slack = start if is_centred else 0

    def at_most(a: Dim, b: Dim) -> bool:
        if isinstance(b, int) and b >= _MEANT_AS_INFINITE:
            return b >= _BEYOND_ANY_SIZE or bool(graph.decide(expr.at_most(a, b), likely=True))
        return graph.presume_at_most(a, b) or dims.at_most(a + slack, b)

    def least(a: Dim, b: Dim) -> Dim:
        return b if at_most(b, a) else a if at_most(a, b) else dims.minimum(a, b)

    def greatest(a: Dim, b: Dim) -> Dim:
        return a if at_most(b, a) else b if at_most(a, b) else dims.maximum(a, b)

    def from_start(position: Dim, floor: int) -> Dim:
        if at_most(0, position):
            return position
        if at_most(position, -1) and at_most(size - floor, -position):
            return floor
        return greatest(position - size * greatest(least(position, 0), -1), floor)

    if step == 0:
        raise ModelError("a slice's step cannot be 0")
    step = max(-_BEYOND_ANY_SIZE, min(step, _BEYOND_ANY_SIZE))
    if step > 0:
        start = from_start(start, 0)
        length = least(from_start(end, 0), size) - start
        if is_centred and graph.presume_nonnegative(length):
            return start, dims.ceildiv(length, step), step
    else:
        start = least(from_start(start, 0), size - 1)
        length = start - least(from_start(end, -1), size - 1)
    return start, dims.ceildiv(greatest(length, 0), abs(step)), step


def python_slice(x: Tensor, axis: int, start: Dim | None, end: Dim | None, step: int) -> Tensor:
    """Unlike `sliced`, gives nothing for a backward slice that starts before the first element."""
    if step < 0:
        x, step = flip(x, axis), -step
        start, end = (None if bound is None else -1 - bound for bound in (start, end))
    first, last = 0 if start is None else start, x.shape[axis] if end is None else end
    return sliced(x, {axis: (first, last, step)})


def item_at(x: Tensor, axis: int, position: Dim) -> Tensor:
    """Drop an axis, keeping one position of it; a negative one counts from the end."""
    graph, axis = x.graph, axis_of(axis, x.rank)
    size, at = x.shape[axis], position
    if not graph.presume_at_most(0, position):
        at -= size * dims.maximum(dims.minimum(position, 0), -1)
    message = "index {} is out of range for size {}"
    graph.require(expr.in_range([at], [size]), message, position, size)
    return squeeze(strided(x, {axis: (at, 1, 1)}), [axis])


def flip(x: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.rank)
    return strided(x, {axis: (x.shape[axis] - 1, x.shape[axis], -1)})


def split_evenly(x: Tensor, axis: int, count: int) -> list[Tensor]:
    """The last parts are smaller if `count` does not divide the axis."""
    size = x.shape[axis_of(axis, x.rank)]
    part = dims.ceildiv(size, count)
    ends = [0, *(dims.minimum(part * k, size) for k in range(1, count)), size]
    return split(x, axis, [end - start for start, end in pairwise(ends)])


def split_exactly(x: Tensor, axis: int, count: int) -> list[Tensor]:
    """It is an error if `count` does not divide the axis."""
    return split(x, axis, [_blocks(x, x.shape[axis_of(axis, x.rank)], count)] * count)


def split(x: Tensor, axis: int, sizes: Sequence[Dim]) -> list[Tensor]:
    axis = axis_of(axis, x.rank)
    valid = expr.all_of([expr.at_most(0, size) for size in sizes])
    fits = valid & expr.equal(dims.total(sizes), x.shape[axis])
    x.graph.require(fits, "cannot split a size of {} into {}", x.shape[axis], tuple(sizes))
    parts: list[Tensor] = []
    start: Dim = 0
    for size in sizes:
        parts.append(strided(x, {axis: (start, size, 1)}))
        start += size
    return parts


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    graph, dtype = first.graph, common_dtype(*parts)
    axis = axis_of(axis, first.rank)
    if len(parts) > _MOST_CONCATENATED:
        starts = range(0, len(parts), _MOST_CONCATENATED)
        return concat([concat(parts[i : i + _MOST_CONCATENATED], axis) for i in starts], axis)
    shape = with_item(first.shape, axis, dims.total(x.shape[axis] for x in parts if x.rank > axis))
    for x in parts:
        if x.rank != first.rank:
            raise ModelError(f"cannot concatenate shapes {list(first.shape)} and {list(x.shape)}")
        shape = tuple(
            size if other == axis else same_size(graph, size, x.shape[other], "the other sizes")
            for other, size in enumerate(shape)
        )

    def element(*index: Dim) -> Expr:
        result = expr.as_expr(0, dtype)
        end = shape[axis]
        for x in reversed(parts):
            start = end - x.shape[axis]
            after, before = expr.at_most(start, index[axis]), expr.less(index[axis], end)
            part = expr.only_if(after & before, x[with_item(index, axis, index[axis] - start)])
            result, end = expr.select(before, part, result), start
        return result

    return graph.map(shape, dtype, element)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(x, [axis]) for x in parts], axis)


def depth_to_space(x: Tensor, block: int, *, depth_first: bool) -> Tensor:
    """Make a square of pixels of each `block**2` channels: adjacent ones, unless `depth_first`."""
    require_rank(x, 4, 4)
    batch, channels, height, width = x.shape
    depth = _blocks(x, channels, block * abs(block))
    if depth_first:
        squares = transpose(
            reshape(x, [batch, block, block, depth, height, width]), [0, 3, 4, 1, 5, 2]
        )
    else:
        squares = transpose(
            reshape(x, [batch, depth, block, block, height, width]), [0, 1, 4, 2, 5, 3]
        )
    return reshape(squares, [batch, depth, height * block, width * block])


def space_to_depth(x: Tensor, block: int, *, depth_first: bool) -> Tensor:
    """The inverse of `depth_to_space`."""
    require_rank(x, 4, 4)
    batch, depth = x.shape[:2]
    height, width = (_blocks(x, size, block) for size in x.shape[2:])
    squares = reshape(x, [batch, depth, height, block, width, block])
    stacked = transpose(squares, [0, 3, 5, 1, 2, 4] if depth_first else [0, 1, 3, 5, 2, 4])
    return reshape(stacked, [batch, depth * block * block, height, width])


def _blocks(x: Tensor, size: Dim, block: int) -> Dim:
    whole = expr.equal(dims.mod(size, block), 0) if block > 0 else expr.FALSE
    x.graph.require(whole, "a size of {} in {} does not make blocks of {}", size, x.shape, block)
    return dims.floordiv(size, block)
