"""A pass that keeps narrow float activations in float32, which is what the CPU computes in."""

from __future__ import annotations

from dataclasses import replace

from planish.ir import expr
from planish.ir.dtypes import FLOAT8, DType
from planish.ir.expr import Expr, Load, Value
from planish.ir.graph import Compute, Graph, Map, Node
from planish.rewrite.analysis import pinned_values, replace_loads, weight_values


def widen_activations(graph: Graph) -> Graph:
    kept = pinned_values(graph) | weight_values(graph)
    wide: dict[Value, Value] = {}

    def widened(load: Load) -> Expr | None:
        return Load(wide[load.value], load.index, load.mask) if load.value in wide else None

    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Compute):
            if not wide.keys().isdisjoint(node.inputs):
                node = replace_loads(node, widened)
            output = node.output
            is_float8 = isinstance(node, Map) and output.dtype in FLOAT8
            if (
                is_float8 or output.dtype in (DType.float16, DType.bfloat16)
            ) and output not in kept:
                wide[output] = replace(output, dtype=DType.float32)
                body = expr.cast(node.body, output.dtype) if is_float8 else node.body
                node = replace(node, output=wide[output], body=body)
        nodes.append(node)
    return graph.with_nodes(nodes)
