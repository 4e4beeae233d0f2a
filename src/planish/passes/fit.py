"""Checks whether a weight fits the range of float16 or bfloat16."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from planish.ir.dtypes import Array, DType


class Fit(enum.Enum):
    good = enum.auto()
    """Rounding costs no more than the last bits of each row and column."""
    underflows = enum.auto()
    """Some row or column would underflow as a whole."""
    bad = enum.auto()


@dataclass(frozen=True)
class FloatRange:
    least_normal: float
    whole: float
    """Every whole number up to this is exact."""
    overflow: float
    """The least magnitude that rounds to infinity."""

    def fit_of(self, weight: Array) -> Fit:
        if weight.size < 2:
            return Fit.bad
        peaks = np.concatenate([_peaks(weight, axis) for axis in range(weight.ndim)])
        largest = peaks.max()
        # Large whole numbers are likely to be positions or indices.
        if not largest < self.overflow or (largest > self.whole and _is_whole(weight)):
            return Fit.bad
        return Fit.underflows if ((peaks > 0) & (peaks < self.least_normal)).any() else Fit.good


RANGES = {
    DType.float16: FloatRange(2.0**-14, 2.0**11, 2.0**16 - 2.0**4),
    DType.bfloat16: FloatRange(2.0**-126, 2.0**8, 2.0**128 - 2.0**119),
}


def _peaks(array: Array, axis: int) -> Array:
    """Return the largest magnitude at each index of an axis, with no copy of the array."""
    others = tuple(other for other in range(array.ndim) if other != axis)
    peaks: Array = np.maximum(array.max(others), -array.min(others))
    return peaks


def _is_whole(array: Array) -> bool:
    return bool((array == np.rint(array)).all())
