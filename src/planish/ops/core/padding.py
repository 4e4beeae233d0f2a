"""Padding, cropping and repeating. Like views, these fold into the loads of their users."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence

from planish.errors import ModelError
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.expr import Expr, Operand
from planish.ops.builder import Tensor
from planish.ops.checks import as_shape, require_rank


class Border(enum.Enum):
    """What lies beyond the edge of a tensor."""

    constant = enum.auto()
    edge = enum.auto()
    reflect = enum.auto()
    symmetric = enum.auto()
    """Like `reflect`, but the edge is repeated."""
    wrap = enum.auto()

    def source(self, i: Dim, size: Dim, *, near: bool = False) -> Dim:
        """Return the index that `i` takes its element from; `near` if one reflection is enough."""
        if self is Border.edge:
            return dims.minimum(dims.maximum(i, 0), size - 1)
        if self is Border.wrap:
            return dims.mod(i, size)
        if self is Border.symmetric:
            phase = dims.mod(i, 2 * size)
            return dims.minimum(phase, 2 * size - 1 - phase)
        period = dims.maximum(2 * size - 2, 0)
        phase = dims.maximum(i, -i) if near else dims.mod(i, period)
        return dims.minimum(phase, period - phase)


def pad(
    x: Tensor,
    pads: Mapping[int, tuple[Dim, Dim]],
    border: Border = Border.constant,
    fill: Operand = 0,
) -> Tensor:
    """Add elements before and after some axes. A negative count removes some, first of all."""
    graph = x.graph
    pads = {axis: ends for axis, ends in pads.items() if ends != (0, 0)}
    shape = as_shape(graph, [n + dims.total(pads.get(axis, ())) for axis, n in enumerate(x.shape)])
    if border is Border.constant:
        before = [pads.get(axis, (0, 0))[0] for axis in range(x.rank)]
        return graph.map(
            shape,
            x.dtype,
            lambda *index: x.padded([i - n for i, n in zip(index, before, strict=True)], fill),
        )
    kept = {}
    for axis, (start, end) in pads.items():
        size = x.shape[axis] + dims.minimum(start, 0) + dims.minimum(end, 0)
        possible = expr.less(0, size) | expr.equal(dims.product(shape), 0)
        graph.require(possible, f"cannot {border.name}-pad the empty axis {axis} of {{}}", x.shape)
        kept[axis] = dims.maximum(size, 0)

    def source(axis: int, i: Dim) -> Dim:
        if axis not in pads:
            return i
        start, size = pads[axis][0], kept[axis]
        spare = size - 1 - dims.maximum(*pads[axis])
        near = border is Border.reflect and graph.presume_nonnegative(spare)
        return border.source(i - dims.maximum(start, 0), size, near=near) - dims.minimum(start, 0)

    return graph.map(shape, x.dtype, lambda *index: x[[source(*each) for each in enumerate(index)]])


def center_crop_or_pad(x: Tensor, sizes: Mapping[int, Dim]) -> Tensor:
    """Bring some axes to these sizes. An odd element is removed or added at the end."""
    pads = {}
    for axis, size in sizes.items():
        change = size - x.shape[axis]
        before = dims.floordiv(change + dims.minimum(dims.maximum(-change, 0), 1), 2)
        pads[axis] = before, change - before
    return pad(x, pads)


def tile(x: Tensor, repeats: Sequence[Dim]) -> Tensor:
    if len(repeats) != x.rank:
        raise ModelError(f"{len(repeats)} repeats for a tensor of rank {x.rank}")
    shape = [n * times for n, times in zip(x.shape, as_shape(x.graph, repeats), strict=True)]
    return x.graph.map(shape, x.dtype, lambda *index: x[[*map(dims.mod, index, x.shape)]])


def triangle(x: Tensor, diagonal: Expr, *, upper: bool) -> Tensor:
    """Zero what lies below, or if not `upper` above, a diagonal of the last two axes."""
    require_rank(x, 2)

    def element(*index: Dim) -> Expr:
        offset = index[-1] - index[-2]
        return expr.select(diagonal <= offset if upper else diagonal >= offset, x[index], 0)

    return x.graph.map(x.shape, x.dtype, element)
