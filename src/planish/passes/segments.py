"""Group kernels into segments, each of which runs with no return to Python."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import groupby

from planish.ir.expr import Value
from planish.ir.graph import Compute, Graph, Node, Segment
from planish.rewrite.analysis import has_checks
from planish.rewrite.driver import whole_program


@whole_program
def hoist_weights(graph: Graph) -> Graph:
    """Move the work on weights, in nested graphs too, to the front and mark it to run once."""
    hoisted: list[Compute] = []

    def runs_once(node: Compute, weights: set[Value]) -> bool:
        """A check in a nested graph stays: a branch that is never taken must not fail the model."""
        if not weights.issuperset(node.inputs) or node.symbols:
            return False
        return node.output in graph.producers or not has_checks(*node.terms)

    def without_weights(inner: Graph, outer_weights: frozenset[Value]) -> Graph:
        weights = set(outer_weights)
        nodes: list[Node] = []
        for node in inner.nodes:
            if isinstance(node, Compute) and runs_once(node, weights):
                weights.add(node.output)
                hoisted.append(node)
            else:
                nodes.append(node.with_graphs(lambda g: without_weights(g, frozenset(weights))))
        return replace(inner, nodes=tuple(nodes))

    rest = without_weights(graph, frozenset(graph.constants))
    used = {*rest.outputs, *(value for node in rest.nodes for value in node.inputs)}
    results = tuple(node.output for node in hoisted if node.output in used)
    return rest.with_nodes([Segment(tuple(hoisted), results, prepares=True), *rest.nodes])


def cut_segments(graph: Graph) -> Graph:
    nodes: list[Node] = []
    uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])
    for is_compute, group in groupby(graph.nodes, lambda node: isinstance(node, Compute)):
        if not is_compute:
            nodes += group
            continue
        kernels = tuple(node for node in group if isinstance(node, Compute))
        inside = Counter(value for node in kernels for value in node.inputs)
        results = tuple(node.output for node in kernels if uses[node.output] > inside[node.output])
        nodes.append(Segment(kernels, results))
    return graph.with_nodes(nodes)
