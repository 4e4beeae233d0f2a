"""Converts between an element's index and its offset in a row-major tensor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from planish.ir import dims
from planish.ir.dims import Dim, Index, Shape


def strides(shape: Sequence[Dim]) -> Shape:
    return _strides(tuple(shape))


@lru_cache(maxsize=1 << 15)
def _strides(shape: Shape) -> Shape:
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """Return the row-major position of an element."""
    return _flatten(tuple(index), tuple(shape))


@lru_cache(maxsize=1 << 15)
def _flatten(index: Shape, shape: Shape) -> Dim:
    pairs = zip(index, _strides(shape), strict=True)
    return dims.recombine(dims.total([i * stride for i, stride in pairs]))


def unflatten(position: Dim, shape: Sequence[Dim]) -> Shape:
    """Return the index of the element at a row-major position."""
    index = [dims.floordiv(position, stride) for stride in strides(shape)]
    return tuple(dims.mod(i, shape[axis]) if axis else i for axis, i in enumerate(index))


def spread(position: Dim, indices: Sequence[Index]) -> dict[Index, Dim]:
    """Return what each index is when one row-major `position` counts through them all."""
    return dict(zip(indices, unflatten(position, [i.extent for i in indices]), strict=True))
