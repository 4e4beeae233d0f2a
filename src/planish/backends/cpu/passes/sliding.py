"""Recognises the sliding windows of a convolution in the indices of its left operand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from planish.ir import dims
from planish.ir.dims import Dim, Index
from planish.ir.expr import Expr
from planish.ir.terms import substitute


class Slide(NamedTuple):
    """An operand depends on `position` and `tap` only through `pixel`, which stands for `place`."""

    position: Index
    tap: Index
    pixel: Index
    place: Dim


def slides_of(
    left: Expr, rows: Sequence[Index], over: Sequence[Index], strides: Sequence[int] = (1, 2, 3, 4)
) -> Iterator[tuple[Slide, Expr]]:
    """Yield each slide, with the operand in terms of its pixel and those before it."""
    for tap, position, stride in product(over, rows, strides):
        if {position, tap} <= left.variables and dims.at_most(stride, tap.extent):
            reach = (position.extent - 1) * stride + tap.extent
            [pixel] = dims.fresh_indices([reach * dims.minimum(position.extent, 1)])
            image, place = substitute(left, {position: 0, tap: pixel}), position * stride + tap
            if isinstance(pixel, Index) and substitute(image, {pixel: place}) is left:
                left = image
                yield Slide(position, tap, pixel, place), image


def with_pixels(indices: Sequence[Index], slides: Sequence[Slide]) -> list[Index]:
    """Put the pixels in the place of their positions, and leave out their taps."""
    pixels, taps = {x.position: x.pixel for x in slides}, {x.tap for x in slides}
    return [pixels.get(index, index) for index in indices if index not in taps]


def at_places(x: Expr, slides: Sequence[Slide]) -> Expr:
    return substitute(x, {slide.pixel: slide.place for slide in slides})
