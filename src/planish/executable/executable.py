"""The Executable: all that a back end makes of one graph, as plain data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from planish.executable.guards import Guards
from planish.ir.dims import Shape
from planish.ir.expr import Value
from planish.ir.forms import Boxed
from planish.ir.graph import Graph, Sealed, Segment


class Code(Protocol):
    """The kernels and launches of one segment. It holds no weights."""

    def listing(self) -> Sequence[str]:
        """Return the generated source of each of the segment's nodes."""


@dataclass(frozen=True)
class Executable:
    graph: Graph
    """What a call runs: segments with their memory plans, and the host's steps between them."""
    guards: Guards
    code: Mapping[Segment, Code]
    """Of the graph's segments, and of those that prepare its weights, in order."""
    guard_code: Any = None
    """Native code that binds the sizes and checks the guards, if the back end makes any."""

    @cached_property
    def input_shapes(self) -> list[Shape]:
        """Of the inputs that are plain tensors. Each dimension is a number or a symbol."""
        return [value.shape for value in self.graph.inputs if not isinstance(value, Boxed)]

    @property
    def weights(self) -> set[Value]:
        """The constants, and the prepared weights, that a call reads."""
        graph = self.graph
        used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
        return used.difference(graph.inputs, graph.producers)

    def sealed(self) -> Executable:
        """Return only what a call needs once the weights are prepared."""
        shells: dict[Any, Sealed] = {each: Sealed.of(each) for each in segments_of(self.graph)}

        def seal(graph: Graph) -> Graph:
            nodes = tuple(shells.get(node) or node.with_graphs(seal) for node in graph.nodes)
            return replace(graph, nodes=nodes, constants={})

        code: dict[Segment, Code] = {shell: self.code[each] for each, shell in shells.items()}
        return replace(self, graph=seal(self.graph), code=code)


def segments_of(graph: Graph) -> Iterator[Segment]:
    """Yield every segment, those of nested graphs too."""
    for node in graph.nodes:
        if isinstance(node, Segment):
            yield node
        for inner in node.graphs:
            yield from segments_of(inner)
