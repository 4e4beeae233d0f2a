"""Runs a compiled segment: asks its entry function for the shapes, allocates, and launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from planish.executable.cpu.abi import Base, Header
from planish.executable.cpu.code import CpuCode
from planish.ir.control import Loop
from planish.ir.dtypes import Array
from planish.ir.graph import Segment
from planish.ir.terms import variables_of
from planish.runtime.cpu import loops, memory
from planish.runtime.cpu.launcher import Launcher, LoadedSegment
from planish.runtime.cpu.memory import Allocator, address_of
from planish.runtime.device import Sizes, Tensors
from planish.runtime.state import when_copied
from planish.system.host import host

_REMEMBERED_SIZES = 64

_dense = partial(np.asarray, order="C")


class SegmentRunner:
    def __init__(
        self, segment: Segment, code: CpuCode, weights: Tensors, threads: int, allocator: Allocator
    ) -> None:
        self._segment, self._code, self._threads = segment, code, threads
        # Weights are prepared once, so the memory for that is not kept.
        self._allocator = Allocator() if segment.prepares else allocator
        self._weights = {value: weights[value] for value in segment.inputs if value in weights}
        self._fed = [value for value in segment.inputs if value not in weights]

    def __call__(self, tensors: Tensors, sizes: Sizes) -> list[Array]:
        launcher, inputs = self._launcher(sizes), [_dense(tensors[x]) for x in self._fed]
        if self._segment.prepares:
            forms = [*zip(launcher.shapes, self._loaded.dtypes, strict=True)]
            return launcher.run(inputs, memory.end_to_end(forms))
        return launcher.run(inputs)

    def for_sizes(self, sizes: Sizes) -> Callable[[Sequence[Any]], list[Array]]:
        if self._segment.states:
            return self._launcher(sizes).run
        values = map(sizes.__getitem__, self._code.symbols)
        return Launcher(self._loaded, self._allocator, *values).run  # The caller remembers it.

    def in_place(self, sizes: Sizes, buffers: Tensors) -> Callable[[Tensors], list[Array]]:
        return partial(self._in_place, sizes, buffers)

    def _in_place(self, sizes: Sizes, buffers: Tensors, tensors: Tensors) -> list[Array]:
        launcher = self._launchers(*[sizes[symbol] for symbol in self._code.symbols])
        forms = zip(self._segment.results, launcher.shapes, self._loaded.dtypes, strict=True)
        inputs = [buffers[x] if x in buffers else _dense(tensors[x]) for x in self._fed]
        empty = self._allocator.empty
        results = [buffers[x] if x in buffers else empty(shape, dtype) for x, shape, dtype in forms]
        return launcher.run(inputs, results)

    def looped(self, loop: Loop, tensors: Tensors, sizes: Sizes) -> list[Array] | None:
        segment, symbols = self._segment, self._code.symbols
        is_arena_fixed = loop.index not in variables_of(segment.arena_bytes)
        if not (is_arena_fixed and loops.is_steady(loop, segment, sizes)):
            return None
        trips, loaded = loops.Trips(loop, tensors, sizes), self._loaded
        values, first_base = [*self._fed, *segment.results], 1 + len(symbols)
        arrays = [trips.buffers[x] if x in trips.buffers else _dense(tensors[x]) for x in values]
        header = loaded.header.copy()
        header[Header.handles] = 0

        def run_trips(_header: int, frame: int, _trips: int, memory_for_values: int) -> None:
            """Each trip's frame is the first one's, but for its index and some addresses."""
            first = memory.words_at(frame, header[Header.frame_words])
            first[first_base + Base.arena] = memory.address_of_handle(
                first[first_base + Base.arena]
            )
            first[first_base + Base.tensors :] = [*map(address_of, arrays)]
            for indices, offsets in trips.batches():
                frames = np.tile(first, (len(indices), 1))
                if loop.index in symbols:
                    frames[:, 1 + symbols.index(loop.index)] = indices
                for column, value in enumerate(values, first_base + Base.tensors):
                    frames[:, column] += offsets.get(value, 0)
                loaded.run(address_of(header), address_of(frames), len(frames), memory_for_values)
                for fault in filter(None, frames[:, first_base + Base.fault].tolist()):
                    raise loaded.error(fault)

        self._launcher({**sizes, loop.index: 0}).run(arrays, [], run_trips)
        return trips.results()

    def time_nodes(self, tensors: Tensors, sizes: Sizes) -> list[float]:
        launches, header = self._code.launches, self._loaded.header.copy()
        clock = np.zeros((len(launches) + 1, 2), np.int64)
        header[Header.clock] = address_of(clock)

        def run_timed(_header: int, *arguments: int) -> None:
            self._loaded.run(address_of(header), *arguments)

        self._launcher(sizes).run([_dense(tensors[x]) for x in self._fed], None, run_timed)
        seconds = [0.0] * len(self._segment.nodes)
        for launch, taken in zip(
            launches, np.diff(clock, axis=0) @ host.clock_units(), strict=True
        ):
            for node in launch.nodes:
                seconds[node] += float(taken) / len(launch.nodes)
        return seconds

    def _launcher(self, sizes: Sizes) -> Launcher:
        if self._segment.states:
            sizes = when_copied(self._segment.states, sizes)
        return self._launchers(*[sizes[symbol] for symbol in self._code.symbols])

    @cached_property
    def _loaded(self) -> LoadedSegment:
        """Load the code on the first call, since code for another processor is only saved."""
        return LoadedSegment(self._segment, self._code, self._weights, self._threads)

    @cached_property
    def _launchers(self) -> Callable[..., Launcher]:
        return lru_cache(_REMEMBERED_SIZES)(partial(Launcher, self._loaded, self._allocator))
