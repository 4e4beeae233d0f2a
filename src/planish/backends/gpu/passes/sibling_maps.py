"""Makes one kernel of two that treat neighbouring heads alike, as the rotations of Q and K do."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.expr import Apply, Cast, Expr, Load, Select, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import Reduce, anchor_of
from planish.ir.terms import substitute
from planish.rewrite.analysis import has_checks
from planish.rewrite.rewriter import Rewriter

_MOST_NODES_APART = 3


def merge_sibling_maps(graph: Graph) -> Graph:
    """The two results become neighbouring slices of one tensor."""
    rewriter = Rewriter(graph)
    nodes: list[Node] = []

    def is_free(node: Node) -> bool:
        if not isinstance(node, Map) or anchor_of(node.body) is not None or has_checks(node.body):
            return False
        return node.output not in rewriter.pinned and node.output not in rewriter.weights

    def merged_with_earlier(second: Map) -> Map | None:
        for place in reversed(range(max(len(nodes) - _MOST_NODES_APART, 0), len(nodes))):
            first = nodes[place]
            if not (isinstance(first, Map) and is_free(first)):
                continue
            if any(first.output in node.inputs for node in (*nodes[place + 1 :], second)):
                continue
            for axis in dims.indices_in(first.axes):
                if both := _joined(rewriter, first, second, axis):
                    del nodes[place]
                    return both
        return None

    for node in map(rewriter.redirected, graph.nodes):
        both = merged_with_earlier(node) if isinstance(node, Map) and is_free(node) else None
        nodes.append(both or node)
    return graph.with_nodes(nodes)


def _joined(rewriter: Rewriter, first: Map, second: Map, axis: Index) -> Map | None:
    """Join them along an axis, if the second reads on where the first stops, but for weights."""
    a, b, number, count = first.output, second.output, axis.number, axis.extent

    def along(shape: dims.Shape, item: dims.Dim) -> dims.Shape:
        return (*shape[:number], item, *shape[number + 1 :])

    if a.dtype is not b.dtype or len(a.shape) != len(b.shape):
        return None
    if along(a.shape, 0) != along(b.shape, 0) or not isinstance(count, int):
        return None
    both = Value(a.dtype, along(a.shape, count + b.shape[number]))
    at = dims.axes(both.shape)[number]
    is_first = expr.less(at, count)
    done: dict[tuple[Any, Any], Expr | None] = {}

    def either(x: Any, y: Any) -> Expr | None:
        if (x, y) not in done:
            done[x, y] = x if x is y else unlike(x, y)
        return done[x, y]

    def unlike(x: Any, y: Any) -> Expr | None:
        if isinstance(x, Load) and isinstance(y, Load):
            is_weight = rewriter.is_weight(x) and rewriter.is_weight(y) and x.dtype is y.dtype
            return expr.branch(is_first, x, y) if is_weight else None
        if isinstance(x, Reduce) and isinstance(y, Reduce):
            if x.op is not y.op or [i.extent for i in x.over] != [i.extent for i in y.over]:
                return None
            y = x.rebuild([substitute(y.body, dict(zip(y.over, x.over, strict=True)))])
        elif not isinstance(x, Apply | Cast | Select) or _operation(x) != _operation(y):
            return None
        children = [*map(either, x.children, y.children)]
        return None if None in children else x.rebuild(children)

    later = dict.fromkeys(dims.indices_in([second.axes[number]]), at - count)
    body = either(substitute(first.body, {axis: at}), substitute(second.body, later))
    if body is None or rewriter.is_weight(body) or at not in body.variables:
        return None
    for node, start in (first, 0), (second, count):
        view = expr.load(both, along(node.axes, node.axes[number] + start))
        rewriter.inline(replace(node, body=view))
    return Map(both, body, origins=first.origins + second.origins)


def _operation(x: Any) -> tuple[object, ...]:
    return type(x), getattr(x, "op", None), getattr(x, "to", None)
