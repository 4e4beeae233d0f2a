"""Chooses the codes and scales of weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from planish.ir.dtypes import Array, DType

_ELEMENTS_AT_ONCE = 1 << 16
"""Few enough to stay in the cache through every candidate."""


class Coded(NamedTuple):
    """The operands of a DequantizeLinear."""

    codes: Array
    scale: Array
    zero: Array


def largest(dtype: DType) -> float:
    return float((ml_dtypes.finfo if dtype.is_float else ml_dtypes.iinfo)(dtype.numpy).max)


def storable(scale: Array, dtype: np.dtype[Any]) -> Array:
    """Round scales to the type of the weights. Dividing by one of them does not overflow."""
    least = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), 1e-30)
    return np.asarray(np.maximum(scale, least), dtype)


def per_channel(
    weight: Array,
    axis: int,
    dtype: DType,
    scale_type: np.dtype[Any],
    least_scale: Array | float = 0,
) -> tuple[Array, Array]:
    """Return symmetric codes and their scales. A channel's largest weight has the largest code."""
    others = tuple(each for each in range(weight.ndim) if each != axis)
    peaks = np.maximum(weight.max(others), -weight.min(others)).astype(np.float32)
    scale = storable(np.maximum(peaks / largest(dtype), least_scale), scale_type)
    steps = np.divide(weight, np.expand_dims(scale, others), dtype=np.float32)
    np.clip(steps, -largest(dtype), largest(dtype), out=steps)
    codes = (np.rint(steps, out=steps) if dtype.is_integer else steps).astype(dtype.numpy)
    return codes, scale


def in_blocks(weight: Array, size: int, dtype: DType, energy: Array | None) -> Coded:
    """Give each `size` rows of a matrix's column the scale and zero point that lose least.

    `energy`, if known, is the sum of squares of the input that each row multiplies.
    """
    *batch, rows, columns = weight.shape
    count, size = -(-rows // size), min(size, rows)
    codes = np.empty(weight.shape, dtype.numpy)
    scale, zero = (np.empty((*batch, count, columns), x) for x in (weight.dtype, dtype.numpy))
    width = max(1, _ELEMENTS_AT_ONCE // size)
    for *matrix, block, part in np.ndindex(*batch, count, -(-columns // width)):
        down, across = (
            slice(block * size, (block + 1) * size),
            slice(part * width, (part + 1) * width),
        )
        best = _search(
            weight[*matrix, down, across], dtype, None if energy is None else energy[down]
        )
        (
            codes[*matrix, down, across],
            scale[*matrix, block, across],
            zero[*matrix, block, across],
        ) = best
    return Coded(codes, scale, zero)


def _search(block: Array, dtype: DType, energy: Array | None) -> Coded:
    """Each column is a block. A candidate grid's scale is refitted to the codes that it gives."""
    x = block.astype(np.float32, order="C")
    unit = np.maximum(np.abs(x).max(0), 1e-30)
    x /= unit
    importance = _importance(x, energy)
    best_gain = np.full(x.shape[1], -1, np.float32)
    best_scale, best_zero = np.ones_like(best_gain), np.zeros_like(best_gain)
    for scale, zero in _grids(x, dtype):
        steps = _nearest(x / scale, zero, dtype)
        weighted = importance * steps
        along = np.einsum("ij,ij->j", weighted, x)
        fitted = along / np.maximum(np.einsum("ij,ij->j", weighted, steps), 1e-30)
        gain = fitted * along  # What the squared error falls by.
        is_better = gain > best_gain
        for best, new in ((best_gain, gain), (best_scale, fitted), (best_zero, zero)):
            np.copyto(best, new, where=is_better)
    scale = storable(best_scale * unit, block.dtype)
    codes = _nearest(np.divide(block, scale, dtype=np.float32), best_zero, dtype) + best_zero
    return Coded(codes, scale, best_zero)


def _importance(x: Array, energy: Array | None) -> Array:
    """A large weight matters more than its share of the squared error."""
    squares = x * x
    importance: Array = np.sqrt(squares + squares.mean(0))
    if energy is not None and energy.any():
        relative = energy / energy.mean()
        importance *= (relative[:, None] + 0.01).astype(np.float32)
    return importance


def _grids(x: Array, dtype: DType) -> Iterator[tuple[Array, Array]]:
    """Yield scales and zero points, for columns whose largest magnitude is 1."""
    top = largest(dtype)
    if dtype.is_float:
        # The top codes are far apart, so it may pay to leave the last unused.
        for reach in np.linspace(0.6 * top, 1.2 * top, 13, dtype=np.float32):
            yield np.asarray(1 / reach), np.zeros((), np.float32)
        return
    if dtype is DType.int8:
        for reach in np.linspace(0.93 * top, top, 10, dtype=np.float32):
            yield np.asarray(1 / reach), np.zeros((), np.float32)
        return
    low, high = np.minimum(x.min(0), 0), np.maximum(x.max(0), 0)
    for reach in np.linspace(top - 1.5, top + 1.5, 11, dtype=np.float32):
        scale = np.maximum(high - low, 1) / reach
        yield scale, np.clip(np.rint(top / 2 - (high + low) / (2 * scale)), 0, top)


def _nearest(steps: Array, zero: Array, dtype: DType) -> Array:
    """Return the nearest code, less the zero point. NumPy's casts to narrow types are slow."""
    top = largest(dtype)
    if dtype.is_integer:
        np.rint(steps, out=steps)
        bottom = -top if dtype is DType.int8 else -zero
        return np.minimum(np.maximum(steps, bottom, out=steps), top - zero, out=steps)
    np.clip(steps, -top, top, out=steps)
    binade = np.maximum((steps.view(np.uint32) & 0x7F800000).view(np.float32), 1)
    rounded: Array = np.rint(2 * steps / binade) * (binade / 2)
    return rounded
