"""Lay out the weights of each matrix product in the order in which its kernel reads them."""

from __future__ import annotations

from dataclasses import replace

from planish.backends.kernel import by_falling_stride
from planish.ir import dims, expr
from planish.ir.analysis import weight_values
from planish.ir.expr import Expr, Load, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import Dot, anchor_of
from planish.ir.terms import rewrite, substitute


def pack_weights(graph: Graph) -> Graph:
    """Depth goes innermost, in the order in which the other operand holds it."""
    weights = weight_values(graph)
    packed: dict[object, Value] = {}
    nodes: list[Node] = []

    def pack(node: Map, dot: Dot, load: Load) -> Expr:
        kept = [*dims.indices_in(node.axes), *by_falling_stride(dot.over, dot.left)]
        order = [index for index in kept if index in load.variables]
        shape = tuple(index.extent for index in order)
        size = dims.product(shape)
        if not isinstance(size, int) or len(order) < len(load.variables):
            return load
        is_packed = dims.flatten(load.index, load.value.shape) == dims.flatten(order, shape)
        if is_packed or size > dims.estimate(load.value.size):
            return load
        body = substitute(load, dict(zip(order, dims.axes(shape), strict=True)))
        if (body, shape) not in packed:
            packed[body, shape] = Value(load.value.dtype, shape)
            nodes.append(Map(packed[body, shape], body, origins=node.origins))
        return expr.load(packed[body, shape], order)

    for node in graph.nodes:
        dot = anchor_of(node.body) if isinstance(node, Map) else None
        if isinstance(node, Map) and isinstance(dot, Dot) and node.output not in weights:
            roles, right = dot.roles(dims.indices_in(node.axes)), dot.right
            if roles.columns and isinstance(right, Load) and weights.issuperset(_sources(right)):
                new = Dot(dot.over, dot.left, pack(node, dot, right), dot.precision)
                node = replace(
                    node, body=rewrite(node.body, lambda t, _: new if t is dot else None)
                )
        nodes.append(node)
    return graph.with_nodes(nodes)


def _sources(x: Expr) -> list[Value]:
    return [load.value for load in expr.loads_in(x)]
