"""Times each kernel and each host call, in its place in a real run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any, TypeVar

from planish.data.feeds.graphs import inputs_for, sizes_for
from planish.ir.control import HostCall
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array
from planish.ir.forms import is_on_host
from planish.ir.graph import Compute, Node, ReadSizes, Segment
from planish.ir.interpreter import Interpreter
from planish.ir.requirements import check_requirements
from planish.runtime.device import AutotunedRunner
from planish.runtime.variant import Variant
from planish.system.timing import rounds_for, seconds_of
from planish.tools.inspection.work import operations, traffic

T = TypeVar("T")

_SECONDS = 0.5
_FEWEST_RUNS, _MOST_RUNS = 3, 100


@dataclass(frozen=True)
class Span:
    """One launch of a kernel, or one step of the host's. A node in a loop has many."""

    node: Node
    sizes: Mapping[Symbol, int]
    seconds: float
    choice: str = ""
    """The candidate that ran it, on a device that has several."""


@dataclass
class Cost:
    """The cost of a node, over all its spans in one run."""

    seconds: float = 0
    operations: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Profile:
    spans: Sequence[Span]
    """In order, each at its best of several runs: other work only ever adds time."""
    costs: Mapping[Node, Cost]
    run_seconds: float
    """Of a whole run with no timers inside it."""

    @cached_property
    def step_seconds(self) -> float:
        return sum(span.seconds for span in self.spans)

    @property
    def total_seconds(self) -> float:
        """What shares are of. Steps that are timed apart may take longer than a whole run."""
        return max(self.run_seconds, self.step_seconds)


def profile(variant: Variant, feeds: Mapping[str, Any]) -> Profile:
    inputs, sizes = inputs_for(variant.graph, feeds), sizes_for(variant.graph, feeds)
    check_requirements(variant.graph.requirements, sizes)

    def run() -> None:
        for result in variant.run(inputs, sizes):
            if not is_on_host(result):
                variant.device.download(result)

    def timed_run() -> list[Span]:
        timed = _TimedRun(variant)
        timed.run(variant.graph, inputs)
        return timed.spans

    run_seconds = min(_repeated(lambda: seconds_of(run)))
    first, *others = _repeated(timed_run)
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
        if isinstance(span.node, Compute):
            cost.operations += operations(span.node, span.sizes)
            cost.bytes += traffic(span.node, span.sizes)
    return Profile(spans, costs, run_seconds)


def _repeated(measure: Callable[[], T]) -> list[T]:
    measure()
    return [measure() for _ in rounds_for(_SECONDS, _FEWEST_RUNS, _MOST_RUNS)]


class _TimedRun(Interpreter):
    def __init__(self, variant: Variant) -> None:
        super().__init__(dict(variant.weights), {})
        self._variant = variant
        self.spans: list[Span] = []

    def execute(self, node: Node) -> None:
        if isinstance(node, HostCall | ReadSizes):
            self.spans.append(Span(node, {}, seconds_of(super().execute, node)))
        else:
            super().execute(node)

    def compute(self, node: Compute | Segment) -> None:
        assert isinstance(node, Segment)
        runner, sizes = self._variant.runners[node], dict(self.sizes)
        results = runner(self.tensors, sizes)
        choices = runner.choices(sizes) if isinstance(runner, AutotunedRunner) else repeat("")
        rows = zip(node.nodes, runner.time_nodes(self.tensors, sizes), choices, strict=False)
        self.spans.extend(Span(kernel, sizes, seconds, choice) for kernel, seconds, choice in rows)
        self.tensors.update(zip(node.outputs, results, strict=True))

    def download(self, tensor: Any) -> Array:
        return self._variant.device.download(tensor)
