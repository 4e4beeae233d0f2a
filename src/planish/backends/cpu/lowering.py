"""The CPU's own passes, and the way from segments to plans. A loaded program needs neither."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from planish.backends import splitting
from planish.backends.cpu import objects, operands, pool, schedules, storage
from planish.backends.cpu.frame import Generated
from planish.backends.cpu.plan import Plan, Step
from planish.backends.cpu.target import Target
from planish.backends.kernel import Kernel, Launch, launches
from planish.ir.graph import Graph, Segment

_ENOUGH_REDUCTIONS = 8


def after_fusion(target: Target) -> Sequence[Callable[[Graph], Graph]]:
    def pack_operands(graph: Graph) -> Graph:
        return operands.pack_operands(graph, target)

    def split_reductions(graph: Graph) -> Graph:
        return splitting.split_reductions(graph, _ENOUGH_REDUCTIONS)

    return (storage.widen_activations, pack_operands, split_reductions, storage.lay_along_vectors)


@cache
def _pool_sources(target: Target) -> tuple[str, str]:
    return pool.runner_source(target), pool.worker_source(target)


def plans(segments: Sequence[Segment], target: Target) -> list[tuple[Plan, list[str]]]:
    """Return each segment's plan, and the source of each of its steps."""
    runner, worker = _pool_sources(target)
    generated: dict[Kernel, Generated] = {}
    planned: list[list[tuple[int, Launch]]] = [[] for _ in segments]

    def sources() -> Iterator[str]:
        yield from (runner, worker)
        for segment, found in zip(segments, planned, strict=True):
            for place, node in enumerate(segment.nodes):
                for launch in launches(node):
                    found.append((place, launch))
                    if launch.kernel not in generated:
                        new = generated[launch.kernel] = schedules.generate(launch.kernel, target)
                        yield from filter(None, (new.helper, new.source))

    code = objects.compile_all(sources(), target)

    def step(place: int, launch: Launch) -> Step:
        made = generated[launch.kernel]
        routines = code[made.source], code.get(made.helper or "")
        arguments = launch.values, launch.kernel.symbols
        return Step(*routines, made.work, *arguments, place, launch.node.origins)

    return [
        (
            Plan(target, [step(*each) for each in found], code[runner], code[worker]),
            [generated[launch.kernel].source for _, launch in found],
        )
        for found in planned
    ]
