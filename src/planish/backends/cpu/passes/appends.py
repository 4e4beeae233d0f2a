"""Finds the KV caches that can grow in place. `cpu/kv_cache.py` compiles their updates."""

from __future__ import annotations

from planish.backends.cpu.kv_cache import with_item
from planish.ir import dims, expr
from planish.ir.dims import Dim, Symbol
from planish.ir.expr import TRUE, Load, Select
from planish.ir.graph import Append, Graph, Map
from planish.rewrite.rewriter import Rewriter


def recognise_appends(graph: Graph) -> Graph:
    """Make an `Append` of each output that is an input of any length, and then something more."""
    inputs, outputs = set(graph.inputs), set(graph.outputs)

    def recognised(node: Map) -> Append | None:
        if not (node.output in outputs and isinstance(node.body, Select)):
            return None
        past = node.body.then
        if not (isinstance(past, Load) and past.value in inputs and past.index == node.axes):
            return None
        for axis, (at, length) in enumerate(zip(node.axes, past.value.shape, strict=True)):
            is_first_part = node.body.condition is past.mask is expr.less(at, length)
            shape = node.output.shape
            if is_first_part and _grows(length, shape[axis]):
                new = dims.fresh_indices(with_item(shape, axis, shape[axis] - length))
                target = with_item(new, axis, length + new[axis])
                update = node.inlined(Load(node.output, target, TRUE))
                parts = (dims.indices_in(new), target, update, TRUE, None, axis)
                return Append(node.output, past, *parts, origins=node.origins)
        return None

    return Rewriter(graph).replace_maps(recognised)


def _grows(before: Dim, after: Dim) -> bool:
    """Padding to a set length may as well cut."""
    return isinstance(before, Symbol) and dims.at_most(before, after)
