"""The Executable: all that a back end makes of one graph, as plain data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from planish.executable.guards import Guards
from planish.ir.dims import Shape
from planish.ir.dtypes import Array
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
        """The shapes of the inputs that are plain tensors, in numbers and symbols."""
        return [value.shape for value in self.graph.inputs if not isinstance(value, Boxed)]

    @property
    def weights(self) -> set[Value]:
        """The constants, and the prepared weights, that a call reads."""
        graph = self.graph
        used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
        return used.difference(graph.inputs, graph.producers)

    def without_weights(self, names: Set[str]) -> Executable:
        """Leave out the values of these constants, for `with_weights` to fill in."""
        constants: dict[Value, Any] = {
            value: None if value.name in names else x for value, x in self.graph.constants.items()
        }
        return replace(self, graph=replace(self.graph, constants=constants))

    def with_weights(self, arrays: Mapping[str, Array]) -> Executable:
        pairs: Iterable[tuple[Value, Any]] = self.graph.constants.items()
        constants = {value: arrays[value.name] if x is None else x for value, x in pairs}
        return replace(self, graph=replace(self.graph, constants=constants))

    def sealed(self, *, prepared: bool) -> Executable:
        """Drop the segments' nodes and, if the weights are `prepared`, all that makes them."""
        kept = [segment for segment in self.code if not (prepared and segment.prepares)]
        shells: dict[Any, Sealed] = {segment: Sealed.of(segment) for segment in kept}

        def seal(graph: Graph) -> Graph:
            nodes = tuple(shells.get(node) or node.with_graphs(seal) for node in graph.nodes)
            return replace(graph, nodes=nodes, constants={} if prepared else {**graph.constants})

        code: dict[Segment, Code] = {shell: self.code[each] for each, shell in shells.items()}
        return replace(self, graph=seal(self.graph), code=code)


def segments_of(graph: Graph) -> Iterator[Segment]:
    """Yield every segment, those of nested graphs too."""
    for node in graph.nodes:
        if isinstance(node, Segment):
            yield node
        for inner in node.graphs:
            yield from segments_of(inner)
