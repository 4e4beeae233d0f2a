"""Lists the steps of a compiled graph: its kernels, and what the host does between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from planish.data.feeds.graphs import all_nodes
from planish.ir.control import HostCall
from planish.ir.dims import Dim, Symbol
from planish.ir.expr import Value
from planish.ir.graph import Compute, Graph, Map, Node, ReadSizes, Segment
from planish.ir.reductions import Attend, anchor_of, reductions_in
from planish.ir.terms import substitute
from planish.text import memory
from planish.tools.inspection.outline import Outline


@dataclass(frozen=True)
class Step:
    """A kernel, or something that the host does."""

    number: int
    node: Node
    kind: str
    result: str
    origins: Mapping[str, str]
    """The operator of each of the model's nodes in it."""

    @property
    def is_kernel(self) -> bool:
        return isinstance(self.node, Compute)

    @property
    def family(self) -> str:
        """The step's kind, in a word that can name a colour."""
        return self.kind if self.is_kernel else "host"

    @property
    def operators(self) -> str:
        runs = ((name, len(list(run))) for name, run in groupby(self.origins.values()))
        return " ".join(name + f"*{count}" * (count > 1) for name, count in runs)


@dataclass(frozen=True)
class Breakdown:
    graph: Graph
    sizes: Mapping[Symbol, int]
    """Those that the example inputs bind."""
    steps: Sequence[Step]
    """In running order, without the kernels that run only once."""
    segments: Sequence[Segment]
    preparing: int
    """How many kernels work on weights alone, and so run once."""

    @staticmethod
    def of(graph: Graph, sizes: Mapping[Symbol, int], outline: Outline) -> Breakdown:
        nodes = list(all_nodes(graph))
        segments = [node for node in nodes if isinstance(node, Segment)]
        once = {node for segment in segments if segment.prepares for node in segment.nodes}
        each_call = (node for node in nodes if not isinstance(node, Segment) and node not in once)
        steps = [
            Step(
                number,
                node,
                _kind(node),
                ", ".join(_described(value, sizes) for value in node.outputs),
                {origin: outline.operator_of(origin) for origin in node.origins},
            )
            for number, node in enumerate(each_call, 1)
        ]
        return Breakdown(graph, sizes, steps, [s for s in segments if not s.prepares], len(once))

    @property
    def kernels(self) -> list[Step]:
        return [step for step in self.steps if step.is_kernel]

    @property
    def host_calls(self) -> list[Step]:
        return [step for step in self.steps if isinstance(step.node, HostCall)]

    @property
    def arena(self) -> str:
        """Each segment has its own."""
        each = [substitute(segment.arena_bytes, self.sizes) for segment in self.segments]
        known = memory(sum(size for size in each if isinstance(size, int)))
        return known if all(isinstance(size, int) for size in each) else f"at least {known}"


def _kind(node: Node) -> str:
    if isinstance(node, HostCall):
        return f"host call: {node.function}"
    if isinstance(node, ReadSizes):
        return "read sizes"
    if not isinstance(node, Map):
        return type(node).__name__.lower()
    if (anchor := anchor_of(node.body)) is not None:
        return "attention" if isinstance(anchor, Attend) else "matmul"
    return "reduction" if reductions_in(node.body) else "map"


def _described(value: Value, sizes: Mapping[Symbol, int]) -> str:
    def shown(dim: Dim) -> str:
        size = substitute(dim, sizes)
        return str(size) if isinstance(size, int) else "?"

    return f"{value.dtype}[{', '.join(map(shown, value.shape))}]"
