"""Lays out attention's constant biases along the keys, as its tiles of scores read them."""

from __future__ import annotations

from collections.abc import Sequence

from planish.ir import dims, row_major
from planish.ir.dims import Index
from planish.ir.expr import Expr, load
from planish.ir.graph import Graph
from planish.ir.reductions import Attend, outer_loads
from planish.ir.terms import swapped
from planish.rewrite.rewriter import Rewriter


def pack_biases(graph: Graph) -> Graph:
    """A table of relative positions, as in windowed attention, comes with its heads innermost."""
    rewriter = Rewriter(graph)

    def packed(attend: Attend, axes: Sequence[Index]) -> Expr:
        for bias in filter(rewriter.is_weight, outer_loads(attend.score)):
            order = [index for index in (*axes, *attend.over) if index in bias.variables]
            step = dims.stride_along(row_major.flatten(bias.index, bias.value.shape), *attend.over)
            size = dims.extent_of(order)
            is_fixed = isinstance(size, int) and len(order) == len(bias.variables)
            if step not in (0, 1) and is_fixed and dims.at_most(size, bias.value.size):
                stored = rewriter.store(order, bias, bias.value.dtype)
                attend = swapped(attend, bias, load(stored, order))
        return attend

    return rewriter.replace_anchors(Attend, packed)
