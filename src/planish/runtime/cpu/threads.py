"""The process's one pool of native threads. `codegen/pool.py` writes their code."""

from __future__ import annotations

import ctypes
import mmap
import os

from planish.executable.cpu import abi
from planish.executable.cpu.abi import (
    LINE,
    MOST_THREADS,
    NUMBER,
    POOL_BYTES,
    SCRATCH,
    SEATS,
    SEMAPHORE,
)
from planish.executable.cpu.code import Image
from planish.runtime.cpu.loader import LoadedImage
from planish.system.forks import no_fork


class _Pool:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.aligned_alloc.restype = ctypes.c_void_p
        self.address = self._allocate(POOL_BYTES)
        self._worker: LoadedImage | None = None
        self.clear()

    def clear(self) -> None:
        self.threads = 1
        ctypes.memset(self.address, 0, POOL_BYTES)

    def _allocate(self, size: int) -> int:
        """Return memory that is never freed, as the threads never end."""
        address = self._libc.aligned_alloc(ctypes.c_size_t(mmap.PAGESIZE), ctypes.c_size_t(size))
        if not address:
            raise MemoryError(f"no room for {size} bytes")
        return int(address)

    def grow(self, threads: int, worker: Image) -> int:
        """Start threads that run `worker`; return how many a call can have, with its own."""
        with no_fork:
            self._worker = self._worker or LoadedImage(worker)
            while self.threads < min(threads, MOST_THREADS) and self._start(self._worker.address):
                self.threads += 1
        return min(threads, self.threads)

    def _start(self, worker: int) -> bool:
        address = self.address + (SEATS + self.threads * LINE) * 8
        seat = (ctypes.c_int64 * LINE).from_address(address)
        seat[NUMBER] = self.threads
        seat[SCRATCH] = seat[SCRATCH] or self._allocate(abi.SCRATCH_BYTES)
        self._libc.sem_init(ctypes.c_void_p(address + SEMAPHORE * 8), 0, 0)
        handle, start, argument = map(ctypes.c_void_p, (None, worker, address))
        return not self._libc.pthread_create(ctypes.byref(handle), None, start, argument)


POOL = _Pool()
# A forked child has none of the threads.
os.register_at_fork(after_in_child=POOL.clear)
