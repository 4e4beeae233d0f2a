"""Tells a CUDA graph where each call's inputs and results are, without a call to the driver.

The host writes their addresses to a ring of slots in pinned memory. The graph's first kernel reads
the next slot, and two more copy the inputs in and the results out.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

import torch

from planish.executable.gpu.candidates import Routine
from planish.executable.gpu.code import GpuCode
from planish.runtime.gpu.hardware import Hardware, Work

SLOTS = 128
"""The host can be half as many calls ahead of the GPU before it waits."""
_JOB_WORDS = 3
_PROGRAMS_PER_PROCESSOR = 8


class Mailbox:
    """A job is a source, a target and a count of bytes. The calls must run one after another."""

    def __init__(self, code: GpuCode, hardware: Hardware, most_jobs: int) -> None:
        self._receive, self._copy = (
            hardware.load(Routine(x, 1, (), ()), code.images[x])
            for x in (code.transfers.receive, code.transfers.copy)
        )
        self._step_bytes, self._processors = code.transfers.STEP_BYTES, code.target.processors
        self._slot_words = _JOB_WORDS * most_jobs
        self._slots = hardware.words_on_host(SLOTS * self._slot_words, torch.int64)
        self._on_host = self._slots.numpy().data
        hardware.outlive(self, self._slots)
        self.memory = torch.zeros(self._slot_words + 1, dtype=torch.int64, device=hardware.place)
        self._table, self._counter = self.memory[:-1], self.memory[-1:]
        self._next: int | None = 0
        """None if a call was interrupted, so that only the GPU knows."""
        self._half_ring = hardware.timeline()

    def receive(self) -> None:
        """Launch what must come first in each graph."""
        self._receive(1, [self._slots, self._table, self._counter], [SLOTS, self._slot_words])

    def copy(self, first: int, most_bytes: Sequence[int]) -> None:
        """Launch some of the jobs."""
        if any(most_bytes):
            enough = max(_PROGRAMS_PER_PROCESSOR // len(most_bytes), 1) * self._processors
            each = min(-(-max(most_bytes) // self._step_bytes), enough)
            self._copy(each * len(most_bytes), [self._table], [first, each])

    def send(self, jobs: Sequence[int], replay: Work) -> None:
        slot, self._next = self._next, None
        if slot is None:
            slot = int(self._counter)
        if slot % (SLOTS // 2) == 0:
            self._half_ring.wait()
            self._half_ring.follow(())
            self._half_ring.mark()
        struct.pack_into(f"{len(jobs)}q", self._on_host, 8 * slot * self._slot_words, *jobs)
        replay()
        self._next = (slot + 1) % SLOTS
