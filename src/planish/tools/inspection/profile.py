"""Times each kernel, in its place in a real run."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from planish.data.feeds.graphs import inputs_for, sizes_for
from planish.ir.dims import Symbol
from planish.ir.expr import Value
from planish.ir.forms import is_on_host
from planish.ir.graph import Compute, Node, Segment
from planish.ir.requirements import check_requirements
from planish.runtime.device import AutotunedRunner, Runner
from planish.runtime.variant import Variant
from planish.system.timing import rounds_for, seconds_of
from planish.tools.inspection.work import operations, traffic

T = TypeVar("T")

_SECONDS = 0.5
_FEWEST_RUNS, _MOST_RUNS = 3, 100


@dataclass(frozen=True)
class Span:
    """One launch of a kernel. One in a loop has many."""

    node: Compute
    sizes: Mapping[Symbol, int]
    seconds: float
    choice: str = ""
    """The candidate that ran it, on a device that has several."""


@dataclass
class Cost:
    """Of all the launches of a kernel in one run."""

    seconds: float = 0
    operations: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Profile:
    spans: Sequence[Span]
    """In order, each at its best of several runs: other work only ever adds time."""
    costs: Mapping[Node, Cost]
    run_seconds: float
    """Of a whole run with nothing watching, the host's work included."""

    @property
    def kernel_seconds(self) -> float:
        return sum(span.seconds for span in self.spans)


def profile(variant: Variant, feeds: Mapping[str, Any]) -> Profile:
    inputs, sizes = inputs_for(variant.graph, feeds), sizes_for(variant.graph, feeds)
    check_requirements(variant.graph.requirements, sizes)

    def run() -> None:
        for result in variant.run(inputs, sizes):
            if not is_on_host(result):
                variant.device.download(result)

    def watched_run() -> list[Span]:
        spans: list[Span] = []
        watched = copy.copy(variant)
        watched.runners = {
            node: _Watched(node, runner, spans)
            for node, runner in variant.runners.items()
            if isinstance(node, Segment)
        }
        watched.run(inputs, sizes)
        return spans

    run_seconds = min(_repeated(lambda: seconds_of(run)))
    first, *others = _repeated(watched_run)
    # A model that draws random numbers may take another way each time.
    runs = [first, *(r for r in others if [s.node for s in r] == [s.node for s in first])]
    spans = [
        replace(alike[0], seconds=min(span.seconds for span in alike))
        for alike in zip(*runs, strict=True)
    ]
    costs: dict[Node, Cost] = {}
    for span in spans:
        cost = costs.setdefault(span.node, Cost())
        cost.seconds += span.seconds
        cost.operations += operations(span.node, span.sizes)
        cost.bytes += traffic(span.node, span.sizes)
    return Profile(spans, costs, run_seconds)


def _repeated(measure: Callable[[], T]) -> list[T]:
    measure()
    return [measure() for _ in rounds_for(_SECONDS, _FEWEST_RUNS, _MOST_RUNS)]


@dataclass(frozen=True)
class _Watched:
    """A runner that notes its kernels' times."""

    segment: Segment
    runner: Runner
    spans: list[Span]

    def __call__(self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int]) -> Sequence[Any]:
        results = self.runner(tensors, sizes)
        known = dict(sizes)
        nodes, runner = self.segment.nodes, self.runner
        choices = (
            runner.choices(sizes) if isinstance(runner, AutotunedRunner) else [""] * len(nodes)
        )
        rows = zip(nodes, self.time_nodes(tensors, sizes), choices, strict=True)
        self.spans.extend(Span(node, known, seconds, choice) for node, seconds, choice in rows)
        return results

    def time_nodes(
        self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int]
    ) -> Sequence[float]:
        return self.runner.time_nodes(tensors, sizes)
