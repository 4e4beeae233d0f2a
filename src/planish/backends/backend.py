"""What every back end does: a graph goes in, and an Executable comes out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from planish import progress
from planish.executable.executable import Code, Executable, segments_of
from planish.executable.guards import Guards
from planish.ir import dims
from planish.ir.expr import Value
from planish.ir.graph import Compute, Graph, Segment
from planish.numerics.precision import Precision
from planish.rewrite.driver import Pipeline, optimise

_PIECE_BYTES = 64 << 20
"""Of the originals and what is made of them, together."""


class Backend(ABC):
    @abstractmethod
    def pipeline(self, precision: Precision | None = None) -> Pipeline:
        """Return every pass, in order."""

    @abstractmethod
    def compile(self, segments: Sequence[Segment]) -> Sequence[Code]:
        """Generate each segment's kernels and launches."""

    def build(self, graph: Graph, guards: Guards, precision: Precision | None = None) -> Executable:
        """Compile a graph as the builders made it."""
        return self.lower(optimise(graph, self.pipeline(precision)), guards)

    def lower(self, graph: Graph, guards: Guards) -> Executable:
        """Compile a graph that has been through the pipeline."""
        once = [segment for segment in segments_of(graph) if segment.prepares]
        graph = replace(graph, nodes=tuple(node for node in graph.nodes if node not in once))
        segments = [
            *(piece for each in once for piece in _pieces(each, graph.constants)),
            *segments_of(graph),
        ]
        progress.report("generating kernels")
        return Executable(graph, guards, dict(zip(segments, self.compile(segments), strict=True)))


def _pieces(segment: Segment, constants: Container[Value]) -> Iterator[Segment]:
    """Cut a segment that prepares weights, at places where nothing in its arena is alive.

    The runtime frees each piece's originals before the next, which keeps peak memory low.
    """
    results = set(segment.results)
    last_use = {value: place for place, node in enumerate(segment.nodes) for value in node.inputs}
    nodes: list[Compute] = []
    size = alive_until = 0
    for place, node in enumerate(segment.nodes):
        nodes.append(node)
        size += sum(_bytes_of(x) for x in node.inputs if x in constants and last_use[x] == place)
        if node.output in results:
            size += _bytes_of(node.output)
        else:
            alive_until = max(alive_until, last_use.get(node.output, 0))
        if node is segment.nodes[-1] or (size >= _PIECE_BYTES and place >= alive_until):
            made = tuple(each.output for each in nodes if each.output in results)
            yield replace(segment, nodes=tuple(nodes), results=made)
            nodes, size = [], 0


def _bytes_of(value: Value) -> int:
    return dims.estimate(value.size) * value.dtype.itemsize
