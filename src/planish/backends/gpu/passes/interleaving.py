"""Copies an image of a few channels so that each pixel is one aligned load of four.

A convolution would otherwise gather it an element at a time, with no loads in flight ahead.
"""

from __future__ import annotations

from collections.abc import Sequence

from planish.backends.kernel import by_falling_stride
from planish.ir import dims, expr
from planish.ir.dims import Index, with_item
from planish.ir.expr import TRUE, Expr, Load
from planish.ir.graph import Graph
from planish.ir.reductions import Dot
from planish.ir.terms import substitute
from planish.rewrite.rewriter import Rewriter

_CHANNELS = 4
_FEWEST_ROWS = 1 << 13
"""With fewer, the copy's launch costs more than it saves."""


def interleave_channels(graph: Graph) -> Graph:
    """Only padded windows need it. Patches that do not overlap are contiguous along each row."""
    rewriter = Rewriter(graph)

    def interleaved(dot: Dot, axes: Sequence[Index]) -> Expr | None:
        image, filters, (batch, rows, columns) = dot.left, dot.right, dot.roles(axes)
        if not (isinstance(image, Load) and isinstance(filters, Load) and columns) or batch:
            return None
        is_half = dot.precision.bits == 16 and filters.value.dtype is dot.precision
        is_large = dims.estimate(dims.extent_of(rows)) >= _FEWEST_ROWS
        if (
            not (is_half and is_large)
            or image.mask is TRUE
            or (axis := _channels(dot, image)) is None
        ):
            return None
        channel, shape = image.index[axis], image.value.shape
        place = dims.fresh_indices(with_item(shape, axis, _CHANNELS))
        wide = place[axis]
        exists = expr.less(wide, shape[axis])

        def last(index: Sequence[dims.Dim]) -> list[dims.Dim]:
            return [*index[:axis], *index[axis + 1 :], wide]

        element = expr.branch(exists, expr.load(image.value, place), 0)
        copy = rewriter.store(last(place), element, image.value.dtype)
        pixel = expr.load(copy, last(image.index), image.mask)
        over = dims.indices_in([wide if index is channel else index for index in dot.over])
        order = [*columns, *by_falling_stride(over, pixel)]
        weight = expr.branch(exists, substitute(filters, {channel: wide}), 0)
        packed = rewriter.store(order, weight, filters.value.dtype)
        return dot.rebind(over, [pixel, expr.load(packed, order)])

    return rewriter.replace_anchors(Dot, interleaved)


def _channels(dot: Dot, image: Load) -> int | None:
    """Return the axis of an image's few channels, unless they are four and last already."""
    shape = image.value.shape
    for axis, at in enumerate(image.index):
        is_summed = isinstance(at, Index) and at in dot.over and at.extent == shape[axis]
        if is_summed and shape[axis] in (2, 3, 4) and shape[axis:] != (_CHANNELS,):
            rest = expr.load(image.value, with_item(image.index, axis, 0), image.mask)
            return None if at in rest.variables else axis
    return None
