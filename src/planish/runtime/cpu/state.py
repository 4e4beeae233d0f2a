"""The CPU's memory as `runtime/state.py` needs it: NumPy arrays, and blocks that are mappings."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from planish.ir.dtypes import Array
from planish.runtime.cpu.memory import address_of


class _Block(mmap.mmap):
    """An anonymous mapping, whose pages take no memory until they are written."""


class HostMemory:
    def holds(self, x: Any) -> bool:
        return isinstance(x, np.ndarray)

    def span(self, x: Any) -> tuple[int, int] | None:
        is_dense = isinstance(x, np.ndarray) and x.flags.c_contiguous
        return (address_of(x) if x.size else 0, x.nbytes) if is_dense else None

    def is_writable(self, x: Array) -> bool:
        return x.flags.writeable

    def dense(self, x: Any) -> Any:
        return np.asarray(x, order="C") if isinstance(x, np.ndarray) else x

    def copy(self, x: Array) -> Array:
        return x.copy()

    def reserve(self, count: int) -> _Block:
        try:
            return _Block(-1, max(count, 1), access=mmap.ACCESS_COPY)
        except (OSError, OverflowError):
            raise MemoryError(f"cannot reserve {count} bytes") from None

    def block_of(self, x: Array) -> _Block | None:
        owner = x.base.base if isinstance(x.base, np.ndarray) else x.base
        return owner if isinstance(owner, _Block) else None

    def viewed(self, block: _Block, dtype: Any, shape: Sequence[int]) -> Array:
        return np.ndarray(shape, dtype, block)
