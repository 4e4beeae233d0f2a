"""Transposed convolution, without multiplying by the zeros that strides insert.

One matmul makes a plane for each phase of the result, and a second map overlaps the planes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from planish.errors import ModelError
from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim, Shape
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import as_shape, common_dtype, require_rank, same_size
from planish.ops.core.linear import Window
from planish.ops.core.views import reshape, transpose


@dataclass(frozen=True)
class _Phases:
    """Along one axis, every `count`-th tap of the window from `phase` on belongs to its plane."""

    window: Window
    count: Dim
    first: Dim
    length: Dim
    """A plane covers the input's positions from `first`, for this length."""

    @staticmethod
    def of(window: Window, length: Dim, result: Dim) -> _Phases:
        stride = window.stride
        if stride > 1 and (window.dilation > 1 or dims.mod(window.size, stride) != 0):
            return _Phases(window, window.size, 0, length)
        first, skipped = dims.floordiv(window.before, stride), dims.mod(window.before, stride)
        return _Phases(window, stride, first, dims.ceildiv(skipped + result, stride))

    @property
    def steps(self) -> Dim:
        return dims.floordiv(self.window.size, self.count)

    @property
    def overlap(self) -> Dim:
        """How many planes may reach one element of the result."""
        dense = self.window.dilation == 1
        return dims.ceildiv(self.count, self.window.stride) if dense else self.count

    def source(self, position: Dim, step: Dim) -> Dim:
        """Steps take the taps from last to first, so that they go forwards through the input."""
        return self.first + position - (self.steps - 1 - step) * self.window.dilation

    def tap(self, phase: Dim, step: Dim) -> Dim:
        return phase + (self.steps - 1 - step) * self.count

    def reaching(self, i: Dim, layer: Dim) -> tuple[Dim, Dim, Expr]:
        """Return the phase and the position of one layer of result `i`, and whether it has one."""
        stride, dilation, at = self.window.stride, self.window.dilation, i + self.window.before
        if dilation == 1:
            position = dims.floordiv(at, stride) - layer - self.first
            return dims.mod(at, stride) + layer * stride, position, expr.TRUE
        at -= layer * dilation
        return layer, dims.floordiv(at, stride) - self.first, expr.equal(dims.mod(at, stride), 0)


def conv_transpose(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int = 1) -> Tensor:
    """`weight` is [channels, filters / groups, *window]. A window's padding crops the result."""
    graph, dtype, rank = x.graph, common_dtype(x, weight), len(windows)
    if not x.rank == weight.rank == rank + 2 or groups < 1:
        raise ModelError(f"cannot convolve {list(x.shape)} with {list(weight.shape)}")
    channels = same_size(graph, x.shape[1], weight.shape[0], "the channels of input and weights")
    whole = expr.equal(dims.mod(channels, groups), 0)
    graph.require(whole, "{} channels do not make {} groups", channels, groups)
    depth, group_size = dims.floordiv(channels, groups), weight.shape[1]
    sizes = as_shape(graph, [*map(Window.spread, windows, x.shape[2:])])
    axes = list(map(_Phases.of, windows, x.shape[2:], sizes))

    def plane_element(item: Dim, group: Dim, *rest: Dim) -> Expr:
        phase, member, place = rest[:rank], rest[rank], rest[rank + 1 :]

        def factors(k: Dim, *step: Dim) -> tuple[Expr, Expr]:
            channel = group * depth + k
            pixel = x.padded([item, channel, *map(_Phases.source, axes, place, step)])
            return pixel, weight[channel, member, *map(_Phases.tap, axes, phase, step)]

        return reductions.dot([depth, *(axis.steps for axis in axes)], factors, dtype)

    phases, lengths = [axis.count for axis in axes], [axis.length for axis in axes]
    # Filters come after phases, so that they end up innermost, where the next layer wants them.
    shape = (x.shape[0], groups, *phases, group_size, *lengths)
    planes = graph.map(shape, dtype.compute, plane_element)
    planes = transpose(planes, [0, 1, 2 + rank, *range(2, 2 + rank), *range(3 + rank, len(shape))])
    planes = reshape(planes, (x.shape[0], groups * group_size, *phases, *lengths))
    return _overlapped(planes, axes, sizes, dtype)


def _overlapped(planes: Tensor, axes: Sequence[_Phases], sizes: Shape, dtype: DType) -> Tensor:
    def element(item: Dim, channel: Dim, *position: Dim) -> Expr:
        def layer(*layers: Dim) -> Expr:
            phases, at, reached = zip(*map(_Phases.reaching, axes, position, layers), strict=True)
            pixel = planes.padded([item, channel, *phases, *at])
            return expr.branch(expr.all_of(reached), pixel, 0)

        return reductions.reduce(Op.add, [axis.overlap for axis in axes], layer)

    return planes.graph.map((*planes.shape[:2], *sizes), dtype, element)


def fold_columns(x: Tensor, shape: Sequence[Dim], windows: Sequence[Window]) -> Tensor:
    """Add up overlapping blocks, from [batch, channels * taps, blocks] to an image of `shape`."""
    require_rank(x, 3, 3)
    graph, sizes, shape = x.graph, [window.size for window in windows], as_shape(x.graph, shape)
    counts = [window.count(graph, size) for window, size in zip(windows, shape, strict=True)]
    channels = dims.floordiv(x.shape[1], dims.product(sizes))
    same_size(graph, x.shape[2], dims.product(counts), "the counts of columns and of blocks")
    blocks = reshape(x, (x.shape[0], channels, *sizes, *counts))
    axes = [_Phases(window, window.size, 0, n) for window, n in zip(windows, counts, strict=True)]
    return _overlapped(blocks, axes, shape, x.dtype)
