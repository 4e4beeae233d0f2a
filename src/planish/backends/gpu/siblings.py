"""Make one wide matrix product of several that share their left operand, as Q, K and V do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from planish.ir import dims, expr
from planish.ir.analysis import pinned_values, replace_loads, weight_values
from planish.ir.dims import Dim, Index
from planish.ir.expr import Apply, Expr, Load, Value
from planish.ir.graph import Compute, Graph, Map, Node
from planish.ir.reductions import Dot
from planish.ir.scalar import Op
from planish.ir.terms import substitute

_MOST_SIBLINGS = 32
_WIDTH_MULTIPLE = 8
"""Keeps every part aligned for vector loads."""


@dataclass(frozen=True)
class _Linear:
    """x @ weight + bias, in terms of the product's axes and of `depth`."""

    product: Map
    last: Map
    depth: Index
    left: Expr
    weight: Expr
    bias: Expr

    @property
    def width(self) -> int:
        return dims.estimate(self.product.output.shape[-1])


def merge_sibling_products(graph: Graph) -> Graph:
    weights, pinned = weight_values(graph), pinned_values(graph)
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.inputs:
            users[value].append(node)
    families: dict[object, list[_Linear]] = defaultdict(list)
    for node in graph.nodes:
        linear = _linear(node, weights, users) if isinstance(node, Map) else None
        if linear is not None and pinned.isdisjoint([*node.outputs, linear.last.output]):
            output = linear.product.output
            families[linear.left, output.shape[:-1], output.dtype].append(linear)

    before: dict[Node, list[Map]] = {}
    views: dict[Value, Map] = {}
    for family in families.values():
        for start in range(0, len(family) - 1, _MOST_SIBLINGS):
            siblings = family[start : start + _MOST_SIBLINGS]
            before[siblings[0].product] = _merged(siblings, views)

    def through_view(load: Load) -> Expr | None:
        return views[load.value].inlined(load) if load.value in views else None

    # Weights go first, for a later sibling's may be made after the first sibling.
    nodes: list[Node] = []
    for node in sorted(graph.nodes, key=lambda node: weights.isdisjoint(node.outputs)):
        nodes += before.get(node, [])
        if isinstance(node, Compute) and not views.keys().isdisjoint(node.inputs):
            node = replace_loads(node, through_view)
        nodes.append(node)
    return graph.with_nodes(nodes) if views else graph


def _linear(node: Map, weights: set[Value], users: dict[Value, list[Node]]) -> _Linear | None:
    dot, output = node.body, node.output
    if not isinstance(dot, Dot) or len(dot.over) > 1 or output in weights or not output.shape:
        return None
    column, width, depth = node.axes[-1], output.shape[-1], Index(-1, dot.extent)
    if not isinstance(width, int) or width % _WIDTH_MULTIPLE or not isinstance(dot.extent, int):
        return None

    def is_weight(x: Expr, *indices: object) -> bool:
        sources = (load.value for load in expr.loads_in(x))
        return isinstance(x, Load) and x.variables == {*indices} and weights.issuperset(sources)

    left, weight = (substitute(x, {dot.over[0]: depth}) for x in (dot.left, dot.right))
    if not is_weight(weight, depth, column) or column in left.variables:
        return None
    if dot.precision is not output.dtype or depth not in left.variables:
        return None
    match users[output]:
        case [Map(body=Apply(op=Op.add, operands=operands)) as user]:
            own = expr.load(output, node.axes)
            bias = operands[1] if operands[0] is own else operands[0]
            is_alike = (user.output.shape, user.output.dtype) == (output.shape, output.dtype)
            if own in operands and is_alike and is_weight(bias, column):
                return _Linear(node, user, depth, left, weight, bias)
    return _Linear(node, node, depth, left, weight, expr.const(-0.0, dot.dtype))


def _merged(siblings: Sequence[_Linear], views: dict[Value, Map]) -> list[Map]:
    """Return the nodes of the wide product, and note each sibling as a view of it."""
    first = siblings[0]
    dtype, rows = first.product.output.dtype, first.product.output.shape[:-1]
    *starts, width = accumulate((sibling.width for sibling in siblings), initial=0)
    origins = tuple(dict.fromkeys(o for s in siblings for o in s.product.origins + s.last.origins))

    def joined(parts: Sequence[Expr], column: Dim, depth: Dim) -> Expr:
        result: Expr = expr.const(0, dtype)
        for sibling, start, part in zip(siblings, starts, parts, strict=True):
            part = substitute(part, {sibling.product.axes[-1]: column - start, first.depth: depth})
            inside = expr.in_range([column - start], [sibling.width])
            result = expr.select(inside, expr.only_if(inside, part), result)
        return result

    weight, bias = Value(dtype, (width, first.depth.extent)), Value(dtype.compute, (width,))
    product, total = Value(dtype, (*rows, width)), Value(dtype, (*rows, width))
    axes = dims.axes(product.shape)
    depth = dims.indices_in(dims.fresh_indices([first.depth.extent]))
    left = substitute(first.left, {first.depth: depth[0]})
    bodies = {
        weight: joined([s.weight for s in siblings], *dims.axes(weight.shape)),
        bias: joined([s.bias for s in siblings], dims.axes(bias.shape)[0], 0),
        product: Dot(depth, left, expr.load(weight, [axes[-1], *depth]), dtype),
        total: expr.load(product, axes) + expr.load(bias, axes[-1:]),
    }
    for sibling, start in zip(siblings, starts, strict=True):
        *row, column = sibling.last.axes
        output = sibling.last.output
        views[output] = Map(output, expr.load(total, [*row, column + start]))
    return [Map(value, body, origins=origins) for value, body in bodies.items()]
