"""Lets float32 matmuls round their operands to TF32, if the user asked for it."""

from __future__ import annotations

from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.graph import Graph
from planish.ir.reductions import Attend, Dot, Tf32Dot
from planish.ir.terms import swapped
from planish.numerics.precision import Precision
from planish.rewrite.rewriter import Rewriter


def allow_tf32(graph: Graph, precision: Precision | None) -> Graph:
    """Both of attention's matmuls follow that of its queries and keys."""
    if precision is None or not precision.is_tf32:
        return graph

    def marked(anchor: Dot | Attend, dot: Dot) -> Expr | None:
        if dot.precision is not DType.float32 or type(dot) is not Dot:
            return None
        return swapped(anchor, dot, Tf32Dot(dot.over, dot.left, dot.right, dot.precision))

    graph = Rewriter(graph).replace_anchors(Dot, lambda dot, _: marked(dot, dot))
    return Rewriter(graph).replace_anchors(Attend, lambda x, _: marked(x, x.product))
