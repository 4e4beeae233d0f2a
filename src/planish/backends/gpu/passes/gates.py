"""Fuse a gate (GEGLU, SwiGLU) into the matrix product that makes both of its halves.

The kernel then has two `Dot`s, which share their left operand and their roles.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from planish.ir import dims
from planish.ir.expr import TRUE, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import Dot, anchor_of, reductions_in
from planish.rewrite.analysis import pinned_values, replace_loads


def fuse_gates(graph: Graph) -> Graph:
    users = Counter(value for node in graph.nodes for value in node.inputs)
    pinned = pinned_values(graph)

    def fused(gate: Map, value: Value) -> Map | None:
        product = graph.producers.get(value)
        halves = [load for load in gate.loads if load.value is value]
        if users[value] > 1 or value in pinned or len(halves) != 2 or not isinstance(product, Map):
            return None
        if value.size != 2 * gate.output.size or not isinstance(anchor_of(product.body), Dot):
            return None
        if len(reductions_in(product.body)) > 1 or any(x.mask is not TRUE for x in halves):
            return None
        node = replace_loads(gate, lambda x: product.inlined(x) if x.value is value else None)
        axes = dims.indices_in(gate.axes)
        match reductions_in(node.body):
            case [Dot() as a, Dot() as b] if a.left is b.left and a.variables == b.variables:
                if a.variables.issuperset(axes) and not a.roles(axes).batch:
                    return replace(node, origins=product.origins + gate.origins)
        return None

    def changed(node: Node) -> Node:
        if not isinstance(node, Map) or node.body.loops:
            return node
        return next(filter(None, (fused(node, value) for value in node.inputs)), node)

    return graph.with_nodes(map(changed, graph.nodes))
