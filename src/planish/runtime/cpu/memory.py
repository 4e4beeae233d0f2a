"""Aligned host memory."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from planish.executable.cpu import abi
from planish.executable.cpu.abi import CACHE_LINE, Base
from planish.ir.dtypes import Array

_HUGE_PAGE = 2 << 20
_LEAST_ALIGNED = 1 << 14
_MOST_SPARES = 8

_word_at = ctypes.c_int64.from_address
_DATA_FIELD = object.__basicsize__


def address_of(array: Array) -> int:
    """Read the field that NumPy's C interface does: `array.ctypes` costs more than a tiny run."""
    return _word_at(id(array) + _DATA_FIELD).value


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Like NumPy's, but no vector of a large array straddles two cache lines."""
    size = math.prod(shape) * dtype.itemsize
    if size < 0 or size >= 1 << 62:
        raise MemoryError(f"a tensor of shape {list(shape)} cannot be made")
    if size < _LEAST_ALIGNED:
        return np.empty(shape, dtype)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % CACHE_LINE)


def pages(size: int) -> Array:
    """Return zeroed bytes of their own mapping, in huge pages where the system has them."""
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"no room for {size} bytes") from None
    if size >= _HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(mapping, np.uint8)
    start = -address_of(raw) % _HUGE_PAGE
    return raw[start : start + size]


def end_to_end(forms: Sequence[tuple[Sequence[int], np.dtype[Any]]]) -> list[Array]:
    """Return neighbouring arrays, so that prefetching runs on from one weight into the next."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
    starts = np.cumsum([0, *(size + -size % CACHE_LINE for size in sizes)])
    block = pages(int(starts[-1]))
    return [np.ndarray(*form, block, start) for form, start in zip(forms, starts, strict=False)]


_ZEROS = pages(abi.ZERO_BYTES)


class Workspace:
    """The memory of one call at a time."""

    def __init__(self) -> None:
        self._scratch = empty([abi.SCRATCH_BYTES], np.dtype(np.uint8))
        self._arena = self._scratch[:0]
        self.arena_bytes = self.tensors = -1
        self.reserve(0, 0)

    def reserve(self, arena_bytes: int, tensors: int) -> None:
        if arena_bytes > len(self._arena):
            self._arena = pages(arena_bytes)
        self.arena_bytes, self.tensors = len(self._arena), max(tensors, self.tensors)
        self.bases = (ctypes.c_int64 * (Base.tensors + self.tensors))()
        self.address = ctypes.addressof(self.bases)
        self.bases[Base.scratch] = address_of(self._scratch)
        self.bases[Base.zeros] = address_of(_ZEROS)
        self.bases[Base.arena] = address_of(self._arena)


class Reserves:
    """The memory that a program keeps from call to call, for all its segments and variants."""

    def __init__(self) -> None:
        self.workspaces: list[Workspace] = []
        self._spares: deque[Array] = deque(maxlen=_MOST_SPARES)

    def maker(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Callable[[], Array]:
        """Return the quickest way to make results of this form."""
        size = math.prod(shape) * dtype.itemsize
        if _HUGE_PAGE <= size < 1 << 62:
            return partial(self._lend, size, shape, dtype)
        return partial(np.empty if 0 <= size < _LEAST_ALIGNED else empty, shape, dtype)

    def _lend(self, size: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        """Fresh pages must be faulted in and cleared, so use those of a result that has died."""
        block = self._spare(size)
        # An array made from a memoryview is the base of all its views, so it dies last.
        loan = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(loan, _give_back, weakref.ref(self._spares), block)
        return loan.view(dtype).reshape(shape)

    def _spare(self, size: int) -> Array:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._spares)):
                block = self._spares.pop()
                if size <= len(block) <= 2 * size:
                    return block
                self._spares.appendleft(block)
        self._spares.clear()
        return pages(size + -size % _HUGE_PAGE)


def _give_back(home: weakref.ref[deque[Array]], block: Array) -> None:
    if (spares := home()) is not None:
        spares.append(block)
