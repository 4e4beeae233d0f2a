"""An indirection table for sliding windows, so that padding is tested once for all channels.

An entry is an offset in the image. That of a pixel in the padding leads to the frame's zeros.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from planish.backends.cpu.codegen.frame import KernelFrame
from planish.backends.cpu.codegen.llvm import Reg
from planish.backends.cpu.codegen.scope import Places, Scope, element
from planish.backends.cpu.codegen.shuffles import terms_in
from planish.executable.cpu import abi
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Load
from planish.ir.reductions import Reduce
from planish.ir.terms import substitute, swapped

MOST_CHANNELS = abi.ZERO_BYTES // 16
"""How many channels one filling of the table serves. In any type, they fit in the frame's zeros."""
_LONGEST_STEP = 32
_ANYWHERE = 1 << 62


class Slide(NamedTuple):
    """A load of neighbouring channels from pixel `x * stride + tap * dilation`. One step is 1."""

    image: Load
    x: Index
    channel: Index
    stride: int
    dilation: int

    @property
    def within_pixel(self) -> Dim:
        """The channel itself, or the first of its group."""
        return terms_in(self.image.index[0], self.channel)


def slides_in(window: Reduce, x: Index, channel: Index) -> Iterator[Slide]:
    tap = window.over[-1]
    for load in expr.loads_in(window):
        by_x, by_tap = (dims.stride_along(load.index[0], i) for i in (x, tap))
        is_dense = _keeps_up(terms_in(load.index[0], channel), channel)
        is_plain = channel not in load.mask.variables and not expr.loads_in(*load.children)
        if not is_plain or not is_dense or by_x is None or by_tap is None:
            continue
        for stride, dilation in (
            (dims.divide(by_x, by_tap)[0], 1),
            (1, dims.divide(by_tap, by_x)[0]),
        ):
            if isinstance(stride, int) and isinstance(dilation, int):
                moved = substitute(load, {x: x + dilation, tap: tap - stride})
                if moved is load and 0 < stride * dilation <= _LONGEST_STEP:
                    yield Slide(load, x, channel, stride, dilation)


def _keeps_up(place: Dim, channel: Index) -> bool:
    """Tell whether a place is the channel, or rises with it in steps and never gets ahead."""
    match dims.terms_of(place):
        case [((dims.FloorDiv(left=left, right=int(size)),), step)]:
            return left is channel and 0 < step <= size
    return place is channel


class PixelTable:
    def __init__(
        self, frame: KernelFrame, root: Scope, window: Reduce, slide: Slide, together: int
    ) -> None:
        self.window, self.slide = window, slide
        *self.rows, self.tap = window.over
        span = 1 + self._column(together - 1, self.tap.extent - 1)
        self.width = dims.estimate(dims.ceildiv(span, root.lanes)) * root.lanes
        count = dims.estimate(dims.extent_of(self.rows)) * self.width
        self.offsets = frame.scratch(root, count, DType.int64)

    def _column(self, neighbour: int, tap: Dim) -> Dim:
        return neighbour * self.slide.stride + tap * self.slide.dilation

    def fill(self, outer: Scope, corner: Places) -> Scope:
        """`corner` is the first neighbour's first channel. Return where the table may be read."""
        image, x, channel, _, dilation = self.slide
        first = substitute(self.slide.within_pixel, corner)
        padding = outer.block.sub(self._offset_of_zeros(outer), outer[first])
        with outer.loop(dims.extent_of(self.rows)) as (row, number):
            at = corner | row.spread(number, self.rows) | {channel: 0, self.tap: 0}
            for scope, column, _ in row.vectors(self.width):
                along = {self.tap: column} if dilation == 1 else {x: at[x] + column}
                offset, inside = (substitute(part, at | along) for part in image.children)
                entry = scope.block.select(scope[inside], scope.vector(offset), padding)
                scope.store(element(self.offsets, number * self.width + column), entry)
        return outer.inside(outer.block, sealed=True)

    def _offset_of_zeros(self, scope: Scope) -> Reg:
        """Rounded up, since an input need not be aligned."""
        b, buffer = scope.block, self.slide.image.value
        ends = scope.frame.zeros, scope.address(buffer, 0)
        distance = b.sub(*(b.convert("ptrtoint", pointer, "i64") for pointer in ends))
        size = buffer.dtype.itemsize
        return b.binary("ashr", b.add(distance, size - 1), size.bit_length() - 1)

    def window_of(self, neighbour: int) -> Reduce:
        """Return the window, reading through the table."""
        image = self.slide.image
        row = row_major.flatten(self.rows, [index.extent for index in self.rows])
        entry = element(self.offsets, row * self.width + self._column(neighbour, self.tap))
        pixel = element(image.value, expr.computed(entry, _ANYWHERE) + self.slide.within_pixel)
        return swapped(self.window, image, pixel)
