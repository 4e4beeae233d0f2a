"""Chooses the method of each matmul and convolution, and packs its operands for that method."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from planish.backends.cpu.dots import FedDot, PanelDot, WinogradDot
from planish.backends.cpu.passes import (
    block_matmuls,
    integer_matmuls,
    quantized_matmuls,
    sliding,
    sparsity,
    winograd,
)
from planish.backends.cpu.passes.operands import Operands, is_read_in_place
from planish.backends.cpu.tile import Tile
from planish.backends.kernel import by_falling_stride
from planish.executable.cpu.matmul_units import FMA, MatmulUnit, Shape
from planish.executable.cpu.target import Target
from planish.ir import dims, row_major
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Expr, Load
from planish.ir.graph import Graph
from planish.ir.reductions import Dot, Reduce, Roles
from planish.ir.scalar import Op
from planish.ir.terms import substitute
from planish.numerics.quantized_weights import RoundableDot
from planish.rewrite.experts import with_weights
from planish.rewrite.rewriter import Rewriter

_FEWEST_COLUMNS = 2
_LEAST_SAVING = 2
_LONGEST_WINDOW = 256
_LEAST_FED_SIDE, _LEAST_FED_SIZE = 32, 1 << 14
_MOST_FED_ROWS = 1024
"""More rows make several blocks, each of which would pack the right operand again."""
_ROWS_BEST_TRANSPOSED = range(16, 65)
"""With narrow vectors, transposing so many rows is quicker than transposing blocks of weights."""
_COST_OF_GATHERING = 3
"""One element of a partial sum, in multiply-adds of whole vectors."""


def pack_operands(graph: Graph, target: Target) -> Graph:
    operands = Operands(Rewriter(graph), target)
    return operands.rewriter.replace_anchors(Dot, lambda dot, axes: _packed(dot, axes, operands))


def _with_quantized_weights(operands: Operands, dot: Dot, roles: Roles) -> Expr | None:
    may_round = isinstance(dot, RoundableDot)
    in_blocks = block_matmuls.packed(dot, roles, operands) if may_round else None
    return quantized_matmuls.packed(dot, roles, operands) if in_blocks is None else in_blocks


def _packed(dot: Dot, axes: Sequence[Index], operands: Operands) -> Expr:
    rewriter, target = operands.rewriter, operands.target
    batch, rows, columns = roles = dot.roles(axes)
    is_narrow = dims.estimate(dims.extent_of(columns)) < _FEWEST_COLUMNS
    is_weight = rewriter.is_weight(dot.right)
    if not is_weight and (fed := _with_fed_weights(dot, roles, operands)) is not None:
        return fed
    if dot.dtype.is_float and not is_narrow:
        quantized = with_weights(rewriter, dot, axes, partial(_with_quantized_weights, operands))
        if quantized is not None:
            return quantized
    # With one row, packing on each call would cost more than the matmul.
    if is_narrow or not (rows or is_weight):
        if dot.dtype.is_integer:
            return integer_matmuls.unpacked(dot, axes, rewriter)
        if is_weight and len(dot.over) > 1 and not (batch or columns):
            # A single filter takes the image's layout.
            order = by_falling_stride(dot.over, dot.left)
            dot = Dot(dot.over, dot.left, rewriter.staged(order, dot.right), dot.precision)
        return dot.spelled_out()
    if dot.dtype.is_integer:
        return integer_matmuls.packed(dot, axes, operands)
    unit = operands.unit_for(dot)
    if not is_weight and _is_cheaper_transposed(dot, rows, columns, unit):
        turned = Dot(dot.over, dot.right, dot.left, dot.precision)
        order = [*batch, *columns, *rows]
        return rewriter.staged(order, _packed(turned, order, operands))
    if is_weight and _has_narrow_groups(dot, axes, target):
        return dot.spelled_out()
    if is_weight and (shifted := _with_taps_as_columns(dot, axes, operands)) is not None:
        return shifted
    left, over = operands.readable(dot.left, dot.over, [*batch, *rows], None, unit)
    stored = dot.right.value.dtype if isinstance(dot.right, Load) else dot.dtype
    stays_half = stored is DType.bfloat16 or (stored is DType.float16 and target.converts_float16)
    tile = Tile.choose(target, dims.extent_of(columns), stored if stays_half else dot.dtype)
    if set(over) == set(dot.over):  # No index was lengthened to make whole groups.
        right = operands.panels(dot.right, tile, [batch, columns, over, ()])
        packed = PanelDot(tuple(over), left, right, dot.precision, tile)
        if is_weight:
            packed = winograd.where_it_pays(packed, dot.right, axes, operands, unit)
        if isinstance(packed, WinogradDot):
            return packed
        if unit == FMA:
            return sparsity.where_it_pays(packed, dot.right, axes, operands)
    tile = Tile.for_unit(target, dims.extent_of(columns), unit, dot.dtype)
    return PanelDot(*operands.in_groups(dot, roles, tile), dot.precision, tile)


def _with_fed_weights(dot: Dot, roles: Roles, operands: Operands) -> FedDot | None:
    """Leave a large right operand where it lies, if it is not a weight and outweighs the left."""
    (batch, rows, columns), right, target = roles, dot.right, operands.target
    if dot.dtype is not DType.float32 or len(dot.over) != 1 or not isinstance(right, Load):
        return None
    [depth], width, height = dot.over, dims.extent_of(columns), dims.extent_of(rows)
    if not (isinstance(depth.extent, int) and isinstance(width, int) and right.mask is TRUE):
        return None
    is_large = (
        min(depth.extent, width) >= _LEAST_FED_SIDE and depth.extent * width >= _LEAST_FED_SIZE
    )
    if not is_large or (isinstance(height, int) and height > _MOST_FED_ROWS):
        return None
    offset = row_major.flatten(right.index, right.value.shape)
    is_along_depth = dims.stride_along(offset, depth) == 1
    if is_along_depth and target.lanes() < 16 and height in _ROWS_BEST_TRANSPOSED:
        return None
    [column] = dims.fresh_indices([width])
    by_column = dims.recombine(substitute(offset, row_major.spread(column, columns)))
    if not is_along_depth and (
        not isinstance(column, Index) or dims.stride_along(by_column, column) != 1
    ):
        return None
    unit = operands.unit_for(dot)
    if unit.shape is Shape.square:
        unit = target.without(Shape.square).unit_for(dot.precision)
    if right.value.dtype is not unit.right or depth.extent % unit.group:
        unit = FMA
    left, over = operands.readable(dot.left, dot.over, [*batch, *rows], None, unit)
    if left.mask is not TRUE:
        return None
    tile = Tile.for_unit(target, width, unit, dot.dtype)
    return FedDot(tuple(over), left, right, dot.precision, tile, is_along_depth)


def _has_narrow_groups(dot: Dot, axes: Sequence[Index], target: Target) -> bool:
    """Tell whether a convolution should run like a depthwise one, several groups to a vector."""
    batch, rows, columns = dot.roles(axes)
    image, filters = dot.left, dims.extent_of(columns)
    if not (isinstance(image, Load) and isinstance(dot.right, Load) and isinstance(filters, int)):
        return False
    if len(batch) != 1 or tuple(axes[-1 - len(columns) :]) != batch + columns:
        return False
    taps = {slide.tap for slide, _ in sliding.slides_of(image, rows, dot.over)}
    depth = dims.extent_of(index for index in dot.over if index not in taps)
    is_dense = dims.stride_along(row_major.flatten(image.index, image.value.shape), *batch) == depth
    fills = dims.mod(target.lanes() // 2, filters) == 0 and dims.at_most(depth, filters)
    is_small = dims.at_most(dot.extent, _LONGEST_WINDOW)
    return bool(taps) and is_dense and fills and is_small and image.dtype is DType.float32


def _with_taps_as_columns(dot: Dot, axes: Sequence[Index], operands: Operands) -> Expr | None:
    """Rewrite a convolution with too few filters to fill a vector, such as an RGB output layer.

    A matmul multiplies each pixel by several taps at once, and a sum then adds up the neighbours.
    """
    batch, rows, columns = dot.roles(axes)
    filters, depth, lanes = dims.extent_of(columns), dot.extent, operands.target.lanes(dot.dtype)
    if not (isinstance(filters, int) and isinstance(depth, int) and 2 * filters < lanes):
        return None
    found = [*sliding.slides_of(dot.left, rows, dot.over[::-1], [1])]

    def cost(count: int) -> int:
        taps = dims.estimate(dims.extent_of(slide.tap for slide, _ in found[:count]))
        return depth // taps * -(-taps * filters // lanes) + _COST_OF_GATHERING * taps * filters

    count = min(range(len(found) + 1), key=cost)
    if _LEAST_SAVING * cost(count) > depth:
        return None
    slides = [slide for slide, _ in found[:count]]
    taps = [slide.tap for slide in slides[::-1]]
    over = tuple(index for index in dot.over if index not in taps)
    order = [*batch, *sliding.with_pixels(rows, slides), *taps, *columns]
    shares = _packed(Dot(over, found[count - 1][1], dot.right, dot.precision), order, operands)
    stored = sliding.at_places(operands.rewriter.staged(order, shares), slides)
    return Reduce(Op.add, tuple(taps), stored)


def _is_cheaper_transposed(
    dot: Dot, rows: Sequence[Index], columns: Sequence[Index], unit: MatmulUnit
) -> bool:
    """A weight that may change between calls is packed on each, unless it is the left operand."""
    height, width, depth = dims.extent_of(rows), dims.extent_of(columns), dot.extent
    if not (isinstance(height, int) and isinstance(width, int) and isinstance(depth, int)):
        return False
    moved_instead = height * (depth + width)
    in_place = is_read_in_place(dot.right, dot.over, dot.dtype if unit == FMA else unit.left)
    return in_place and _LEAST_SAVING * moved_instead < depth * width
