"""Pooling over regions of interest, which are rows of [x1, y1, x2, y2] in a picture's pixels.

The work is done with channels last, so that each tap reads whole vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from planish.errors import ModelError
from planish.ir import dims, expr
from planish.ir.dims import Dim, Shape
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Fault
from planish.ir.reductions import reduce
from planish.ir.scalar import Op
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import float_dtype, only_size, require_rank, same_shape
from planish.ops.core import control
from planish.ops.core.creation import full
from planish.ops.core.elementwise import pointwise
from planish.ops.core.indexing import gather
from planish.ops.core.scatter import scatter
from planish.ops.core.selection import true_positions
from planish.ops.core.views import transpose

_INDEX = DType.int64
_MOST_SAMPLES = 1 << 16


@dataclass(frozen=True)
class _Taps:
    """Along one axis, what each bin reads: [region, bin, tap]. Each sample has two taps."""

    pixels: Tensor
    """In range, even for a tap that is off."""
    weights: Tensor
    """Negative for a tap that is off: -1 outside the picture, and -2 past the region's samples."""
    samples: Tensor
    """How many each bin of a region has."""


def _result_shape(x: Tensor, regions: Tensor, items: Tensor, bins: Sequence[int]) -> Shape:
    float_dtype(x, regions)
    require_rank(x, 4, 4)
    require_rank(items, 1, 1)
    same_shape(x.graph, regions.shape, (items.shape[0], 4), "the shapes of regions and indices")
    if len(bins) != 2 or min(bins) < 1:
        raise ModelError(f"{list(bins)} is not the height and the width of a result")
    possible = expr.equal(items.size, 0) | expr.less(0, x.shape[0] * x.shape[2] * x.shape[3])
    x.graph.require(possible, "there are regions, but data of shape {} has no pixels", x.shape)
    return (items.shape[0], *bins, x.shape[1])


def _checked_items(x: Tensor, items: Tensor) -> Tensor:
    def element(region: Dim) -> Expr:
        item = expr.cast(items[region], _INDEX)
        ok = expr.in_range([item], x.shape[:1])
        return expr.check(ok, expr.select(ok, item, 0), Fault.index_out_of_range)

    return x.graph.map(items.shape, _INDEX, element)


def _greatest(graph: Builder, extents: Shape, element: Callable[..., Expr]) -> Dim:
    return dims.maximum(only_size(full(graph, (), _INDEX, reduce(Op.max, extents, element))), 0)


def roi_align(
    x: Tensor,
    regions: Tensor,
    items: Tensor,
    bins: Sequence[int],
    *,
    scale: float,
    samples: int,
    aligned: bool,
    op: Op = Op.add,
) -> Tensor:
    """Average bilinear samples of each bin, or with `Op.max` take their greatest weighted tap.

    A bin has `samples` along each axis, or if that is 0 about one for each pixel. Region `r` is of
    the picture `items[r]`. If `aligned`, coordinates are of pixels' corners, not their centres.
    """
    shape, items = _result_shape(x, regions, items, bins), _checked_items(x, items)

    def taps(some: Tensor) -> list[_Taps]:
        sides = zip((1, 0), bins, x.shape[2:], strict=True)
        return [_taps(some, *side, scale, samples, aligned=aligned) for side in sides]

    def pooled(some: Tensor, their_items: Tensor) -> Tensor:
        rows, columns = taps(some)
        return _sampled(pixels, their_items, rows, columns, op)

    pixels = transpose(x, [0, 2, 3, 1])
    result = pooled(regions, items) if samples else _by_size(shape, regions, items, scale, pooled)
    return transpose(result, [0, 3, 1, 2])


def _by_size(
    shape: Shape,
    regions: Tensor,
    items: Tensor,
    scale: float,
    pooled: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Pool regions of about one size together, for each costs as much as its group's largest."""
    graph = regions.graph

    def level(region: Dim) -> Expr:
        """How often a pixel must be doubled to cover a bin."""
        width, height = (abs(regions[region, 2 + k] - regions[region, k]) for k in (0, 1))
        side = expr.maximum(width / shape[2], height / shape[1]) * abs(scale)
        doublings = (
            expr.cast(side > 1 << bit, _INDEX) for bit in range(_MOST_SAMPLES.bit_length())
        )
        return sum(doublings, expr.position(0))

    def add_group(number: Dim, result: Tensor) -> control.LoopStep:
        chosen = true_positions(
            pointwise(lambda a: expr.equal(a, number), levels, dtype=DType.bool)
        )
        part = pooled(gather(regions, chosen, 0), gather(items, chosen, 0))
        return control.LoopStep([scatter(result, part, lambda k, *rest: [chosen[k], *rest])])

    levels = graph.map(items.shape, _INDEX, level)
    groups = _greatest(graph, levels.shape, lambda region: levels[region] + 1)
    return control.loop(graph, groups, [full(graph, shape, regions.dtype, 0)], add_group)[0][0]


def _sampled(x: Tensor, items: Tensor, rows: _Taps, columns: _Taps, op: Op) -> Tensor:
    shape = (items.size, rows.pixels.shape[1], columns.pixels.shape[1], x.shape[3])

    def element(region: Dim, i: Dim, j: Dim, channel: Dim) -> Expr:
        def term(k: Dim, m: Dim) -> Expr:
            at = items[region], rows.pixels[region, i, k], columns.pixels[region, j, m]
            item, row, column = map(expr.computed, at, x.shape[:3])
            a, b = rows.weights[region, i, k], columns.weights[region, j, m]
            unused = expr.select((a < -1) | (b < -1), expr.const(-math.inf, a.dtype), 0)
            tap = a * b * x[item, row, column, channel]
            return expr.select((a < 0) | (b < 0), unused if op is Op.max else 0, tap)

        result = reduce(op, [rows.pixels.shape[2], columns.pixels.shape[2]], term)
        count = expr.cast(rows.samples[region] * columns.samples[region], result.dtype)
        return expr.select(count > 0, result if op is Op.max else result / count, 0)

    return x.graph.map(shape, x.dtype, element)


def _taps(
    regions: Tensor, side: int, bins: int, size: Dim, scale: float, samples: int, *, aligned: bool
) -> _Taps:
    graph, count, real = regions.graph, regions.shape[0], regions.dtype.compute

    def edge(region: Dim, column: int) -> Expr:
        return regions[region, column] * scale - 0.5 * aligned

    def width(region: Dim) -> Expr:
        length = edge(region, side + 2) - edge(region, side)
        return (length if aligned else expr.maximum(length, 1)) / bins

    def sample_count(region: Dim) -> Expr:
        return expr.maximum(expr.cast(expr.apply(Op.ceil, width(region)), _INDEX), 0)

    counts = graph.map([count], _INDEX, (lambda _: samples) if samples else sample_count)
    most = samples or _greatest(graph, (count,), lambda region: counts[region])
    sane = expr.in_range([most], [_MOST_SAMPLES + 1])
    graph.require(sane, "a bin cannot have {} samples; the limit is {}", most, _MOST_SAMPLES)

    def place(region: Dim, bin_: Dim, sample: Dim) -> Expr:
        within = (
            (expr.as_expr(sample, real) + 0.5) * width(region) / expr.cast(counts[region], real)
        )
        return edge(region, side) + width(region) * bin_ + within

    places = graph.map((count, bins, most), real, place)

    def clamped(region: Dim, bin_: Dim, tap: Dim) -> Expr:
        at = places[region, bin_, dims.floordiv(tap, 2)]
        return expr.select(at > 0, expr.minimum(at, size - 1), 0)

    def pixel(region: Dim, bin_: Dim, tap: Dim) -> Expr:
        low = expr.cast(clamped(region, bin_, tap), _INDEX)
        return expr.minimum(low + dims.mod(tap, 2), size - 1)

    def weight(region: Dim, bin_: Dim, tap: Dim) -> Expr:
        at, inside = places[region, bin_, dims.floordiv(tap, 2)], clamped(region, bin_, tap)
        fraction = inside - expr.apply(Op.floor, inside)
        share = expr.select(expr.equal(dims.mod(tap, 2), 0), 1 - fraction, fraction)
        share = expr.select((at >= -1) & (at <= size), share, -1)
        return expr.select(counts[region] > dims.floordiv(tap, 2), share, -2)

    shape = (count, bins, 2 * most)
    return _Taps(graph.map(shape, _INDEX, pixel), graph.map(shape, real, weight), counts)


def roi_max_pool(
    x: Tensor, regions: Tensor, items: Tensor, bins: Sequence[int], *, scale: float
) -> Tensor:
    """Take the greatest of the whole pixels that each bin touches, or 0 if there are none."""
    shape, items = _result_shape(x, regions, items, bins), _checked_items(x, items)
    pooled = partial(_max_pooled, transpose(x, [0, 2, 3, 1]), bins, scale)
    return transpose(_by_size(shape, regions, items, scale, pooled), [0, 3, 1, 2])


def _max_pooled(
    x: Tensor, bins: Sequence[int], scale: float, regions: Tensor, items: Tensor
) -> Tensor:
    shape = (items.size, *bins, x.shape[3])
    rows, columns = (
        _spans(regions, side, count, size, scale)
        for side, count, size in zip((1, 0), bins, x.shape[1:3], strict=True)
    )
    longest = [
        _greatest(x.graph, spans.shape[:2], lambda *i: spans[*i, 1] - spans[*i, 0])
        for spans in (rows, columns)
    ]

    def element(region: Dim, i: Dim, j: Dim, channel: Dim) -> Expr:
        def pixel(k: Dim, m: Dim) -> Expr:
            at = items[region], rows[region, i, 0] + k, columns[region, j, 0] + m
            item, row, column = map(expr.computed, at, x.shape[:3])
            inside = (at[1] < rows[region, i, 1]) & (at[2] < columns[region, j, 1])
            return expr.branch(inside, x[item, row, column, channel], -math.inf)

        tall, wide = (s[region, b, 0] < s[region, b, 1] for s, b in ((rows, i), (columns, j)))
        return expr.select(tall & wide, reduce(Op.max, longest, pixel), 0)

    return x.graph.map(shape, x.dtype, element)


def _spans(regions: Tensor, side: int, bins: int, size: Dim, scale: float) -> Tensor:
    """Return where each bin starts and ends along one axis: [region, bin, 2]."""

    def rounded(at: Expr) -> Expr:
        return expr.apply(Op.trunc, at + expr.select(at < 0, expr.const(-0.5, at.dtype), 0.5))

    def element(region: Dim, bin_: Dim, end: Dim) -> Expr:
        first, last = (rounded(regions[region, column] * scale) for column in (side, side + 2))
        at = expr.maximum(last - first + 1, 1) / bins * (bin_ + end)
        at = expr.select(expr.equal(end, 0), expr.apply(Op.floor, at), expr.apply(Op.ceil, at))
        return expr.clip(expr.cast(first + at, _INDEX), 0, size)

    return regions.graph.map((regions.shape[0], bins, 2), _INDEX, element)
