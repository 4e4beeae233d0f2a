"""A compiled model."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from planish.errors import ExecutionError, ModelError
from planish.executable.guards import Guards, NeedsExampleError
from planish.executable.signature import Port, Source
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array, DType
from planish.ir.forms import is_on_host
from planish.ir.graph import Graph, Requirement
from planish.ir.interpreter import sizes_of
from planish.ir.requirements import check_requirements
from planish.jit.collector import collector_paused
from planish.jit.feeds import accept, check_shapes, donated_names, overlapping
from planish.jit.overflow import for_survey, survey
from planish.jit.saving import save
from planish.jit.shortcut import Shortcut, likeness, shortcut
from planish.jit.variant import Variant
from planish.numerics.precision import NarrowingOverflowError, Precision
from planish.runtime.device import Device

T = TypeVar("T")

MOST_VARIANTS = 8
_MOST_REMEMBERED_SHAPES = 256
_NONE: Collection[str] = ()


class Passes(Protocol):
    def __call__(self, graph: Graph, *, precision: Precision | None) -> Graph: ...


@dataclass(frozen=True)
class _Match:
    """A variant that suits some input shapes, and what those shapes settle."""

    variant: Variant
    sizes: Mapping[Symbol, int]
    undecided: Sequence[Requirement]


class Program:
    """A compiled model. Get one from `planish.compile` or `planish.load`. It is thread-safe.

    The constructor and the members that start with an underscore are for planish's other modules.
    """

    def __init__(
        self,
        source: Source,
        device: Device,
        optimise: Passes,
        variants: Sequence[Variant] = (),
        precision: Precision | None = None,
    ) -> None:
        self._source = source
        self._device = device
        self._optimise = optimise
        self._precision = precision
        self._variants = tuple(variants)
        self._matches: dict[object, _Match] = {}
        self._shortcuts: dict[object, Shortcut] = {}
        self._compiling: dict[int, threading.Lock] = {}
        """By process, for a forked child must not wait for a thread that it lacks."""
        self._plain_input_count = sum(not port.containers for port in source.inputs)
        """A call with more inputs feeds a container or a weight: shapes do not tell its variant."""
        if variants:
            return
        try:
            with _compiling():
                self._variants = (self._compile(*source.build(None), precision),)
        except NeedsExampleError:
            pass
        except MemoryError as error:
            raise ExecutionError(f"out of memory: {error}") from None

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The `name`, `dtype` and `shape` of each input."""
        return self._source.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The `name`, `dtype` and `shape` of each output."""
        return self._source.outputs

    def run(self, feeds: Mapping[str, Any], donate: Collection[str] = _NONE) -> dict[str, Any]:
        """Return the outputs by name, in the model's order.

        They are NumPy arrays, unless an input was a tensor on the program's GPU. An input named
        in `donate` may be overwritten or grown in place; no other is changed.
        """
        donated = _NONE if donate is _NONE else donated_names(donate, self._source)
        key = None if donated else likeness(feeds)
        try:
            while True:
                known = self._shortcuts.get(key)
                try:
                    return known(feeds) if known else self._run_checked(feeds, set(donated), key)
                except NarrowingOverflowError as overflow:
                    overflowed = overflow.names
                self._keep_wide(overflowed, feeds)
        except MemoryError as error:
            raise ExecutionError(f"out of memory: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write, atomically, one file for `planish.load`: the model and the code made so far."""
        save(path, self._source, self._device, self._variants, self._precision)

    def __reduce__(self) -> tuple[Any, ...]:
        """A program is pickled as its saved file. What loads one stands above the runtime."""
        sending = importlib.import_module("planish.jit.pickling")
        return sending.unpack, (sending.pack(self),)

    def _compile_for(self, feeds: Mapping[str, Any]) -> None:
        """Compile what a run on these inputs would, without running."""
        self._match(accept(feeds, self._source, self._device))

    def _without_weights(self, names: Set[str]) -> Callable[[Source, Mapping[str, Array]], Program]:
        """Return what makes a program of a source that differs only in the values of these.

        It keeps the code of each variant whose structure they did not decide.
        """
        lasting = [each for each in self._variants if each.guards.weights.isdisjoint(names)]
        fillers = [variant.without_weights(names) for variant in lasting]
        device, optimise, precision = self._device, self._optimise, self._precision
        return lambda source, arrays: Program(
            source, device, optimise, [fill(arrays) for fill in fillers], precision
        )

    def _run_checked(
        self, feeds: Mapping[str, Any], donated: set[str], key: object
    ) -> dict[str, Any]:
        tensors = accept(feeds, self._source, self._device, donated)
        shapes = None
        if len(tensors) == self._plain_input_count:
            shapes = tuple([tensor.shape for tensor in tensors.values()])
        match = self._matches.get(shapes)
        if match is None or not match.variant.guards.hold_for_values(tensors):
            match = self._match(tensors)
            _remember(self._matches, shapes, match)
        reused = donated.intersection(match.variant.reusable) if donated else donated
        if reused:
            reused -= overlapping(donated, feeds, self._source)
        for name in donated - reused:
            if isinstance(tensors.get(name), np.ndarray):
                tensors[name] = np.asarray(tensors[name], order="C")
        results = match.variant.run(list(tensors.values()), match.sizes, match.undecided, reused)
        names = [port.name for port in self.outputs]
        if not all(map(is_on_host, results)) and all(map(is_on_host, tensors.values())):
            results = [x if is_on_host(x) else self._device.download(x) for x in results]
        elif key is not None and (found := shortcut(match.variant, match.sizes, feeds, names)):
            _remember(self._shortcuts, key, found)
        return dict(zip(names, results, strict=True))

    def _match(self, tensors: Mapping[str, Any]) -> _Match:
        found = self._suitable(tensors)
        if found is None:
            check_shapes(tensors, self.inputs + self._source.overridable)
            with self._compiler_lock(), _compiling():
                if (found := self._suitable(tensors)) is None:
                    new = self._specialise(tensors)
                    found = new, sizes_of(new.graph.inputs, list(tensors.values()))
        variant, sizes = found
        return _Match(variant, sizes, check_requirements(variant.graph.requirements, sizes))

    def _suitable(self, tensors: Mapping[str, Any]) -> tuple[Variant, Mapping[Symbol, int]] | None:
        for variant in self._variants:
            if (sizes := variant.sizes_for(tensors)) is not None:
                return variant, sizes
        return None

    def _specialise(self, tensors: Mapping[str, Any]) -> Variant:
        graph, guards = self._source.build(tensors)
        # Inputs that are simply wrong should get their error without waiting for a compile.
        check_requirements(graph.requirements, sizes_of(graph.inputs, list(tensors.values())))
        variant = self._compile(graph, guards, self._precision)
        if len(self._variants) >= MOST_VARIANTS:
            self._matches.clear()
            self._shortcuts.clear()
        self._variants = (*self._variants, variant)[-MOST_VARIANTS:]
        return variant

    def _keep_wide(self, overflowed: set[str], feeds: Mapping[str, Any]) -> None:
        """Replace every variant by one for these inputs that does not narrow those values."""
        with self._compiler_lock(), _compiling():
            precision = self._precision
            assert precision is not None
            assert overflowed
            if not overflowed <= precision.wide:  # Or another thread has seen to it.
                tensors = accept(feeds, self._source, self._device)
                graph, guards = self._source.build(tensors)
                # The first overflow may well be the only one, and a survey takes a whole compile.
                if precision.wide and precision.dtype is DType.float16:
                    trial = for_survey(precision.keeping_wide(overflowed))
                    inputs = list(tensors.values())
                    overflowed |= survey(self._compile(graph, guards, trial), inputs)
                precision = precision.keeping_wide(overflowed)
                self._variants = (self._compile(graph, guards, precision),)
                self._precision = precision
            self._matches.clear()
            self._shortcuts.clear()

    def _compile(self, graph: Graph, guards: Guards, precision: Precision | None) -> Variant:
        optimised = self._optimise(graph, precision=precision)
        return Variant.compile(optimised, guards, self._device, self._variants)

    def _compiler_lock(self) -> threading.Lock:
        return self._compiling.setdefault(os.getpid(), threading.Lock())


@contextmanager
def _compiling() -> Iterator[None]:
    try:
        with collector_paused():
            yield
    except RecursionError:
        raise ModelError(
            "an expression of sizes is nested too deeply to compile; pin some with shapes="
        ) from None


def _remember(memory: dict[object, T], key: object, item: T) -> None:
    if len(memory) >= _MOST_REMEMBERED_SHAPES:
        memory.clear()
    if key is not None:
        memory[key] = item
