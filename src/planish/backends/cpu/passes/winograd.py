"""Chooses Winograd's method for a convolution, and transforms its filters.

Along both axes of a 3x3 window it takes a quarter of the multiplications. Along the one axis of a
window of three taps or more, dilated or not, it takes about half.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from planish.backends.cpu.dots import PanelDot, WinogradDot
from planish.backends.cpu.interpolation import FILTER_SCALE, OUTPUTS, Method
from planish.backends.cpu.passes.operands import Operands
from planish.backends.cpu.tile import MOST_ROWS
from planish.executable.cpu.matmul_units import FMA, MatmulUnit, Shape
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, Value
from planish.ir.reductions import reduce
from planish.ir.scalar import Op
from planish.ir.terms import substitute
from planish.rewrite.rewriter import Rewriter

_FEWEST_CHANNELS, _MOST_CHANNELS = 16, 768
_FEWEST_CHANNELS_OF_LINE = 32
_FEWEST_PATCHES, _FEW_PATCHES = 16, 64
_TYPICAL_SIDE = 512
_MOST_WEIGHT_BYTES = 10 << 20
"""Transformed weights are four times the size; past this, only a large image repays them."""
_MOST_BYTES_AT_A_GUESS = 1 << 20
"""Of transformed weights, for a line that may well prove too short for them."""
_LONGEST_WINDOW, _DEEPEST_SUM = 32, 2048
_LEAST_GAIN = 2.0**-64
"""Keeps subnormal numbers, which are slow, out of the screening of patches."""


def where_it_pays(
    dot: PanelDot, weights: Expr, axes: Sequence[Index], operands: Operands, rival: MatmulUnit
) -> PanelDot:
    """Return a matmul with weights as a `WinogradDot`, if that beats a direct sum on `rival`."""
    batch, rows, columns = dot.roles(axes)
    *window, channel = dot.over
    if batch or not 0 < len(window) <= len(rows) or dot.dtype is not DType.float32:
        return dot
    if not (isinstance(dot.right, Load) and isinstance(dims.extent_of([*dot.over, *columns]), int)):
        return dot
    channels, filters = dims.estimate(channel.extent), dims.estimate(dims.extent_of(columns))
    places = rows[-len(window) :]
    dilations = {_dilation(dot.left, *pair) for pair in zip(places, window, strict=True)}
    dilation = dilations.pop()
    fits = min(channels, filters) >= _FEWEST_CHANNELS and channels <= _MOST_CHANNELS
    if dilations or dilation is None or not fits:
        return dot
    taps = [dims.estimate(tap.extent) for tap in window]
    if len(window) == 1:
        pays = rival == FMA and _pays_for_line(places[0], taps[0], dilation, channels, filters)
    else:
        pays = (
            taps == [3, 3] and dilation == 1 and _pays_for_image(places, channels, filters, rival)
        )
    if not pays:
        return dot
    rewriter, tile = operands.rewriter, dot.tile
    if len(window) == 2 and _patches(places) <= _FEW_PATCHES and tile.vectors > 2:
        # More panels for threads to share, and fewer bytes for each tile to prefetch.
        tile = replace(tile, rows=MOST_ROWS, vectors=2)
    right = operands.panels(weights, tile, [batch, columns, dot.over, ()])
    assert isinstance(right, Load)
    if right.value.dtype is not DType.float32:  # One register tile reads both kinds of filters.
        whole = dims.fresh_indices(right.value.shape)
        wide = rewriter.store(whole, expr.load(right.value, whole), DType.float32)
        right = Load(wide, right.index, right.mask)
    transformed, gains = _transformed(right, taps, rewriter), _gains(right.value, rewriter)
    extras = transformed, expr.load(gains, [channel])
    return WinogradDot(dot.over, dot.left, right, *extras, tile.widened, dilation)


def short_line(taps: int, dilation: int) -> int:
    """Return up to what length a direct sum is quicker: it reads fewer weights, and has no edge."""
    return 128 + 2 * (taps - 1) * dilation


def _dilation(image: Expr, place: Index, tap: Index) -> int | None:
    """Return how many places a tap stands for, if the window moves by one place at a time."""
    positions = image.index if isinstance(image, Load) else ()
    steps = (dims.stride_along(position, tap) for position in positions)
    for dilation in (1, *(step for step in steps if isinstance(step, int) and step > 1)):
        if substitute(image, {place: place + tap * dilation, tap: 0}) is image:
            return dilation
    return None


def _patches(places: Sequence[Index]) -> int:
    return math.prod(-(-dims.estimate(i.extent, _TYPICAL_SIDE) // OUTPUTS) for i in places)


def _pays_for_image(
    places: Sequence[Index], channels: int, filters: int, rival: MatmulUnit
) -> bool:
    patches = _patches(places)
    if rival != FMA:  # A 16-bit unit is twice as fast as FMA, and its weights an eighth the size.
        is_wide = min(channels, filters) >= 2 * _FEWEST_CHANNELS
        return rival.shape is Shape.vector and is_wide and 4 * patches >= filters
    is_small = Method.for_window(3).side ** 2 * channels * filters * 4 <= _MOST_WEIGHT_BYTES
    return patches >= (_FEWEST_PATCHES if is_small else filters)


def _pays_for_line(place: Index, taps: int, dilation: int, channels: int, filters: int) -> bool:
    if not 3 <= taps <= _LONGEST_WINDOW or min(channels, filters) < _FEWEST_CHANNELS_OF_LINE:
        return False
    method = Method.for_window(taps)
    depth = -(-taps // method.taps) * channels
    is_small = method.side * depth * filters * 4 <= _MOST_BYTES_AT_A_GUESS
    length = dims.estimate(place.extent, _TYPICAL_SIDE) if is_small else dims.estimate(place.extent)
    return depth <= _DEEPEST_SUM and length > short_line(taps, dilation)


def _transformed(packed: Load, window: Sequence[int], rewriter: Rewriter) -> Expr:
    """Store for each panel and point the filters' values there, a group of taps after another."""
    length, method = window[-1], Method.for_window(window[-1])
    panel, *_, channel, slot = dims.fresh_indices(packed.value.shape)
    *points, group = dims.fresh_indices([*[method.side] * len(window), -(-length // method.taps)])
    total: Expr | float = -0.0
    for taps in itertools.product(range(method.taps), repeat=len(window)):
        last = group * method.taps + taps[-1]
        place = [panel, *taps[:-1], last, channel, slot]
        weight = expr.cast(expr.load(packed.value, place, expr.less(last, length)), DType.float64)
        shares = (_picked(method.shares(tap), at) for tap, at in zip(taps, points, strict=True))
        total = weight * math.prod(shares) + total
    element = expr.cast(expr.as_expr(total, DType.float64) * FILTER_SCALE, DType.float32)
    value = rewriter.store([panel, *points, group, channel, slot], element, DType.float32)
    return expr.load(value, [packed.index[0], *[0] * (len(points) + 1), *packed.index[-2:]])


def _gains(packed: Value, rewriter: Rewriter) -> Value:
    """Store how much each channel counts in the outputs: the sum of its squared weights."""
    *outer, channels, width = packed.shape
    [channel] = dims.fresh_indices([channels])

    def square(*at: Dim) -> Expr:
        weight = expr.load(packed, [*at[:-1], channel, at[-1]])
        return weight * weight

    total = reduce(Op.add, [*outer, width], square)
    return rewriter.store([channel], expr.maximum(total, _LEAST_GAIN), DType.float32)


def _picked(numbers: Sequence[float], place: Dim) -> Expr:
    picked: Expr = expr.const(numbers[-1], DType.float64)
    for at, number in enumerate(numbers[:-1]):
        picked = expr.select(expr.equal(place, at), number, picked)
    return picked
