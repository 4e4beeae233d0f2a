"""The CPU's back end: LLVM, for one instruction set."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from planish.backends.backend import Backend
from planish.backends.cpu import lowering
from planish.backends.cpu.codegen import objects
from planish.backends.cpu.pipeline import pipeline
from planish.executable.cpu.code import CpuCode
from planish.executable.cpu.target import Target
from planish.executable.executable import Executable
from planish.executable.guards import Guards
from planish.ir.graph import Graph, Segment
from planish.numerics.precision import Precision
from planish.rewrite.driver import Pipeline


@dataclass(frozen=True)
class CpuBackend(Backend):
    target: Target

    def pipeline(self, precision: Precision | None = None) -> Pipeline:
        objects.warm_up()
        return pipeline(self.target, precision)

    def compile(self, segments: Sequence[Segment]) -> list[CpuCode]:
        groups: dict[Target, list[Segment]] = {}
        for segment in segments:
            # Weights are prepared here, whichever machine they are for.
            is_borrowed = segment.prepares and not self.target.runs_here
            target = self.target.on_host() if is_borrowed else self.target
            groups.setdefault(target, []).append(segment)
        code: dict[Segment, CpuCode] = {}
        for target, group in groups.items():
            code.update(zip(group, lowering.lower(group, target), strict=True))
        return [code[segment] for segment in segments]

    def lower(self, graph: Graph, guards: Guards) -> Executable:
        executable = super().lower(graph, guards)
        return replace(executable, guard_code=lowering.lower_guards(executable, self.target))
