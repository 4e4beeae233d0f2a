"""Inlines what `fuse` stores only to save arithmetic: on a GPU, launches and traffic cost more.

That makes one kernel of a QK-norm and its rotation, and of a concatenation and its pieces.
"""

from __future__ import annotations

from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.expr import TRUE, Expr, Load
from planish.ir.graph import Graph, Map
from planish.ir.reductions import anchor_of, reductions_in
from planish.rewrite.analysis import cost_of, has_checks
from planish.rewrite.rewriter import Rewriter, replace_loads

_MOST_COST = 64
"""Of what one element takes to compute again, in the units of `cost_of`."""
_MOST_COST_OF_BROADCAST = 2
_MOST_LOADS = 16
_MOST_LEVELS = 48
_LONGEST_ROW = 1024


def inline_into_only_user(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    current: dict[object, Map] = {}

    def changed(node: Map) -> Map:
        if anchor_of(node.body) is None and node.output not in rewriter.weights:
            for value in node.inputs:
                source = current.get(value)
                if source and rewriter.only_user(value) and value not in rewriter.weights:
                    node = _inlined(source, node) or node
        current[node.output] = node
        return node

    return rewriter.replace_maps(changed)


def _inlined(source: Map, user: Map) -> Map | None:
    x, loads = source.body, [load for load in user.loads if load.value is source.output]
    if anchor_of(x) is not None or not x.dtype.is_float or has_checks(x):
        return None
    if x.height + user.body.height > _MOST_LEVELS:
        return None
    is_gathered = any(not isinstance(i, int) and i.reads_memory for y in loads for i in y.index)
    if is_gathered or not (_is_row_statistic if x.loops else _is_cheap)(source, user, loads):
        return None

    def element(load: Load) -> Expr | None:
        if load.value is not source.output:
            return None
        if not x.loops:
            return source.inlined(load)
        return expr.select(load.mask, source.inlined(Load(load.value, load.index, TRUE)), 0)

    return replace(replace_loads(user, element), origins=source.origins + user.origins)


def _is_row_statistic(source: Map, user: Map, loads: list[Load]) -> bool:
    """Tell whether all the loads take one number for each of the user's short rows."""
    if user.output.size == 1 or user.body.loops or len({load.index for load in loads}) != 1:
        return False
    *outer, last = dims.indices_in(user.axes)
    index = [i for i in loads[0].index if i != 0]
    is_whole = index == outer and source.output.size == dims.extent_of(outer)
    lengths = {last.extent, *(x.extent for x in reductions_in(source.body))}
    return is_whole and len(lengths) == 1 and dims.at_most(last.extent, _LONGEST_ROW)


def _is_cheap(source: Map, user: Map, loads: list[Load]) -> bool:
    if any(source.output is x.value for x in expr.loads_in(*reductions_in(user.body))):
        return False
    if len(loads) * len(source.loads) > _MOST_LOADS:
        return False
    axes = frozenset(dims.indices_in(user.axes))
    if all(axes <= load.variables for load in loads):
        return cost_of(source.body) * len(loads) <= _MOST_COST
    return len(source.loads) <= 1 and cost_of(source.body) <= _MOST_COST_OF_BROADCAST
