"""Runs a compiled segment: lays out its launches for a shape, then makes one native call."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from planish.backends.cpu import memory
from planish.backends.cpu.abi import Base, Entry
from planish.backends.cpu.linker import link
from planish.backends.cpu.memory import Reserves, Workspace, address_of
from planish.backends.cpu.plan import Plan
from planish.backends.cpu.threads import POOL
from planish.backends.device import Runner
from planish.errors import DeviceError, ExecutionError
from planish.ir import dims
from planish.ir.dims import Dim, Symbol
from planish.ir.dtypes import Array
from planish.ir.expr import Fault, Value
from planish.ir.graph import Segment

_RUN = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)
_MOST_CALLS = 64
_FAULT_TAG_STEP = 16
_FAULT, _TENSORS = int(Base.fault), int(Base.tensors)


class CpuCode(NamedTuple):
    segment: Segment
    plan: Plan
    threads: int
    reserves: Reserves
    sources: Sequence[str] = ()
    """That of each step. A saved file has none."""

    def bind(self, weights: Mapping[Value, Any]) -> Runner:
        return _BoundSegment(self, weights)

    def listing(self) -> Sequence[str]:
        listings = [""] * len(self.segment.nodes)
        for step, source in zip(self.plan.steps, self.sources, strict=True):
            listings[step.node] += source
        return listings


def lay_out(
    code: CpuCode,
    places: Mapping[Value, tuple[int, Dim]],
    sizes: Mapping[Symbol, int],
    locate: Callable[[bytes], int],
) -> Array:
    """Return the entries of all launches. `places` has each value's base and offset."""
    size = cache(partial(dims.evaluate, sizes=sizes))
    words: list[int] = []
    for number, step in enumerate(code.plan.steps):
        units, tasks, settings = step.work.partition(size, code.threads)
        arguments = [size(word) for value in step.values for word in places[value]]
        if max(units, *arguments) >= 1 << 62:
            raise MemoryError("a tensor is too large to address")
        arguments += [*map(size, step.sizes), *settings]
        head = {
            Entry.length: Entry.arguments + len(arguments),
            Entry.function: locate(step.function),
            Entry.units: units,
            Entry.tasks: tasks,
            Entry.fault_tag: number * _FAULT_TAG_STEP,
            Entry.helper: locate(step.helper) if step.helper else 0,
        }
        words += [*(head[field] for field in sorted(head)), *arguments]
    return np.array(words, np.int64)


class _BoundSegment:
    def __init__(self, code: CpuCode, weights: Mapping[Value, Array]) -> None:
        self._code, self._segment = code, code.segment
        self._weights = {value: weights[value] for value in code.segment.inputs if value in weights}
        self.fed = [value for value in code.segment.inputs if value not in weights]
        self._places: dict[Value, tuple[int, Dim]] = {
            **{value: (Base.arena, offset) for value, offset in code.segment.offsets.items()},
            **{value: (Base.absolute, address_of(x)) for value, x in self._weights.items()},
            **{
                value: (number, 0)
                for number, value in enumerate([*self.fed, *code.segment.results], Base.tensors)
            },
        }
        self._calls: dict[tuple[int, ...], _Call] = {}

    def __call__(self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int]) -> list[Array]:
        return self._call(sizes).run(self._inputs(tensors))

    def for_sizes(self, sizes: Mapping[Symbol, int]) -> Callable[[Sequence[Array]], list[Array]]:
        return self._call(sizes).run

    def time_nodes(self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int]) -> list[float]:
        seconds = [0.0] * len(self._segment.nodes)
        call = self._new_call(sizes)
        native = call.native

        def run_singly(pool: int, entry: int, _: int, bases: int, threads: int) -> None:
            for step in self._code.plan.steps:
                start = time.perf_counter()
                native(pool, entry, 1, bases, threads)
                seconds[step.node] += time.perf_counter() - start
                entry += 8 * ctypes.c_int64.from_address(entry + 8 * Entry.length).value

        call.native = run_singly
        call.run(self._inputs(tensors))
        return seconds

    def _inputs(self, tensors: Mapping[Value, Any]) -> list[Array]:
        return [np.asarray(tensors[value], order="C") for value in self.fed]

    def _call(self, sizes: Mapping[Symbol, int]) -> _Call:
        key = tuple([sizes[symbol] for symbol in self._segment.symbols])
        call = self._calls.get(key)
        if call is None:
            if len(self._calls) >= _MOST_CALLS:
                self._calls = {}
            call = self._calls[key] = self._new_call(sizes)
        return call

    def _new_call(self, sizes: Mapping[Symbol, int]) -> _Call:
        if not self._code.plan.target.runs_here:
            raise DeviceError(f"this machine cannot run code for {self._code.plan.target}")
        entries = lay_out(self._code, self._places, sizes, link)
        return _Call(self._code, self._weights, entries, sizes)


class _Call:
    """Everything about a call that its sizes decide. For a tiny model, `run` is most of a run."""

    def __init__(
        self,
        code: CpuCode,
        weights: Mapping[Value, Array],
        entries: Array,
        sizes: Mapping[Symbol, int],
    ) -> None:
        segment, size = code.segment, partial(dims.evaluate, sizes=sizes)
        self.native: Callable[..., None] = _RUN(link(code.plan.runner))
        self._kept = weights, entries
        self._entries, self._steps = address_of(entries), code.plan.steps
        self._threads, self._worker = code.threads, link(code.plan.worker)
        self._workspaces, self._arena_bytes = code.reserves.workspaces, size(segment.arena_bytes)
        self._tensors = len(segment.inputs) - len(weights) + len(segment.results)
        forms = [(tuple(map(size, value.shape)), value.dtype.numpy) for value in segment.results]
        self._makers = [code.reserves.maker(*form) for form in forms]
        if segment.prepares:  # It runs once, so its arena is not kept.
            self._workspaces = []
            self._makers = [array.view for array in memory.end_to_end(forms)]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = Workspace()
        if workspace.arena_bytes < self._arena_bytes or workspace.tensors < self._tensors:
            workspace.reserve(self._arena_bytes, self._tensors)
        bases, results = workspace.bases, [make() for make in self._makers]
        for number, array in enumerate((*inputs, *results), _TENSORS):
            bases[number] = address_of(array)
        threads = self._threads
        if threads > POOL.threads:
            threads = POOL.grow(threads, self._worker)
        self.native(POOL.address, self._entries, len(self._steps), workspace.address, threads)
        if fault := bases[_FAULT]:  # The workspace is dropped, and its fault with it.
            step, kind = divmod(fault, _FAULT_TAG_STEP)
            raise ExecutionError(Fault(kind).describe(self._steps[step].origins))
        self._workspaces.append(workspace)
        return results
