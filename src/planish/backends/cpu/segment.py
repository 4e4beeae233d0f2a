"""Runs a compiled segment: lays out its launches for a shape, then makes one native call."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from planish.backends.cpu import abi, memory
from planish.backends.cpu.abi import Base, Entry
from planish.backends.cpu.frame import Generated
from planish.backends.cpu.pool import process_pool
from planish.backends.device import Runner
from planish.backends.kernel import Launch
from planish.errors import ExecutionError
from planish.ir import dims
from planish.ir.dims import Dim, Symbol
from planish.ir.dtypes import Array
from planish.ir.expr import Fault, Value
from planish.ir.graph import Segment

_RUN = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
_MOST_LAYOUTS = 64
_FAULT_TAG_STEP = 16
_ZEROS = memory.pages(abi.ZERO_BYTES)


@dataclass(frozen=True)
class Step:
    launch: Launch
    generated: Generated
    function: int
    helper: int


@dataclass(frozen=True)
class CpuCode:
    segment: Segment
    steps: Sequence[Step]
    threads: int
    runner: int
    worker: int

    def bind(self, weights: Mapping[Value, Any]) -> Runner:
        return _BoundSegment(self, weights)

    def listing(self) -> Sequence[str]:
        sources: dict[object, str] = dict.fromkeys(self.segment.nodes, "")
        for step in self.steps:
            sources[step.launch.node] += step.generated.source
        return list(sources.values())


@dataclass(frozen=True)
class _Layout:
    """Everything about a call that its sizes decide."""

    entries: Array
    address: int
    arena_bytes: int
    results: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]


class _Workspace:
    """The memory of one call at a time."""

    def __init__(self, tensors: int) -> None:
        self.bases = (ctypes.c_int64 * (Base.tensors + tensors))()
        self.address = ctypes.addressof(self.bases)
        self._scratch = memory.empty([abi.SCRATCH_BYTES], np.dtype(np.uint8))
        self._arena = self._scratch[:0]
        self.bases[Base.scratch] = memory.address_of(self._scratch)
        self.bases[Base.zeros] = memory.address_of(_ZEROS)

    def reserve(self, arena_bytes: int) -> None:
        if arena_bytes > len(self._arena):
            self._arena = memory.pages(arena_bytes)
            self.bases[Base.arena] = memory.address_of(self._arena)


class _BoundSegment:
    def __init__(self, code: CpuCode, weights: Mapping[Value, Array]) -> None:
        self._code, self._segment = code, code.segment
        self._weights = {value: weights[value] for value in code.segment.inputs if value in weights}
        self._inputs = [value for value in code.segment.inputs if value not in weights]
        self._places: dict[Value, tuple[int, Dim]] = {
            **{value: (Base.arena, offset) for value, offset in code.segment.offsets.items()},
            **{value: (Base.absolute, memory.address_of(x)) for value, x in self._weights.items()},
            **{
                value: (number, 0)
                for number, value in enumerate([*self._inputs, *code.segment.results], Base.tensors)
            },
        }
        self._layouts: dict[tuple[int, ...], _Layout] = {}
        self._idle: list[_Workspace] = []
        self._run = _RUN(code.runner)

    def __call__(self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int]) -> list[Array]:
        return self._call(tensors, sizes, self._run)

    def time_nodes(self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int]) -> list[float]:
        seconds: dict[object, float] = dict.fromkeys(self._segment.nodes, 0.0)

        def run_singly(pool: int, entry: int, _: int, bases: int, threads: int) -> None:
            for step in self._code.steps:
                start = time.perf_counter()
                self._run(pool, entry, 1, bases, threads)
                seconds[step.launch.node] += time.perf_counter() - start
                entry += 8 * ctypes.c_int64.from_address(entry + 8 * Entry.length).value

        self._call(tensors, sizes, run_singly)
        return list(seconds.values())

    def _call(
        self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int], run: Callable[..., None]
    ) -> list[Array]:
        key = tuple([sizes[symbol] for symbol in self._segment.symbols])
        layout = self._layouts.get(key)
        if layout is None:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts = {}
            layout = self._layouts[key] = self._lay_out(sizes)
        results = self._allocate(layout)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(len(self._inputs) + len(results))
        workspace.reserve(layout.arena_bytes)
        bases, pool, code = workspace.bases, process_pool(), self._code
        arrays = [np.asarray(tensors[value], order="C") for value in self._inputs]
        bases[Base.tensors :] = [*map(memory.address_of, arrays + results)]
        threads = pool.grow(code.threads, code.worker)
        run(pool.address, layout.address, len(code.steps), workspace.address, threads)
        fault, bases[Base.fault] = bases[Base.fault], 0
        self._idle.append(workspace)
        if fault:
            step, kind = divmod(fault, _FAULT_TAG_STEP)
            raise ExecutionError(Fault(kind).describe(code.steps[step].launch.node.origins))
        return results

    def _allocate(self, layout: _Layout) -> list[Array]:
        if not self._segment.prepares:
            return [memory.empty(shape, dtype) for shape, dtype in layout.results]
        # Weights lie end to end in the order of use, so prefetching runs on into the next one.
        sizes = [int(np.prod(shape)) * dtype.itemsize for shape, dtype in layout.results]
        starts = np.cumsum([0, *(-(-size // 64) * 64 for size in sizes)])
        block = memory.pages(int(starts[-1]))
        return [
            block[start : start + size].view(dtype).reshape(shape)
            for start, size, (shape, dtype) in zip(starts, sizes, layout.results, strict=False)
        ]

    def _lay_out(self, sizes: Mapping[Symbol, int]) -> _Layout:
        size = cache(partial(dims.evaluate, sizes=sizes))
        words: list[int] = []
        for number, step in enumerate(self._code.steps):
            kernel = step.launch.kernel
            units, tasks, settings = step.generated.work.partition(size, self._code.threads)
            arguments = [size(word) for value in step.launch.values for word in self._places[value]]
            if max(units, *arguments) >= 1 << 62:
                raise MemoryError("a tensor is too large to address")
            arguments += [*map(size, kernel.symbols), *settings]
            head = {
                Entry.length: Entry.arguments + len(arguments),
                Entry.function: step.function,
                Entry.units: units,
                Entry.tasks: tasks,
                Entry.fault_tag: number * _FAULT_TAG_STEP,
                Entry.helper: step.helper,
            }
            words += [*(head[field] for field in sorted(head)), *arguments]
        entries = np.array(words, np.int64)
        results = [(tuple(map(size, v.shape)), v.dtype.numpy) for v in self._segment.results]
        return _Layout(
            entries, memory.address_of(entries), size(self._segment.arena_bytes), results
        )
