"""The process's one pool of native threads. `codegen/pool.py` writes their code."""

from __future__ import annotations

import ctypes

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
from planish.system.forks import at_fork, no_fork
from planish.system.host import host


class _Pool:
    def __init__(self) -> None:
        self.address = host.allocate(POOL_BYTES)  # Never freed, as the threads never end.
        self._worker: LoadedImage | None = None
        self.clear()

    def clear(self) -> None:
        self.threads = 1
        ctypes.memset(self.address, 0, POOL_BYTES)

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
        seat[SCRATCH] = seat[SCRATCH] or host.allocate(abi.SCRATCH_BYTES)
        return host.start_thread(worker, address, address + SEMAPHORE * 8)


POOL = _Pool()
# A forked child has none of the threads.
at_fork(after_in_child=POOL.clear)
