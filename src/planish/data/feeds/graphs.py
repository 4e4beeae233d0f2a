"""Walks a graph's nested nodes, and binds a call's inputs to the graph's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from planish.ir.control import HostCall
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


def is_random(node: Node) -> bool:
    """Whether it is where unseeded random numbers come from."""
    return isinstance(node, HostCall) and node.function == "fresh_key"


def inputs_for(graph: Graph, feeds: Mapping[str, Any]) -> list[Any]:
    return [feeds[value.name] for value in graph.inputs]


def sizes_for(graph: Graph, feeds: Mapping[str, Any]) -> dict[Symbol, int]:
    return dict(sizes_of(graph.inputs, inputs_for(graph, feeds)))
