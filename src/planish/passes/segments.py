"""Groups kernels into segments, each of which runs with no return to Python."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

from planish.ir.control import HostCall
from planish.ir.expr import Value
from planish.ir.graph import Compute, Graph, Node, Segment
from planish.rewrite.analysis import has_checks
from planish.rewrite.driver import whole_program
from planish.rewrite.uses import Uses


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
    uses = Uses(rest)
    results = tuple(x.output for x in hoisted if uses.users[x.output] or x.output in uses.pinned)
    return rest.with_nodes([Segment(tuple(hoisted), results, prepares=True), *rest.nodes])


def cut_segments(graph: Graph) -> Graph:
    nodes: list[Node] = []
    uses = Uses(graph)

    def is_final(node: Node) -> bool:
        """A host call that only makes outputs goes last, so that it cuts no segment in two."""
        is_call = isinstance(node, HostCall) and not node.binds_sizes
        return is_call and not any(uses.users[value] for value in node.outputs)

    ordered = sorted(graph.nodes, key=is_final)
    for is_compute, group in groupby(ordered, lambda node: isinstance(node, Compute)):
        if not is_compute:
            nodes += group
            continue
        kernels = tuple(node for node in group if isinstance(node, Compute))
        inside = set(kernels)
        results = tuple(
            node.output
            for node in kernels
            if node.output in uses.pinned or not inside.issuperset(uses.users[node.output])
        )
        nodes.append(Segment(kernels, results))
    return graph.with_nodes(nodes)
