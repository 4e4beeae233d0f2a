"""Calibration methods: choose the range to which an activation is quantised."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from planish.ir.dtypes import Array, DType
from planish.quantization.ir.rounding import largest
from planish.quantization.onnx.statistics import BINS

_PERCENTILE = 99.999
_SHRINKAGES = 2 ** -np.linspace(0, 6, 61)


class Range(NamedTuple):
    """A range of values to quantise. It includes zero."""

    low: float
    high: float

    def grid(self, dtype: DType) -> tuple[float, float]:
        """Return the scale and the zero point."""
        if dtype.is_float:
            return max(-self.low, self.high) / largest(dtype), 0
        scale = (self.high - self.low) / largest(dtype)
        return scale, round(-self.low / scale)


def _percentile(whole: Range, counts: Array, _: DType) -> Range:
    """Zeros do not count: a tensor may have little else."""
    ranks = np.cumsum(counts * (BINS != 0))
    tail = ranks[-1] * (1 - _PERCENTILE / 100)
    low, high = (
        BINS[np.searchsorted(ranks, tail, "right")],
        BINS[np.searchsorted(ranks, ranks[-1] - tail)],
    )
    return Range(float(np.clip(low, whole.low, 0)), float(np.clip(high, 0, whole.high)))


def _least_error(whole: Range, counts: Array, dtype: DType) -> Range:
    values, counts = np.clip(BINS[counts > 0], *whole), counts[counts > 0]

    def error(candidate: Range) -> float:
        step: Array | float = candidate.grid(dtype)[0]
        if dtype.is_float:  # Three bits of mantissa, down to the subnormals.
            step = np.maximum(np.abs(values) / 11, step * 2**-9)
        clipped = values - np.clip(values, *candidate)
        return float(counts @ (clipped**2 + np.minimum(values**2, step**2 / 12)))

    best = whole
    for _ in range(2):
        best = min((Range(best.low, whole.high * by) for by in _SHRINKAGES), key=error)
        best = min((Range(whole.low * by, best.high) for by in _SHRINKAGES), key=error)
    return best


NARROWERS: dict[str, Callable[[Range, Array, DType], Range]] = {
    "percentile": _percentile,
    "mse": _least_error,
}
"""The methods that clip. Each takes a tensor's whole range, its histogram and the codes' type."""

METHODS = ("minmax", *NARROWERS)
