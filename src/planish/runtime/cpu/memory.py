"""Allocates aligned host memory, and keeps it from call to call for a while."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import math
import mmap
import os
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from planish.executable.cpu import abi
from planish.executable.cpu.abi import CACHE_LINE
from planish.ir.dtypes import Array

_HUGE_PAGE = 2 << 20
LEAST_ALIGNED = 1 << 14
_MOST_SPARES = 8
_LARGEST_KEPT_ARENA = 16 << 20
_SPARE_SECONDS = 3
"""A spare block that no call has wanted for so long goes back to the system."""

_BYTE = np.dtype(np.uint8)
_word_at = ctypes.c_int64.from_address
DATA_FIELD = object.__basicsize__


def address_of(array: Array) -> int:
    """Read the field that NumPy's C interface does, which is much quicker than `array.ctypes`."""
    return address_of_handle(id(array))


def address_of_handle(handle: int) -> int:
    return _word_at(int(handle) + DATA_FIELD).value


def words_at(address: int, count: int) -> Array:
    """Return a copy."""
    return np.frombuffer(ctypes.string_at(address, 8 * int(count)), np.int64).copy()


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Like NumPy's, but no vector of a large array straddles two cache lines."""
    size = math.prod(shape) * dtype.itemsize
    if size < 0 or size >= 1 << 62:
        raise MemoryError(f"a tensor of shape {list(shape)} cannot be made")
    if size < LEAST_ALIGNED:
        return np.empty(shape, dtype)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % CACHE_LINE)


def pages(size: int) -> Array:
    """Return zeroed bytes of their own mapping, in huge pages where the system has them."""
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size} bytes") from None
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
ZEROS = address_of(_ZEROS)


class Workspace:
    """The small, lasting memory of one call at a time."""

    def __init__(self) -> None:
        self._scratch = empty([abi.SCRATCH_BYTES], _BYTE)
        self.scratch = address_of(self._scratch)
        self.arena, self.arena_bytes = _ZEROS[:0], 0
        self.resize(0)

    def resize(self, size: int) -> None:
        """Make space for a frame, the entry function's values and the table of launches."""
        self.words = (ctypes.c_int64 * (1 << (size // 8).bit_length()))()
        self.address, self.size = ctypes.addressof(self.words), ctypes.sizeof(self.words)


class Allocator:
    """The memory of one program, for all its segments and variants."""

    def __init__(self) -> None:
        self.workspaces: list[Workspace] = []
        self._results, self._arenas = _Spares(most_waste=2), _Spares(most_waste=4)

    def arena(self, workspace: Workspace, size: int) -> Array:
        """Return one that is larger than the workspace's own."""
        if size > _LARGEST_KEPT_ARENA:
            return self._arenas.lend(size)
        workspace.arena_bytes = max(size, min(2 * workspace.arena_bytes, _LARGEST_KEPT_ARENA))
        workspace.arena = pages(workspace.arena_bytes)
        return workspace.arena

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        """Return a result. A large one takes the memory of an earlier one that has gone."""
        size = math.prod(shape) * dtype.itemsize
        if _HUGE_PAGE <= size < 1 << 62:
            return self._results.lend(size).view(dtype).reshape(shape)
        return empty(shape, dtype)


class _Spares:
    """Large blocks that are out of use. Fresh pages would have to be faulted in and cleared."""

    def __init__(self, most_waste: int) -> None:
        self._most_waste = most_waste
        self._blocks: deque[tuple[float, Array]] = deque(maxlen=_MOST_SPARES)
        """Each with the time at which it came back."""
        self._swept_by: int | None = None
        """The process whose thread is expiring them."""

    def lend(self, size: int) -> Array:
        """Return bytes, whose block comes back once they and all their views have gone."""
        block = self._take(size)
        # An array made from a memoryview is the base of all its views, so it dies last.
        loan = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(loan, _give_back, weakref.ref(self), block).atexit = False
        return loan

    def _take(self, size: int) -> Array:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._blocks)):
                spare = self._blocks.pop()
                if size <= len(spare[1]) <= self._most_waste * size:
                    return spare[1]
                self._blocks.appendleft(spare)
        self._blocks.clear()
        return pages(size + -size % _HUGE_PAGE)

    def expire(self) -> bool:
        """Drop the old blocks, and tell whether to look again later."""
        with contextlib.suppress(IndexError):
            for _ in range(len(self._blocks)):
                spare = self._blocks.popleft()
                if time.monotonic() - spare[0] < _SPARE_SECONDS:
                    self._blocks.append(spare)
        self._swept_by = None
        if self._blocks:
            self._swept_by = os.getpid()
        return self._swept_by is not None


def _give_back(home: weakref.ref[_Spares], block: Array) -> None:
    if (spares := home()) is not None:
        spares._blocks.append((time.monotonic(), block))
        if spares._swept_by != os.getpid():
            spares._swept_by = os.getpid()
            # This may run inside the collector, where the locks of `threading` are not safe.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(_sweep, (home,))


def _sweep(home: weakref.ref[_Spares]) -> None:
    while (spares := home()) is not None and spares.expire():
        del spares
        time.sleep(_SPARE_SECONDS / 4)
