"""Runs a compiled segment: lays out its launches for a shape, then makes one native call."""

from __future__ import annotations

import copy
import ctypes
import time
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from planish.errors import DeviceError, ExecutionError
from planish.executable.cpu.abi import Base, Entry
from planish.executable.cpu.code import CpuCode
from planish.ir import dims
from planish.ir.control import Loop
from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Fault, Value
from planish.ir.graph import Segment
from planish.ir.terms import variables_of
from planish.runtime.cpu import kv_cache, loops, memory
from planish.runtime.cpu.entries import FAULT_TAG_STEP, Entries
from planish.runtime.cpu.linker import link
from planish.runtime.cpu.memory import Reserves, Workspace, address_of
from planish.runtime.cpu.threads import POOL

_RUN = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)
_MOST_CALLS = 64
_FAULT, _TENSORS = int(Base.fault), int(Base.tensors)


class Loaded(NamedTuple):
    segment: Segment
    plan: CpuCode
    threads: int
    reserves: Reserves


class _Forms(NamedTuple):
    """The distinct shapes and types of a segment's results, and which of them each one has."""

    distinct: Sequence[tuple[Shape, DType]]
    numbers: Sequence[int]

    @staticmethod
    def of(results: Sequence[Value]) -> _Forms:
        found: dict[tuple[Shape, DType], int] = {}
        numbers = [found.setdefault((x.shape, x.dtype), len(found)) for x in results]
        return _Forms(list(found), numbers)


class _BoundSegment:
    def __init__(self, code: Loaded, weights: Mapping[Value, Array]) -> None:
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
        self._caches = code.plan.caches
        self.donatable = [past for group in self._caches for past, _ in group.pairs]
        self._symbols = [*code.segment.symbols, *(s for x in self._caches for s in x.symbols)]
        self._calls: dict[tuple[int, ...], _Call] = {}
        self._entries: Entries | None = None
        self._forms = _Forms.of(code.segment.results)

    def __call__(self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int]) -> list[Array]:
        sizes = kv_cache.when_copied(self._caches, sizes) if self._caches else sizes
        return self._call(sizes).run(self._inputs(tensors))

    def in_place(
        self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int], donated: Set[Value]
    ) -> list[Array]:
        sizes = kv_cache.when_copied(self._caches, sizes)
        placed: dict[Value, Array] = {}
        for group in self._caches:
            if moved := kv_cache.in_place(group, tensors, donated, sizes):
                placed |= moved | {present: moved[past] for past, present in group.pairs}
        inputs = [placed[v] if v in placed else np.asarray(tensors[v], order="C") for v in self.fed]
        return self._call(sizes).run(inputs, placed)

    def looped(
        self, loop: Loop, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int]
    ) -> list[Array] | None:
        if self._caches or not loops.is_steady(loop, self._segment, sizes):
            return None
        call, entries = self._call({**sizes, loop.index: 0}), self._entries
        assert entries is not None
        is_arena_fixed = loop.index not in variables_of(self._segment.arena_bytes)
        if not (is_arena_fixed and entries.only_passes(loop.index)):
            return None

        def run_trips(buffers: Mapping[Value, Array], changes: loops.Changes) -> None:
            fed = [
                np.asarray((buffers if x in buffers else tensors)[x], order="C") for x in self.fed
            ]
            call.repeated(entries.repeated(call.table, changes)).run(fed, buffers)

        return loops.run(loop, tensors, sizes, run_trips)

    def time_nodes(self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int]) -> list[float]:
        seconds = [0.0] * len(self._segment.nodes)
        call = self._new_call(kv_cache.when_copied(self._caches, sizes))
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
        key = tuple([sizes[symbol] for symbol in self._symbols])
        call = self._calls.get(key)
        if call is None:
            if len(self._calls) >= _MOST_CALLS:
                self._calls = {}
            call = self._calls[key] = self._new_call(sizes)
        return call

    def _new_call(self, sizes: Mapping[Symbol, int]) -> _Call:
        if not self._code.plan.target.runs_here:
            raise DeviceError(f"this machine cannot run code for {self._code.plan.target}")
        if self._entries is None:
            self._entries = Entries(self._code.plan, self._code.threads, self._places, link, sizes)
        return _Call(self._code, self._weights, self._forms, self._entries.for_sizes(sizes), sizes)


class _Call:
    """Everything about a call that its sizes decide. For a tiny model, `run` is most of a run."""

    def __init__(
        self,
        code: Loaded,
        weights: Mapping[Value, Array],
        forms: _Forms,
        entries: Array,
        sizes: Mapping[Symbol, int],
    ) -> None:
        segment, size = code.segment, partial(dims.evaluate, sizes=sizes)
        self.native: Callable[..., None] = _RUN(link(code.plan.runner))
        self._kept, self.table, self._steps = weights, entries, code.plan.steps
        self._entries, self._count = address_of(entries), len(self._steps)
        self._threads, self._worker = code.threads, link(code.plan.worker)
        self._workspaces, self._arena_bytes = code.reserves.workspaces, size(segment.arena_bytes)
        self._tensors = len(segment.inputs) - len(weights) + len(segment.results)
        self._results = segment.results
        made = [(tuple(map(size, shape)), dtype.numpy) for shape, dtype in forms.distinct]
        makers = [code.reserves.maker(*form) for form in made]
        self._makers = [makers[number] for number in forms.numbers]
        if segment.prepares:  # It runs once, so its arena is not kept.
            self._workspaces = []
            self._makers = [x.view for x in memory.end_to_end([made[n] for n in forms.numbers])]

    def repeated(self, tables: Array) -> _Call:
        """Return a call that goes through each row of `tables` in place of its own."""
        call = copy.copy(self)
        call.table, call._entries = tables, address_of(tables)
        call._count *= len(tables)
        return call

    def run(
        self, inputs: Sequence[Array], placed: Mapping[Value, Array] | None = None
    ) -> list[Array]:
        """`placed` has the results that already have their memory."""
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = Workspace()
        if workspace.arena_bytes < self._arena_bytes or workspace.tensors < self._tensors:
            workspace.reserve(self._arena_bytes, self._tensors)
        if placed:
            pairs = zip(self._results, self._makers, strict=True)
            results = [placed[value] if value in placed else make() for value, make in pairs]
        else:
            results = [make() for make in self._makers]
        bases = workspace.bases
        for number, array in enumerate((*inputs, *results), _TENSORS):
            bases[number] = address_of(array)
        threads = self._threads
        if threads > POOL.threads:
            threads = POOL.grow(threads, self._worker)
        self.native(POOL.address, self._entries, self._count, workspace.address, threads)
        if fault := bases[_FAULT]:  # The workspace is dropped, and its fault with it.
            step, kind = divmod(fault, FAULT_TAG_STEP)
            raise ExecutionError(Fault(kind).describe(self._steps[step].origins))
        self._workspaces.append(workspace)
        return results
