"""Resizing, one axis at a time. Coordinates are exact fractions, so ties round consistently."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from planish.errors import ModelError
from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import Const, Expr
from planish.ir.scalar import Op
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import as_shape
from planish.ops.core.creation import vector
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.reduction import reduce

FIXED_POINT_ONE = 1 << 24
"""The denominator of a fraction that is known only as a float, at run time."""

_MOST_UNROLLED_TAPS = 4
_MOST_ROUNDING = 2.0**-12


class Alignment(enum.Enum):
    """How the pixels of the result lie over those of the input."""

    half_pixel = enum.auto()
    half_pixel_symmetric = enum.auto()
    pytorch_half_pixel = enum.auto()
    tf_half_pixel_for_nn = enum.auto()
    align_corners = enum.auto()
    asymmetric = enum.auto()


class Rounding(enum.Enum):
    floor = enum.auto()
    ceil = enum.auto()
    round_prefer_floor = enum.auto()
    round_prefer_ceil = enum.auto()


@dataclass(frozen=True)
class Scaling:
    """One axis goes from `old` to `new` pixels, by a scale of `up / down`."""

    old: Dim
    new: Dim
    up: Dim
    down: Dim
    alignment: Alignment = Alignment.half_pixel
    crop: tuple[Dim, Dim] | None = None
    """Where the first and the last pixel fall instead, in parts of `FIXED_POINT_ONE`."""

    @property
    def changes_nothing(self) -> bool:
        return self.old == self.new and self.up == self.down and self.crop is None

    def source(self, i: Dim) -> tuple[Dim, Dim]:
        """Return the numerator and the denominator of the coordinate of pixel `i` in the input."""
        old, new, up, down = self.old, self.new, self.up, self.down
        gaps = dims.maximum(new - 1, 1)
        several = 1 if dims.at_most(2 * old, new) else dims.minimum(new - 1, 1)
        if self.crop is not None:
            start, end = self.crop
            along = 2 * start * gaps + (2 * i + 1 - several) * (end - start)
            return along * (old - 1), 2 * gaps * FIXED_POINT_ONE
        centered = (2 * i + 1) * down
        return {
            Alignment.half_pixel: (centered - up, 2 * up),
            Alignment.half_pixel_symmetric: (centered - new * down + (old - 1) * up, 2 * up),
            Alignment.pytorch_half_pixel: ((centered - up) * several, 2 * up),
            Alignment.tf_half_pixel_for_nn: (centered, 2 * up),
            Alignment.align_corners: (i * (old - 1), gaps),
            Alignment.asymmetric: (i * down, up),
        }[self.alignment]

    def clamped(self, i: Dim) -> Dim:
        return dims.minimum(dims.maximum(i, 0), self.old - 1)


def to_size(graph: Builder, old: Dim, new: Dim) -> Scaling:
    [new] = as_shape(graph, [new])
    factor, rest = dims.divide(new, old)
    if rest == 0 and old != 0:
        return Scaling(old, new, factor, 1)
    graph.require(expr.less(0, old) | expr.equal(new, 0), "cannot resize an empty axis to {}", new)
    return Scaling(old, new, new, old)


def by_scale(graph: Builder, old: Dim, scale: Expr) -> Scaling:
    """The new size is rounded down."""
    if isinstance(scale, Const):
        up, down = _simplest_fraction(scale.value).as_integer_ratio()
        return Scaling(old, dims.floordiv(old * up, down), up, down)
    size = expr.cast(scale * old, DType.int64)
    exact = expr.equal(expr.cast(size, scale.dtype) / old, scale)
    fixed = expr.cast(scale * FIXED_POINT_ONE, DType.int64)
    parts = [size, expr.select(exact, size, fixed), expr.select(exact, old, FIXED_POINT_ONE)]
    read = as_shape(graph, graph.sizes(vector(graph, parts)))
    return Scaling(old, new=read[0], up=read[1], down=read[2])


def _simplest_fraction(scale: float) -> Fraction:
    """Return what a float32 was rounded from: 0.7 of 10 pixels is 7, not 6.9999999."""
    if not 1 / FIXED_POINT_ONE <= scale <= FIXED_POINT_ONE:
        raise ModelError(f"cannot resize by a scale of {scale}")
    candidates = (Fraction(scale).limit_denominator(1 << bits) for bits in range(0, 33, 2))
    return next((c for c in candidates if np.float32(c) == np.float32(scale)), Fraction(scale))


def nearest(x: Tensor, scalings: Mapping[int, Scaling], rounding: Rounding) -> Tensor:
    def pick(axis: int, i: Dim) -> Dim:
        if axis not in scalings or scalings[axis].changes_nothing:
            return i
        numerator, denominator = scalings[axis].source(i)
        nudge = {
            Rounding.floor: 0,
            Rounding.ceil: 2 * denominator - 1,
            Rounding.round_prefer_floor: denominator - 1,
            Rounding.round_prefer_ceil: denominator,
        }[rounding]
        return scalings[axis].clamped(dims.floordiv(2 * numerator + nudge, 2 * denominator))

    shape = [scalings[axis].new if axis in scalings else n for axis, n in enumerate(x.shape)]
    return x.graph.map(shape, x.dtype, lambda *index: x[[pick(*each) for each in enumerate(index)]])


@dataclass(frozen=True)
class Filter:
    """The weight of a pixel at each distance below `radius`."""

    radius: int
    weight: Callable[[Expr], Expr]


LINEAR = Filter(1, lambda distance: 1 - distance)


def cubic(a: float) -> Filter:
    """Keys' filter, whose slope at a distance of 1 is `a`."""

    def weight(d: Expr) -> Expr:
        return (d - 1) * expr.select(d <= 1, (d * (a + 2) - 1) * d - 1, (d - 2) * (d - 2) * a)

    return Filter(2, weight)


def interpolate(
    x: Tensor,
    scalings: Mapping[int, Scaling],
    kernel: Filter,
    *,
    antialias: bool = False,
    exclude_outside: bool = False,
) -> Tensor:
    """Pixels beyond an edge repeat it, or with `exclude_outside` have no weight."""
    dtype = x.dtype
    wide = dtype.compute if dtype.is_float else DType.float64
    changing = {axis: each for axis, each in scalings.items() if not each.changes_nothing}
    if not changing:
        return x
    x = cast(x, wide)
    # The last axis has scattered loads, so it goes when it has the fewest rows: first, or if the
    # image shrinks, as antialiasing suggests, last.
    for axis in sorted(changing, reverse=not antialias):
        weights = _weights(x, changing[axis], kernel, antialias, exclude_outside)
        x = _blend(x, axis, changing[axis], weights)

    def narrowed(a: Expr) -> Expr:
        if dtype.is_float:
            return a
        low, high = dtype.limits
        return expr.cast(expr.clip(expr.apply(Op.rint, a), low, high), dtype)

    return pointwise(narrowed, x, dtype=dtype)


def _tapped(scaling: Scaling, i: Dim, tap: Dim, taps: Dim) -> Dim:
    """Return the input pixel that a tap of output pixel `i` falls on."""
    return dims.floordiv(*scaling.source(i)) + tap + 1 - dims.floordiv(taps, 2)


def _fraction(scaling: Scaling, i: Dim, dtype: DType) -> Expr:
    """Return how far past a pixel of the input the coordinate of pixel `i` lies.

    Other engines round a half-pixel coordinate to a float, and a deep network amplifies the
    difference. So round likewise, but not along an axis so long that the rounding would show.
    """
    numerator, denominator = scaling.source(i)
    exact = expr.as_expr(dims.mod(numerator, denominator), dtype) / denominator
    if scaling.alignment not in (Alignment.half_pixel, Alignment.pytorch_half_pixel):
        return exact
    coordinate = (expr.as_expr(i, dtype) + 0.5) / (expr.as_expr(scaling.up, dtype) / scaling.down)
    rounded = coordinate - 0.5 - dims.floordiv(numerator, denominator)
    is_close = (abs(rounded - exact) < _MOST_ROUNDING) & (rounded >= 0) & (rounded < 1)
    return expr.select(is_close, rounded, exact)


def _weights(
    x: Tensor, scaling: Scaling, kernel: Filter, antialias: bool, exclude_outside: bool
) -> Tensor:
    """Return the table of weights, [output pixel, tap]."""
    up = scaling.up if antialias else 1
    stretched = dims.maximum(up, scaling.down) if antialias else 1
    taps = 2 * dims.ceildiv(kernel.radius * stretched, up)

    def ratio(a: Dim, b: Dim) -> Expr:
        return expr.as_expr(a, x.dtype) / b

    def weight(i: Dim, tap: Dim) -> Expr:
        offset = tap + 1 - dims.floordiv(taps, 2)
        distance = abs(_fraction(scaling, i, x.dtype) - offset)
        distance *= ratio(up, stretched)
        counts = distance < kernel.radius
        if exclude_outside:
            counts &= expr.in_range([_tapped(scaling, i, tap, taps)], [scaling.old])
        return expr.select(counts, kernel.weight(distance), 0)

    table = x.graph.map((scaling.new, taps), x.dtype, weight)
    if not antialias and not exclude_outside:
        return table
    return pointwise(lambda a, b: a / b, table, reduce(Op.add, table, [1]))


def _blend(x: Tensor, axis: int, scaling: Scaling, weights: Tensor) -> Tensor:
    taps = weights.shape[1]

    def element(*index: Dim) -> Expr:
        def term(tap: Dim) -> Expr:
            at = scaling.clamped(_tapped(scaling, index[axis], tap, taps))
            weight = weights[index[axis], tap]
            # A pixel with no weight may be another batch item's NaN.
            return expr.select(expr.equal(weight, 0), 0, x[with_item(index, axis, at)] * weight)

        if isinstance(taps, int) and 0 < taps <= _MOST_UNROLLED_TAPS:
            return sum(map(term, range(1, taps)), term(0))
        return reductions.reduce(Op.add, [taps], term)

    return x.graph.map(with_item(x.shape, axis, scaling.new), x.dtype, element)


def extrapolate(resized: Tensor, scalings: Mapping[int, Scaling], fill: float) -> Tensor:
    """Replace the pixels whose source lies outside the input, as that of a crop's may."""

    def element(*index: Dim) -> Expr:
        inside = []
        for axis, scaling in scalings.items():
            numerator, denominator = scaling.source(index[axis])
            inside.append(expr.in_range([numerator], [(scaling.old - 1) * denominator + 1]))
        return expr.select(expr.all_of(inside), resized[index], fill)

    return resized.graph.map(resized.shape, resized.dtype, element)


def keeping_aspect(graph: Builder, scalings: Mapping[int, Scaling], op: Op) -> dict[int, Scaling]:
    """Scale every axis by the `min` or the `max` of their scales, rounding sizes half up."""
    up, down = (1, 0) if op is Op.min else (0, 1)
    best = expr.position(up), expr.position(down)
    for scaling in scalings.values():
        smaller = best[1] * scaling.new < best[0] * scaling.old
        better = smaller if op is Op.min else ~smaller
        best = expr.select(better, scaling.new, best[0]), expr.select(better, scaling.old, best[1])
    new, old = as_shape(graph, graph.sizes(vector(graph, best)))
    return {
        axis: Scaling(each.old, dims.floordiv(2 * each.old * new + old, 2 * old), new, old)
        for axis, each in scalings.items()
    }
