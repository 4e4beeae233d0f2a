"""Aligned host memory."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from planish.ir.dtypes import Array

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


def address_of(array: Array) -> int:
    address: int = array.ctypes.data
    return address


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Like NumPy's, but no vector of a large array straddles two cache lines."""
    size = math.prod(shape) * dtype.itemsize
    if size < 0 or size >= 1 << 62:
        raise MemoryError(f"a tensor of shape {list(shape)} cannot be made")
    if size < 1 << 14:
        return np.empty(shape, dtype)
    return (
        _aligned(np.empty(size + _CACHE_LINE, np.uint8), size, _CACHE_LINE)
        .view(dtype)
        .reshape(shape)
    )


def pages(size: int) -> Array:
    """Return zeroed bytes of their own mapping, in huge pages where the system has them."""
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"no room for {size} bytes") from None
    if size >= _HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return _aligned(np.frombuffer(mapping, np.uint8), size, _HUGE_PAGE)


def _aligned(raw: Array, size: int, alignment: int) -> Array:
    start = -address_of(raw) % alignment
    return raw[start : start + size]
