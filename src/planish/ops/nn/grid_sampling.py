"""Grid sampling and deformable convolution. Images are [batch, channels, *spatial]."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

from planish.errors import ModelError
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import as_shape, float_dtype, require_rank, same_shape, same_size
from planish.ops.core import linear
from planish.ops.core.indexing import load_or_zero
from planish.ops.core.linear import Window
from planish.ops.core.views import reshape
from planish.ops.nn.resize import LINEAR, Filter


class Outside(enum.StrEnum):
    """What lies beyond an image's edge."""

    zeros = enum.auto()
    border = enum.auto()
    reflection = enum.auto()


def grid_sample(
    x: Tensor, grid: Tensor, kernel: Filter | None, outside: Outside, *, align_corners: bool
) -> Tensor:
    """`grid` is [batch, *result, axes]: coordinates from -1 to 1, the last axis's first.

    With no `kernel`, the nearest pixel is taken.
    """
    graph, spatial = x.graph, x.shape[2:]
    require_rank(x, 3)
    require_rank(grid, x.rank, x.rank)
    batch = same_size(graph, x.shape[0], grid.shape[0], "the batch sizes")
    same_size(graph, grid.shape[-1], len(spatial), "the counts of coordinates and of axes")
    real = DType.float64 if x.dtype is DType.float64 else float_dtype(grid).compute

    def folded(at: Expr, size: Dim) -> Expr:
        if outside is Outside.reflection:
            at = _reflected(at, 0, size - 1) if align_corners else _reflected(at, 0.5, size)
        margin = int(outside is Outside.zeros)
        return expr.clip(at, -margin, size - 1 + margin)

    def element(item: Dim, channel: Dim, *position: Dim) -> Expr:
        point = []
        for axis, size in enumerate(spatial):
            share = expr.cast(grid[item, *position, len(spatial) - 1 - axis], real) + 1
            point.append(share / 2 * (size - 1) if align_corners else (share * size - 1) / 2)
        if kernel is None:
            nearest = [expr.apply(Op.rint, at) for at in map(folded, point, spatial)]
            return _pixel(x, (item, channel), nearest)
        if kernel is LINEAR:  # The same as folding each tap, and it tames an infinite coordinate.
            return expr.cast(_blend(x, (item, channel), [*map(folded, point, spatial)]), x.dtype)
        return expr.cast(_blend(x, (item, channel), point, kernel, folded), x.dtype)

    return graph.map((batch, x.shape[1], *grid.shape[1:-1]), x.dtype, element)


def _reflected(at: Expr, margin: float, span: Dim) -> Expr:
    """Fold a coordinate into the span that starts `margin` before the first pixel's centre."""
    distance = expr.apply(Op.rem, abs(at + margin), dims.maximum(2 * span, 1))
    return expr.minimum(distance, 2 * span - distance) - margin


def _pixel(x: Tensor, plane: Sequence[Dim], point: Sequence[Expr]) -> Expr:
    """Load at whole coordinates; outside the image, and at a NaN, there are zeros."""
    index = [expr.cast(expr.select(at >= 0, at, -1), DType.int64) for at in point]
    return load_or_zero(x, [*plane, *index], from_end=False)


def _blend(
    x: Tensor,
    plane: Sequence[Dim],
    point: Sequence[Expr],
    kernel: Filter = LINEAR,
    folded: Callable[[Expr, Dim], Expr] = lambda at, _: at,
) -> Expr:
    """Interpolate around a point, one axis after another."""

    def along(*taps: Expr) -> Expr:
        if len(taps) == len(point):
            return expr.cast(_pixel(x, plane, taps), point[0].dtype)
        at, size = point[len(taps)], x.shape[len(plane) + len(taps)]
        below = expr.apply(Op.floor, at)
        total = expr.as_expr(0, at.dtype)
        for offset in range(1 - kernel.radius, 1 + kernel.radius):
            weight = kernel.weight(abs(at - below - offset))
            total += weight * along(*taps, folded(below + offset, size))
        return total

    return along()


def affine_grid(theta: Tensor, shape: Sequence[Dim], *, align_corners: bool) -> Tensor:
    """Return the grid that maps an image of this shape through the matrices `theta`."""
    graph, dtype = theta.graph, float_dtype(theta)
    batch, _, *spatial = as_shape(graph, shape)
    rank = len(spatial)
    same_shape(graph, theta.shape, (batch, rank, rank + 1), "the shapes of theta and of its use")

    def element(item: Dim, *index: Dim) -> Expr:
        *position, row = index
        total = theta[item, row, rank]
        for column, (at, size) in enumerate(zip(position[::-1], spatial[::-1], strict=True)):
            if align_corners:
                share = expr.as_expr(2 * at, dtype) / dims.maximum(size - 1, 1)
            else:
                share = expr.as_expr(2 * at + 1, dtype) / size
            total += theta[item, row, column] * (share - 1)
        return total

    return graph.map((batch, *spatial, rank), dtype, element)


def deform_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    windows: Sequence[Window],
    groups: int = 1,
    offset_groups: int = 1,
) -> Tensor:
    """A convolution whose taps are each moved by `offsets`, and weighted by `mask`."""
    graph, dtype = x.graph, float_dtype(x, weight, offsets, mask or x)
    if offset_groups < 1:
        raise ModelError(f"there cannot be {offset_groups} groups of offsets")
    (batch, channels, *spatial), rank = x.shape, len(windows)
    sizes = [window.size for window in windows]
    counts = [window.count(graph, size) for window, size in zip(windows, spatial, strict=True)]
    taps, members = dims.product(sizes), dims.floordiv(channels, offset_groups)
    same_size(graph, members * offset_groups, channels, "the channels of offset groups and input")
    for each, depth in ((offsets, rank), (mask, 1)):
        if each is not None:
            wanted = (batch, offset_groups * taps * depth, *counts)
            same_shape(graph, each.shape, wanted, "the shapes of offsets or mask and of their use")

    def sample(item: Dim, channel: Dim, tap: Dim, *position: Dim) -> Expr:
        slot = dims.floordiv(channel, members) * taps + tap
        sources = map(Window.source, windows, position, row_major.unflatten(tap, sizes))
        point = [offsets[item, slot * rank + a, *position] + at for a, at in enumerate(sources)]
        pixel = _blend(x, (item, channel), point)
        return pixel if mask is None else pixel * mask[item, slot, *position]

    samples = graph.map((batch, channels, taps, *counts), dtype, sample)
    return linear.conv(
        reshape(samples, (batch, channels * taps, *counts)),
        reshape(weight, (weight.shape[0], weight.shape[1] * taps, *[1] * rank)),
        [Window(1)] * rank,
        groups,
    )
