"""Passes that choose how the CPU stores values."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from planish.ir import dims, expr
from planish.ir.analysis import pinned_values, replace_loads, weight_values
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, Value
from planish.ir.graph import Compute, Graph, Map, Node
from planish.ir.reductions import anchor_of
from planish.ir.terms import variables_of


def widen_activations(graph: Graph) -> Graph:
    """Keep 16-bit activations in float32, which is what the CPU computes in."""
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
            if output.dtype in (DType.float16, DType.bfloat16) and output not in kept:
                wide[output] = replace(output, dtype=DType.float32)
                node = replace(node, output=wide[output])
        nodes.append(node)
    return graph.with_nodes(nodes)


def transpose_weights(graph: Graph) -> Graph:
    """Lay weights along the axis that their user's vectors run on, as a depthwise filter needs."""
    weights = weight_values(graph)
    nodes: list[Node] = []

    def along_vectors(node: Map, load: Load) -> Expr | None:
        inner = dims.indices_in(node.axes)[-1:]
        moving = [axis for axis, i in enumerate(load.index) if variables_of(i).intersection(inner)]
        if load.value not in weights or len(moving) != 1:
            return None
        shape = load.value.shape
        if dims.product(shape[moving[0] + 1 :]) == 1:
            return None
        order = sorted(range(len(shape)), key=moving.__contains__)
        copy = replace(load.value, shape=tuple(shape[axis] for axis in order))
        axes = dims.axes(copy.shape)
        body = expr.load(load.value, [axes[order.index(axis)] for axis in range(len(shape))])
        nodes.append(Map(copy, body, origins=node.origins))
        return expr.load(copy, [load.index[axis] for axis in order], load.mask)

    for node in graph.nodes:
        if isinstance(node, Map) and node.output not in weights and anchor_of(node.body) is None:
            node = replace_loads(node, partial(along_vectors, node))
        nodes.append(node)
    return graph.with_nodes(nodes)
