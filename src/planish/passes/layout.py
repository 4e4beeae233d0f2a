"""Chooses the memory layout, that is the order of the axes, of each stored value.

A matmul writes its columns innermost and prefers to read along its depth, which makes convolutions
channels-last. Everything else keeps the order of what it reads. No copy is added.
"""

from __future__ import annotations

from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.expr import Load, Value
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Attend, Dot, anchor_of, outer_loads
from planish.ir.terms import substitute, variables_of
from planish.numerics.integer_operands import Steps
from planish.rewrite.rewriter import Rewriter
from planish.rewrite.uses import Uses

_FEW_CHANNELS = 4
"""An image with no more is best made plane by plane, and interleaved when it is padded."""


def choose_layouts(graph: Graph) -> Graph:
    rewriter, wanted = Rewriter(graph), _wanted_innermost(graph)

    def reordered(node: Map) -> Map | None:
        if node.output in rewriter.pinned:
            return None
        order = _order(node, wanted.get(node.output, []), rewriter)
        if order == sorted(order):
            return None
        new = _permuted(node, order)
        rewriter.redirect(
            node.output, lambda x: expr.load(new.output, [x.index[axis] for axis in order], x.mask)
        )
        return new

    return rewriter.replace_maps(reordered)


def _wanted_innermost(graph: Graph) -> dict[Value, list[int]]:
    """Return the axes along which each operand of a matmul, or bias of attention, is read."""
    wanted: dict[Value, list[int]] = {}
    for node in graph.nodes:
        anchor = anchor_of(node.body) if isinstance(node, Map) else None
        if anchor is None:
            continue
        for load in _read_along_the_sum(anchor):
            used = [set(dims.indices_in(variables_of(i))) for i in load.index]
            depth = [axis for axis, by in enumerate(used) if by and by <= set(anchor.over)]
            if dims.estimate(dims.product(load.value.shape[a] for a in depth)) > _FEW_CHANNELS:
                wanted.setdefault(load.value, depth)
    return wanted


def _read_along_the_sum(anchor: Dot | Attend) -> list[Load]:
    if isinstance(anchor, Attend):
        return outer_loads(anchor.score)
    steps = Steps.of(anchor.left, anchor.over)
    left = anchor.left if steps is None else steps.codes
    return [left] if isinstance(left, Load) else []


def _order(node: Map, wanted: list[int], uses: Uses) -> list[int]:
    anchor = anchor_of(node.body)
    roles = None if anchor is None else anchor.roles(dims.indices_in(node.axes))
    if isinstance(anchor, Dot) and roles is not None and roles.columns:
        grouped = uses.is_weight(anchor.right)
        last = [index.number for index in (roles.batch if grouped else ()) + roles.columns]
    elif isinstance(anchor, Attend) and roles is not None:
        # Heads that were split from a projection are merged again, so the query's order suits.
        queries = [_order_in(load, node) for load in expr.loads_in(anchor.product.left)]
        last = (wanted or next(iter(queries), [])) + [index.number for index in roles.columns]
    else:
        last = wanted or _order_of_input(node, uses.weights)
    ranks = {axis: rank for rank, axis in enumerate(last)}
    movable = [index.number for index in dims.indices_in(node.axes)]
    placed = dict(zip(movable, sorted(movable, key=lambda axis: ranks.get(axis, -1)), strict=True))
    return [placed.get(axis, axis) for axis in range(len(node.axes))]


def _order_of_input(node: Map, weights: set[Value]) -> list[int]:
    """Return the node's axes in the order in which its largest input holds them."""
    axes = dims.indices_in(node.axes)
    full = [load for load in node.loads if variables_of(*load.index).issuperset(axes)]
    if not full:
        return []

    def importance(x: Load) -> tuple[bool, int]:
        return x.value not in weights, dims.estimate(x.value.size)

    return _order_in(max(full, key=importance), node)


def _order_in(load: Load, node: Map) -> list[int]:
    def place(axis: Index) -> int:
        return max((n for n, i in enumerate(load.index) if axis in variables_of(i)), default=-1)

    return [axis.number for axis in sorted(dims.indices_in(node.axes), key=place)]


def _permuted(node: Map, order: list[int]) -> Map:
    output = replace(node.output, shape=tuple(node.output.shape[axis] for axis in order))
    pairs = zip((node.axes[axis] for axis in order), dims.axes(output.shape), strict=True)
    body = substitute(node.body, {old: new for old, new in pairs if isinstance(old, Index)})
    return replace(node, output=output, body=body)
