"""Packs the weights of each matmul in the order in which its kernel reads them."""

from __future__ import annotations

from collections.abc import Sequence

from planish.backends.gpu.codegen.float32 import uses_fmas
from planish.backends.kernel import by_falling_stride, stride_in
from planish.executable.gpu.target import Target
from planish.ir import dims, expr, row_major
from planish.ir.dims import Index
from planish.ir.expr import Expr, Load
from planish.ir.graph import Graph
from planish.ir.reductions import Dot, Roles
from planish.rewrite.rewriter import Rewriter

_FEWEST_ROWS = 32


def pack_weights(graph: Graph, target: Target) -> Graph:
    """Depth takes the other operand's order. Tensor cores read along it, plain FMAs across it."""
    rewriter = Rewriter(graph)

    def packed(dot: Dot, axes: Sequence[Index]) -> Expr | None:
        load, roles = dot.right, dot.roles(axes)
        batch, rows, columns = roles
        if not (isinstance(load, Load) and columns):
            return None
        if not (rewriter.is_weight(load) or _pays_on_each_call(dot, roles)):
            return None
        depth = by_falling_stride(dot.over, dot.left)
        is_across = rows and uses_fmas(dot, target)
        kept = [*batch, *depth, *columns] if is_across else [*batch, *columns, *depth]
        order = [index for index in kept if index in load.variables]
        size = dims.extent_of(order)
        if not isinstance(size, int) or len(order) < len(load.variables):
            return None
        wanted = row_major.flatten(order, [index.extent for index in order])
        is_packed = row_major.flatten(load.index, load.value.shape) == wanted
        if is_packed or size > dims.estimate(load.value.size):
            return None
        stored = rewriter.store(order, load, load.value.dtype)
        return dot.rebuild([dot.left, expr.load(stored, order)])

    return rewriter.replace_anchors(Dot, packed)


def _pays_on_each_call(dot: Dot, roles: Roles) -> bool:
    """Tell whether to pack filters that are inputs, which each tile would otherwise gather."""
    if len(dot.over) < 2 or dims.estimate(dims.extent_of(roles.rows)) < _FEWEST_ROWS:
        return False
    sides = by_falling_stride(dot.over, dot.left)[-1], roles.columns[-1]
    return 1 not in map(stride_in(dot.right, sides), sides)
