"""Lay out the weights of each matrix product in the order in which its kernel reads them."""

from __future__ import annotations

from dataclasses import replace

from planish.backends.kernel import by_falling_stride, stride_in
from planish.ir import dims, expr, row_major
from planish.ir.expr import Expr, Load
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Dot, Roles, anchor_of
from planish.ir.terms import swapped
from planish.rewrite.staging import Stager

_FEWEST_ROWS = 32


def pack_weights(graph: Graph) -> Graph:
    """Depth takes the other operand's order. Tensor cores read along it, plain FMAs across it."""
    stager = Stager(graph)

    def packed(node: Map, dot: Dot, load: Load) -> Expr:
        batch, rows, columns = dot.roles(dims.indices_in(node.axes))
        depth = by_falling_stride(dot.over, dot.left)
        is_across = rows and dot.precision.bits > 16
        kept = [*batch, *depth, *columns] if is_across else [*batch, *columns, *depth]
        order = [index for index in kept if index in load.variables]
        size = dims.extent_of(order)
        if not isinstance(size, int) or len(order) < len(load.variables):
            return load
        wanted = row_major.flatten(order, [index.extent for index in order])
        is_packed = row_major.flatten(load.index, load.value.shape) == wanted
        if is_packed or size > dims.estimate(load.value.size):
            return load
        return expr.load(stager.store(order, load, load.value.dtype), order)

    def change(node: Map) -> Map:
        dot = anchor_of(node.body)
        if not isinstance(dot, Dot) or not isinstance(dot.right, Load):
            return node
        roles = dot.roles(dims.indices_in(node.axes))
        if not (roles.columns and (stager.is_weight(dot.right) or _pays_on_each_call(dot, roles))):
            return node
        new = dot.rebuild([dot.left, packed(node, dot, dot.right)])
        return replace(node, body=swapped(node.body, dot, new))

    return stager.rewritten(change)


def _pays_on_each_call(dot: Dot, roles: Roles) -> bool:
    """It does for a convolution's fed filters, which each tile of rows would gather one by one."""
    if len(dot.over) < 2 or dims.estimate(dims.extent_of(roles.rows)) < _FEWEST_ROWS:
        return False
    sides = by_falling_stride(dot.over, dot.left)[-1], roles.columns[-1]
    return 1 not in map(stride_in(dot.right, sides), sides)
