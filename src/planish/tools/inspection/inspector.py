"""Compiles a model for `planish inspect`, and keeps the graph after each pass."""

from __future__ import annotations

from collections.abc import Iterator

from planish import progress
from planish.data.feeds.graphs import sizes_for
from planish.errors import InputError
from planish.executable.guards import Guards, NeedsExampleError
from planish.executable.signature import Feeds, Source
from planish.ir.printer import format_graph
from planish.jit.compiler import precision_for
from planish.jit.devices import backend_for, open_device
from planish.jit.quantizing import quantized
from planish.rewrite.driver import stages
from planish.runtime.variant import Variant
from planish.runtime.weights import prepare
from planish.text import printable
from planish.tools.engines.job import Job
from planish.tools.inspection.breakdown import Breakdown
from planish.tools.inspection.outline import Outline
from planish.tools.inspection.profile import Profile, profile


def needs_example(source: Source) -> bool:
    """Whether the graph's structure depends on the inputs."""
    try:
        source.build(None)
    except NeedsExampleError:
        return True
    return False


class Inspector:
    def __init__(self, job: Job, outline: Outline, source: Source, feeds: Feeds | None) -> None:
        self.device, self.feeds = open_device(job.device, job.threads), feeds or {}
        self._backend = backend_for(self.device)
        built, _ = quantized(source, job.quantize).build(feeds)
        precision = precision_for(source, job.precision, self.device.multiplies_narrow)
        self._graphs = {"import": built} | dict(stages(built, self._backend.pipeline(precision)))
        self._graphs["last"] = graph = [*self._graphs.values()][-1]
        self.breakdown = Breakdown.of(graph, sizes_for(graph, feeds) if feeds else {}, outline)

    def ir(self, stage: str) -> str:
        if stage not in self._graphs:
            raise InputError(f"there is no pass {stage!r}; there are {', '.join(self._graphs)}")
        return format_graph(self._graphs[stage])

    def code(self, number: int | None) -> Iterator[str]:
        """Yield the generated code of one kernel, or of all."""
        segments = self.breakdown.segments
        chosen = [step for step in self.breakdown.kernels if number in (step.number, None)]
        if number is not None and not chosen:
            raise InputError(f"there is no kernel {number}; `planish inspect MODEL` lists them")
        sources: dict[object, str] = {
            node: source
            for segment, code in zip(segments, self._backend.compile(segments), strict=True)
            for node, source in zip(segment.nodes, code.listing(), strict=True)
        }
        comment = ";" if self.device.name == "cpu" else "#"
        first_with: dict[str, int] = {}
        for step in chosen:
            origins, source = ", ".join(step.origins), sources[step.node]
            yield printable(f"{comment} kernel {step.number}, {step.kind}: {origins}")
            first = first_with.setdefault(source, step.number)
            yield source if first == step.number else f"{comment} the same as kernel {first}\n"

    def profile(self) -> Profile:
        executable = self._backend.lower(self.breakdown.graph, Guards())
        variant = Variant(executable, self.device, prepare(executable, self.device))
        progress.report("timing the kernels")
        return profile(variant, self.feeds)
