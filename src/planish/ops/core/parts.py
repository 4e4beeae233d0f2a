"""Diagonals, frames and slices of a tensor, and tensors with such a part replaced."""

from __future__ import annotations

from planish.ir import dims, expr
from planish.ir.dims import Dim, with_item
from planish.ir.expr import Expr
from planish.ops.builder import Tensor
from planish.ops.checks import axes_of, axis_of, common_dtype, same_shape


def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    """Replace two axes by a last one, along which `index[second]` is `index[first] + offset`."""
    first, second = axes_of([first, second], x.rank)
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    starts = {first: max(-offset, 0), second: max(offset, 0)}
    length = dims.minimum(*(x.shape[axis] - start for axis, start in starts.items()))

    def element(*index: Dim) -> Expr:
        place = dict(zip(others, index, strict=False))
        place |= {axis: start + index[-1] for axis, start in starts.items()}
        return x[[place[axis] for axis in range(x.rank)]]

    shape = [*(x.shape[axis] for axis in others), dims.maximum(length, 0)]
    return x.graph.map(shape, x.dtype, element)


def with_diagonal(x: Tensor, new: Tensor, offset: int, first: int, second: int) -> Tensor:
    same_shape(x.graph, new.shape, diagonal(x, offset, first, second).shape, "the diagonals")
    first, second = axes_of([first, second], x.rank)

    def element(*index: Dim) -> Expr:
        others = [i for axis, i in enumerate(index) if axis not in (first, second)]
        along = index[first if offset >= 0 else second]
        is_on = expr.equal(index[first] + offset, index[second])
        return expr.select(is_on, new.padded([*others, along]), x[index])

    return x.graph.map(x.shape, common_dtype(x, new), element)


def with_slice(x: Tensor, new: Tensor, axis: int, start: Dim, step: Dim) -> Tensor:
    """Put the elements of `new` along `axis` at `start`, `start + step` and so on."""

    def element(*index: Dim) -> Expr:
        offset = index[axis] - start
        at = dims.floordiv(offset, step)
        is_in = expr.in_range([at], [new.shape[axis]]) & expr.equal(dims.mod(offset, step), 0)
        return expr.select(is_in, expr.only_if(is_in, new[with_item(index, axis, at)]), x[index])

    return x.graph.map(x.shape, common_dtype(x, new), element)


def frames(x: Tensor, axis: int, size: Dim, step: Dim) -> Tensor:
    """Cut an axis into frames that may overlap; a new last axis runs along each."""
    graph, axis = x.graph, axis_of(axis, x.rank)
    length = x.shape[axis]
    graph.require(expr.at_most(size, length), "a frame of {} does not fit in {}", size, length)
    count = graph.clamp_size(dims.floordiv(length - size, step) + 1)
    return graph.map(
        (*with_item(x.shape, axis, count), size),
        x.dtype,
        lambda *index: x[with_item(index[:-1], axis, index[axis] * step + index[-1])],
    )
