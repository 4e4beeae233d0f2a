"""Fuses a gate (GEGLU, SwiGLU) into the matmul that computes both of its halves.

The kernel then has two `Dot`s, which share their left operand and their roles.
"""

from __future__ import annotations

from dataclasses import replace

from planish.ir import dims
from planish.ir.expr import TRUE, Value
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Dot, anchor_of, reductions_in
from planish.rewrite.rewriter import Rewriter, replace_loads


def fuse_gates(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)

    def fused(gate: Map, value: Value) -> Map | None:
        matmul = graph.producers.get(value)
        halves = [load for load in gate.loads if load.value is value]
        if not (rewriter.only_user(value) and len(halves) == 2 and isinstance(matmul, Map)):
            return None
        if value.size != 2 * gate.output.size or not isinstance(anchor_of(matmul.body), Dot):
            return None
        if len(reductions_in(matmul.body)) > 1 or any(x.mask is not TRUE for x in halves):
            return None
        node = replace_loads(gate, lambda x: matmul.inlined(x) if x.value is value else None)
        axes = dims.indices_in(gate.axes)
        match reductions_in(node.body):
            case [Dot() as a, Dot() as b] if a.left is b.left and a.variables == b.variables:
                if a.variables.issuperset(axes) and not a.roles(axes).batch:
                    return replace(node, origins=matmul.origins + gate.origins)
        return None

    def changed(node: Map) -> Map | None:
        candidates = () if node.body.loops else node.inputs
        return next(filter(None, (fused(node, value) for value in candidates)), None)

    return rewriter.replace_maps(changed)
