"""A CPU on which a stray access is a crash."""

from dataclasses import replace
from functools import partial

import numpy as np
from support.built import beside_guard_pages

from planish.backends.cpu.backend import CpuBackend
from planish.ir.graph import Sort
from planish.runtime.cpu.device import CpuDevice
from planish.runtime.cpu.memory import Allocator
from planish.runtime.cpu.segment import SegmentRunner


class GuardedDevice(CpuDevice):
    """Runs each segment as usual, and then with every buffer, inner ones too, at the start and at
    the end of pages of its own. The three must agree to the bit."""

    def load(self, segment, code, weights):
        return partial(self._run, segment, super().load(segment, code, weights), weights)

    def _run(self, segment, usual, weights, tensors, sizes):
        results = usual(tensors, sizes)
        tensors = {**weights, **tensors}
        every = tuple(node.output for node in segment.nodes)
        apart = replace(segment, results=every, prepares=False, offsets={}, arena_bytes=0)
        partly_written = {n.output for n in segment.nodes if isinstance(n, Sort) and n.needed}
        [code] = CpuBackend(self.target).compile([apart])
        for at_end in (False, True):
            given = {v: beside_guard_pages(tensors[v], at_end) for v in segment.inputs}
            runner = SegmentRunner(apart, code, {}, self.threads, _Pages(at_end))
            made = dict(zip(every, runner(given, sizes), strict=True))
            for value, result in zip(segment.results, results, strict=True):
                is_same = value in partly_written or made[value].tobytes() == result.tobytes()
                assert is_same, "it depends on where buffers lie"
        return results


class _Pages(Allocator):
    def __init__(self, at_end):
        super().__init__()
        self.at_end = at_end

    def maker(self, shape, dtype):
        junk = np.full(int(np.prod(shape)) * dtype.itemsize, 0xFF, np.uint8)
        return partial(beside_guard_pages, junk.view(dtype).reshape(shape), self.at_end)
