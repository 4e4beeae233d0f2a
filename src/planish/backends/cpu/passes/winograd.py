"""Winograd's F(4x4, 3x3): a 3x3 convolution with a quarter of the multiplications.

Patches of 6x6 inputs and the filters are evaluated at six points in each direction, multiplied
there, and interpolated to 4x4 outputs. These points keep the error near 1e-6 of a patch's largest
sums, several times less than the usual 0, 1, 2 and infinity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from planish.backends.cpu.dots import PanelDot, WinogradDot
from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load
from planish.ir.staging import Stager
from planish.ir.terms import substitute

NEAR, FAR = 0.625, 1.5
"""The points are 0, plus and minus each of these, and infinity."""
OUTPUTS, TAPS = 4, 3
SIDE = OUTPUTS + TAPS - 1

_FEWEST_CHANNELS, _MOST_CHANNELS = 32, 768
_FEWEST_PATCHES = 16
_TYPICAL_SIDE = 512
_MOST_WEIGHT_BYTES = 10 << 20
"""Transformed weights are four times the size; past this, only a large image repays them."""


def where_it_pays(dot: PanelDot, axes: Sequence[Index], stager: Stager) -> PanelDot:
    """Take a product with weights; return it as a `WinogradDot` if it suits."""
    batch, rows, columns = dot.roles(axes)
    *window, channel = dot.over
    if batch or len(rows) < 2 or [tap.extent for tap in window] != [TAPS, TAPS]:
        return dot
    slides = all(
        substitute(dot.left, {place: place + tap, tap: 0}) is dot.left
        for place, tap in zip(rows[-2:], window, strict=True)
    )
    channels, filters = channel.extent, dims.extent_of(columns)
    if not (slides and isinstance(channels, int) and isinstance(filters, int)):
        return dot
    patches = math.prod(
        -(-dims.estimate(index.extent, _TYPICAL_SIDE) // OUTPUTS) for index in rows[-2:]
    )
    is_small = SIDE * SIDE * channels * filters * 4 <= _MOST_WEIGHT_BYTES
    pays = patches >= (_FEWEST_PATCHES if is_small else filters)
    fits = min(channels, filters) >= _FEWEST_CHANNELS and channels <= _MOST_CHANNELS
    if not (pays and fits and dot.dtype is DType.float32 and isinstance(dot.right, Load)):
        return dot
    return WinogradDot(dot.over, dot.left, dot.right, _transformed(dot.right, stager), dot.tile)


def _transformed(packed: Load, stager: Stager) -> Expr:
    panel, _, _, channel, slot = dims.fresh_indices(packed.value.shape)
    down, across = dims.fresh_indices([SIDE, SIDE])
    total: Expr | float = -0.0
    for y in range(TAPS):
        for x in range(TAPS):
            weight = expr.cast(expr.load(packed.value, [panel, y, x, channel, slot]), DType.float64)
            total = weight * (_factor(down, y) * _factor(across, x)) + total
    element = expr.cast(expr.as_expr(total, DType.float64), DType.float32)
    value = stager.store([panel, down, across, channel, slot], element, DType.float32)
    return expr.load(value, [packed.index[0], 0, 0, *packed.index[3:]])


def _factor(point: dims.Dim, tap: int) -> Expr:
    """Return a tap's share in the filter's value at a point, scaled for the interpolation."""
    finite = (0, NEAR, -NEAR, FAR, -FAR)
    factor: Expr = expr.const(tap == TAPS - 1, DType.float64)
    for number, p in enumerate(finite):
        share = p**tap / math.prod(p - q for q in finite if q != p)
        factor = expr.select(expr.equal(point, number), share, factor)
    return factor
