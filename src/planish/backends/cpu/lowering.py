"""The way from segments to plans: kernels, their schedules, and object code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from planish.backends.cpu import kv_cache, schedules
from planish.backends.cpu.codegen import objects, pool
from planish.backends.cpu.codegen.frame import Generated
from planish.backends.cpu.schedules import generic
from planish.backends.kernel import Kernel, Launch
from planish.executable.cpu.code import CpuCode, Step
from planish.executable.cpu.target import Target
from planish.ir.dims import Dim, Symbol
from planish.ir.graph import Segment
from planish.ir.terms import substitute


@cache
def _pool_sources(target: Target) -> tuple[str, str]:
    return pool.runner_source(target), pool.worker_source(target)


class _Planned(NamedTuple):
    place: int
    launch: Launch
    constants: Mapping[Symbol, Dim]
    made: Generated


def lower(segments: Sequence[Segment], target: Target) -> list[CpuCode]:
    """Return each segment's plan, and the source of each of its steps."""
    runner, worker = _pool_sources(target)
    generated: dict[Kernel, list[Generated]] = {}
    planned: list[list[_Planned]] = [[] for _ in segments]
    cached = [kv_cache.caches_of(segment) for segment in segments]
    generalised = cache(partial(generic.generalised, target=target))

    def sources() -> Iterator[str]:
        yield from (runner, worker)
        for segment, groups, found in zip(segments, cached, planned, strict=True):
            for place, launch in kv_cache.launches_of(segment, groups):
                kernel, constants = generalised(launch.kernel, runs_once=segment.prepares)
                if kernel not in generated:
                    generated[kernel] = schedules.alternatives(kernel, target)
                    for new in generated[kernel]:
                        yield from filter(None, (new.helper, new.source))
                launch = replace(launch, kernel=kernel)
                found += (_Planned(place, launch, constants, x) for x in generated[kernel])

    code = objects.compile_all(sources(), target)

    def step(place: int, launch: Launch, constants: Mapping[Symbol, Dim], made: Generated) -> Step:
        routines, work = (code[made.source], code.get(made.helper or "")), made.work
        if constants:
            work = replace(work, **{k: substitute(x, constants) for k, x in vars(work).items()})  # type: ignore[type-var]
        sizes = tuple(constants.get(symbol, symbol) for symbol in launch.kernel.symbols)
        return Step(*routines, work, launch.values, sizes, place, launch.node.origins)

    return [
        CpuCode(
            target,
            [step(*each) for each in found],
            code[runner],
            code[worker],
            groups,
            ["".join(x.made.source for x in found if x.place == n) for n in range(len(s.nodes))],
        )
        for s, groups, found in zip(segments, cached, planned, strict=True)
    ]
