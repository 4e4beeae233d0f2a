"""Program: a compiled model. A call checks its inputs, picks a variant and runs it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from planish import progress
from planish.errors import ExecutionError, ModelError
from planish.executable.executable import Executable
from planish.executable.guards import Guards, NeedsExampleError
from planish.executable.signature import FileBacked, Port, Source, variables_in
from planish.ir.dtypes import Array, DType
from planish.ir.forms import is_on_host
from planish.ir.graph import Graph
from planish.ir.interpreter import sizes_of
from planish.ir.requirements import check_requirements
from planish.jit import cache, pickling, saving
from planish.jit.collector import collector_paused
from planish.jit.devices import backend_for
from planish.jit.feeds import accept, check_shapes, donated_names, overlapping
from planish.jit.overflow import for_survey, survey
from planish.jit.variables import Held, Variables
from planish.jit.variants import Variants
from planish.numerics.precision import NarrowingOverflowError, Precision
from planish.runtime.cpu.loader import ForeignCodeError
from planish.runtime.device import Device
from planish.runtime.straight import Run
from planish.runtime.variant import Binding, Variant
from planish.runtime.weights import prepare
from planish.system.floating_point import default_floating_point

_NONE: Collection[str] = ()


class Program:
    """A compiled model. Get one from `planish.compile` or `planish.load`. It is thread-safe.

    The constructor and the members that start with an underscore are for planish's other modules.
    """

    def __init__(
        self,
        source: Source,
        device: Device,
        variants: Iterable[Variant] = (),
        precision: Precision | None = None,
    ) -> None:
        self._source, self._device, self._precision = source, device, precision
        self._variants = Variants(variants)
        initial = variables_in(source)
        self._variables = Variables(initial, device) if initial else None
        self._compiling: dict[int, threading.Lock] = {}
        """By process, for a forked child must not wait for a thread that it lacks."""
        if not self._variants:
            try:
                with _compiling():
                    self._variants = Variants([self._first_variant()])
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
        results = self._run(feeds, donate)
        return {port.name: results[place] for place, port in enumerate(self._source.outputs)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write, atomically, one file for `planish.load`: the model and the code made so far."""
        variables = self._variables.snapshot() if self._variables else {}
        saving.save(path, self._source, self._device, self._variants, self._precision, variables)

    def __reduce__(self) -> tuple[Any, ...]:
        """A program is pickled as its saved file."""
        return pickling.unpack, (Program, pickling.pack(self.save))

    def _run(
        self, feeds: Mapping[str, Any], donate: Collection[str] = _NONE, held: Held | None = None
    ) -> list[Any]:
        """Return the outputs as a list. With `held`, the variables' new values follow them."""
        if self._variables and not held:
            return self._variables.update(partial(self._run, feeds, donate))
        source, device = self._source, self._device
        donated = _NONE if donate is _NONE else donated_names(donate, source)
        try:
            tensors = accept(feeds, source, device, donated)
            downloads = device.name != "cpu" and all(map(is_on_host, tensors.values()))
            if held:
                tensors, donated = tensors | held, {*donated, *held}
            while True:
                variant, (sizes, direct) = self._variants.find(tensors) or self._specialise(tensors)
                in_place = donated and self._donate(donated, variant, feeds, tensors)
                try:
                    if direct and not in_place:
                        results = direct([*tensors.values()])
                    else:
                        results = variant.run([*tensors.values()], sizes, set(in_place))
                    break
                except NarrowingOverflowError as overflow:
                    overflowed = overflow.names
                self._keep_wide(overflowed, tensors)
        except MemoryError as error:
            raise ExecutionError(f"out of memory: {error}") from None
        for place in range(len(source.outputs)) if downloads else ():
            if not is_on_host(results[place]):
                results[place] = device.download(results[place])
        return results

    def _updating(self, feeds: Mapping[str, Any], state: Set[str]) -> Run | None:
        """Return a function of the other inputs, for these shapes, if values do not matter."""
        tensors = accept(feeds, self._source, self._device, state)
        variant, (sizes, direct) = self._variants.find(tensors) or self._specialise(tensors)
        if variant.checks_values or (self._precision and not self._precision.is_tf32):
            return None
        if not state:
            return direct
        return variant.updating({name: tensors[name] for name in state}, sizes)

    def _compile_for(self, feeds: Mapping[str, Any]) -> None:
        """Compile what a run on these inputs would, without running."""
        with suppress(ForeignCodeError):  # A variant suits them, and is for another processor.
            held = self._variables.tensors if self._variables else {}
            self._specialise(accept(feeds, self._source, self._device) | held)

    def _without_weights(self, names: Set[str]) -> Callable[[Source, Mapping[str, Array]], Program]:
        """Return what makes a program of a source that differs only in the values of these.

        It keeps the code of each variant whose structure they did not decide.
        """
        device, precision = self._device, self._precision

        lasting = [each for each in self._variants if each.guards.weights.isdisjoint(names)]
        bare = [each.executable.without_weights(names) for each in lasting]

        def fill(source: Source, arrays: Mapping[str, Array]) -> Program:
            filled = [each.with_weights(arrays) for each in bare]
            variants = [Variant(each, device, prepare(each, device)) for each in filled]
            return Program(source, device, variants, precision)

        return fill

    def _donate(
        self, names: Collection[str], variant: Variant, feeds: Any, tensors: dict[str, Any]
    ) -> set[str]:
        """Return the donated inputs that can be changed in place, and make the rest contiguous."""
        in_place = variant.donatable.keys() & names
        if in_place:
            in_place -= overlapping(names, feeds, self._source)
        for name in names:
            if name not in in_place and name in tensors:
                tensors[name] = self._device.memory.dense(tensors[name])
        return in_place

    def _specialise(self, tensors: Mapping[str, Any]) -> tuple[Variant, Binding]:
        """Compile a variant for these inputs, unless another thread has come first."""
        check_shapes(tensors, self.inputs + self._source.overridable)
        with self._compiler_lock(), _compiling():
            if found := self._variants.find(tensors):
                return found
            variant = self._variant_for(tensors)
            self._variants = self._variants.adding(variant)
        return variant, (sizes_of(variant.graph.inputs, [*tensors.values()]), None)

    def _variant_for(self, tensors: Mapping[str, Any]) -> Variant:
        graph, guards = self._source.build(tensors)
        # Inputs that are simply wrong should get their error without waiting for a compile.
        check_requirements(graph.requirements, sizes_of(graph.inputs, [*tensors.values()]))
        return self._compile(graph, guards, self._precision)

    def _keep_wide(self, overflowed: set[str], tensors: Mapping[str, Any]) -> None:
        """Replace every variant by one for these inputs that does not narrow those values."""
        with self._compiler_lock(), _compiling():
            precision = self._precision
            assert precision is not None
            assert overflowed
            if overflowed <= precision.wide:  # Another thread has seen to it.
                return
            graph, guards = self._source.build(tensors)
            # The first overflow may well be the only one, and a survey takes a whole compile.
            if precision.wide and precision.dtype is DType.float16:
                trial = for_survey(precision.keeping_wide(overflowed))
                inputs = [*map(self._device.memory.dense, tensors.values())]
                overflowed |= survey(self._compile(graph, guards, trial), inputs)
            precision = precision.keeping_wide(overflowed)
            self._variants = Variants([self._compile(graph, guards, precision)])
            self._precision = precision

    def _first_variant(self) -> Variant:
        source, device, precision = self._source, self._device, self._precision

        def build() -> Executable:
            return backend_for(device).build(*source.build(None), precision)

        return self._load(cache.executable_of(source, device, precision, build))

    def _compile(self, graph: Graph, guards: Guards, precision: Precision | None) -> Variant:
        return self._load(backend_for(self._device).build(graph, guards, precision))

    def _load(self, executable: Executable) -> Variant:
        progress.report("preparing weights")
        weights = prepare(executable, self._device, self._variants.weights())
        if isinstance(self._source, FileBacked):
            self._source.check_unchanged()
        return Variant(executable, self._device, weights)

    def _compiler_lock(self) -> threading.Lock:
        return self._compiling.setdefault(os.getpid(), threading.Lock())


@contextmanager
def _compiling() -> Iterator[None]:
    try:
        with collector_paused(), default_floating_point():
            yield
    except RecursionError:
        raise ModelError(
            "an expression of sizes is nested too deeply to compile; pin some with shapes="
        ) from None
