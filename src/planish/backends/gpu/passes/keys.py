"""Lay out the keys of float32 attention as plain FMAs read them: across their depth.

Read along it, the keys that neighbouring threads want all lie in one bank of shared memory.
"""

from __future__ import annotations

from dataclasses import replace

from planish.backends.kernel import by_falling_stride
from planish.ir import dims
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Attend, anchor_of
from planish.ir.terms import swapped
from planish.rewrite.staging import Stager


def transpose_keys(graph: Graph) -> Graph:
    stager = Stager(graph)

    def change(node: Map) -> Map:
        attend, axes = anchor_of(node.body), dims.indices_in(node.axes)
        if not isinstance(attend, Attend) or attend.product.precision.bits <= 16:
            return node
        product = attend.product
        order = [i for i in (*axes, *product.over, *attend.over) if i in product.right.variables]
        if by_falling_stride(order, product.right)[-1:] == [*attend.over]:
            return node
        new = product.rebuild([product.left, stager.staged(order, product.right)])
        return replace(node, body=swapped(node.body, product, new))

    return stager.rewritten(change)
