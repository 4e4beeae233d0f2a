"""What tools ask of a graph: the nodes nested in it, and its share of a call's inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from planish.ir.dims import Symbol
from planish.ir.graph import Graph, Node, Segment
from planish.ir.interpreter import sizes_of


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Yield every node, each after the ones inside it."""
    for node in graph.nodes:
        for inner in node.graphs:
            yield from all_nodes(inner)
        if isinstance(node, Segment):
            yield from node.nodes
        yield node


def inputs_for(graph: Graph, feeds: Mapping[str, Any]) -> list[Any]:
    return [feeds[value.name] for value in graph.inputs]


def sizes_for(graph: Graph, feeds: Mapping[str, Any]) -> dict[Symbol, int]:
    return dict(sizes_of(graph.inputs, inputs_for(graph, feeds)))
