"""Lowers segments to machine code: schedules each kernel, adds the entry functions, and links."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from planish.backends import kernel as kernels
from planish.backends.cpu import schedules
from planish.backends.cpu.codegen import objects, pool
from planish.backends.cpu.codegen.entry import entry_function, guard_source
from planish.backends.cpu.codegen.frame import Generated
from planish.backends.cpu.codegen.linker import link
from planish.backends.cpu.codegen.llvm import Module
from planish.backends.cpu.schedules import bands, generic
from planish.backends.state import launches_of
from planish.executable.cpu.code import CpuCode, CpuLaunch, GuardCode, Image
from planish.executable.cpu.target import Target
from planish.executable.executable import Executable
from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.graph import Compute, Segment
from planish.ir.terms import substitute, variables_of


@cache
def _pool_sources(target: Target) -> tuple[str, str]:
    return pool.run_source(target), pool.worker_source(target)


class _Scheduled(NamedTuple):
    places: range
    """Of the nodes that it computes."""
    launch: kernels.Launch
    sizes: tuple[Dim, ...]
    """The kernel's arguments, among which are the fixed sizes of a generic kernel."""
    generated: Generated


def lower(segments: Sequence[Segment], target: Target) -> list[CpuCode]:
    """Return each segment's code. They share one image."""
    run, worker = _pool_sources(target)
    generated: dict[kernels.Kernel, list[Generated]] = {}
    generalised = cache(partial(generic.generalised, target=target))
    lowered = [*map(_Lowering, segments)]

    def sources() -> Iterator[str]:
        """LLVM compiles each while the next is written."""
        yield from (run, worker)
        for each in lowered:
            places = {node: place for place, node in enumerate(each.segment.nodes)}
            for launch in launches_of(each.segment, _launches):
                kernel, constants = generalised(launch.kernel, runs_once=each.segment.prepares)
                if kernel not in generated:
                    generated[kernel] = schedules.alternatives(kernel, target)
                    for new in generated[kernel]:
                        yield from filter(None, (new.helper, new.source))
                launch = replace(launch, kernel=kernel)
                place = places[launch.node]
                for made in generated[kernel]:
                    made = replace(made, work=_with_constants(made.work, constants))
                    sizes = tuple(constants.get(x, x) for x in kernel.symbols)
                    each.scheduled.append(_Scheduled(range(place, place + 1), launch, sizes, made))
            yield from each.interleave()
            yield each.write_entry()

    compiled = objects.compile_all(sources(), target)
    worker_image, starts = link([compiled.pop(worker)], target)
    assert [*starts.values()] == [0]
    image, offsets = link(compiled.values(), target)
    places = {source: offsets[code] for source, code in compiled.items()}
    return [each.code(image, places, run, worker_image) for each in lowered]


def _launches(nodes: Sequence[Compute]) -> Iterator[kernels.Launch]:
    return (launch for node in nodes for launch in kernels.launches(node))


class _Lowering:
    """One segment on its way to being a `CpuCode`."""

    def __init__(self, segment: Segment) -> None:
        self.segment, self.symbols = segment, segment.parameters
        self.scheduled: list[_Scheduled] = []

    def interleave(self) -> Iterator[str]:
        """Put a driver before each group of interleaved kernels, and yield its source."""
        for group in self.segment.interleaved:
            found = [n for n, x in enumerate(self.scheduled) if x.places.start in group]
            stages = self.scheduled[found[0] : found[-1] + 1]
            made = bands.interleave([x.launch for x in stages], [x.generated.work for x in stages])
            if made is not None:
                driver, works = made
                pairs = zip(stages, works, strict=True)
                self.scheduled[found[0] : found[-1] + 1] = [
                    _Scheduled(group, replace(stages[0].launch, values=()), (), driver),
                    *(x._replace(generated=replace(x.generated, work=work)) for x, work in pairs),
                ]
                yield driver.source

    def write_entry(self) -> str:
        segment, module = self.segment, Module()
        with entry_function(module, self.symbols) as entry:
            entry.append(entry.limited(entry.size(segment.arena_bytes)))
            entry.append(entry.largest(x.size * x.dtype.numpy.itemsize for x in segment.results))
            self._shapes: dict[Shape, tuple[int, int]] = {}
            for shape in dict.fromkeys(value.shape for value in segment.results):
                self._shapes[shape] = entry.value_count, entry.value_count + len(shape)
                for dim in shape:
                    entry.append(entry.size(dim))
            self._offsets = {value: entry.word(at) for value, at in segment.offsets.items()}
            self._launches = []
            for places, launch, sizes, generated in self.scheduled:
                units, tasks, *settings = entry.partition(generated.work)
                words = units, tasks, launch.values, (*map(entry.word, sizes), *settings)
                self._launches.append(
                    CpuLaunch(0, None, *words, tuple(places), launch.node.origins)
                )
        self._entry, self._value_count = str(module), entry.value_count
        return self._entry

    def code(self, image: Image, places: Mapping[str, int], run: str, worker: Image) -> CpuCode:
        """`places` says where each source's function is in the image."""
        launches, sources = [], [""] * len(self.segment.nodes)
        for launch, (nodes, _, _, made) in zip(self._launches, self.scheduled, strict=True):
            helper = places[made.helper] if made.helper else None
            launches.append(launch._replace(kernel=places[made.source], helper=helper))
            if not sources[nodes.start].endswith(made.source):
                sources[nodes.start] += made.source
        return CpuCode(
            image=image,
            entry=places[self._entry],
            run=places[run],
            worker=worker,
            symbols=self.symbols,
            value_count=self._value_count,
            shapes=tuple(self._shapes[value.shape] for value in self.segment.results),
            offsets=self._offsets,
            launches=launches,
            sources=sources,
        )


def _with_constants(work: Any, constants: Mapping[Symbol, Dim]) -> Any:
    if not constants:
        return work
    return replace(work, **{name: substitute(x, constants) for name, x in vars(work).items()})


def lower_guards(executable: Executable, target: Target) -> GuardCode | None:
    """Return None if every shape is fixed, for then there is only one way to pass."""
    declared = [dim for shape in executable.input_shapes for dim in shape]
    known = variables_of(*declared)
    guards = [x if way else ~x for x, way in executable.guards.conditions.items()]
    conditions = (requirement.condition for requirement in executable.graph.requirements)
    requirements = [x for x in conditions if x.variables <= known]
    if not known or any(x.reads_memory for x in (*guards, *requirements)):
        return None
    source, symbols = guard_source(declared, guards, requirements)
    return GuardCode(*objects.compile_function(source, target), symbols)
