"""Transposes the keys of attention that uses FMAs, so that neighbouring keys are contiguous.

Otherwise the keys that neighbouring threads want all lie in one bank of shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence

from planish.backends.gpu.codegen.float32 import uses_fmas
from planish.backends.kernel import by_falling_stride
from planish.executable.gpu.target import Target
from planish.ir import dims
from planish.ir.dims import Index
from planish.ir.expr import Expr
from planish.ir.graph import Graph
from planish.ir.reductions import Attend
from planish.ir.terms import swapped
from planish.rewrite.rewriter import Rewriter

_FEW_QUERIES = 16


def transpose_keys(graph: Graph, target: Target) -> Graph:
    rewriter = Rewriter(graph)

    def transposed(attend: Attend, axes: Sequence[Index]) -> Expr | None:
        product = attend.product
        if not uses_fmas(product, target):
            return None
        if dims.at_most(dims.extent_of(attend.roles(axes).rows), _FEW_QUERIES):
            return None  # The copy of a KV cache would cost more than it saves.
        order = [i for i in (*axes, *product.over, *attend.over) if i in product.right.variables]
        if by_falling_stride(order, product.right)[-1:] == [*attend.over]:
            return None
        new = product.rebuild([product.left, rewriter.staged(order, product.right)])
        return swapped(attend, product, new)

    return rewriter.replace_anchors(Attend, transposed)
