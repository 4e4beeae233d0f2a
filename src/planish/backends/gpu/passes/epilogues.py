"""Fuses an epilogue that a reshape keeps apart from its matmul, as after a grouped convolution."""

from __future__ import annotations

from dataclasses import replace

from planish.ir import dims, expr, row_major
from planish.ir.expr import TRUE, Load
from planish.ir.graph import Graph, Map
from planish.ir.reductions import anchor_of
from planish.ir.terms import substitute, swapped
from planish.rewrite.rewriter import Rewriter


def fuse_reshaped_epilogues(graph: Graph) -> Graph:
    """The epilogue's result is stored in the matmul's shape, and its users read it as a view."""
    rewriter = Rewriter(graph)

    def fused(node: Map, load: Load) -> Map | None:
        value, shape = load.value, node.output.shape
        source = graph.producers.get(value)
        if (
            not (isinstance(source, Map) and rewriter.only_user(value))
            or anchor_of(source.body) is None
        ):
            return None
        is_reshape = row_major.flatten(load.index, value.shape) == row_major.flatten(
            node.axes, shape
        )
        if not is_reshape or value.shape == shape or value.size != node.output.size:
            return None
        if load.mask is not TRUE or sum(x.value is value for x in node.loads) > 1:
            return None
        at = row_major.unflatten(row_major.flatten(source.axes, value.shape), shape)
        moved = {axis: i for axis, i in zip(node.axes, at, strict=True) if dims.indices_in([axis])}
        result = Load(replace(value, shape=()), (), TRUE)
        body = substitute(swapped(node.body, load, result), moved)
        body = swapped(body, result, rewriter.redirected(source).body)
        stored = rewriter.store(source.axes, body, node.output.dtype, source.origins + node.origins)
        view = Map(node.output, expr.load(stored, load.index))
        rewriter.inline(view)
        return view

    def changed(node: Map) -> Map | None:
        if node.body.loops or node.output in rewriter.pinned or node.output in rewriter.weights:
            return None
        loads = (x for x in node.loads if x.dtype.is_float and x.value not in rewriter.weights)
        return next(filter(None, (fused(node, load) for load in loads)), None)

    return rewriter.replace_maps(changed)
