"""Folds views and literals into their users, and eliminates common subexpressions."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.expr import TRUE, Const, Load, Value
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Reduction, anchor_of, reductions_in
from planish.ir.terms import Term, Visit, rewrite
from planish.rewrite.rewriter import Rewriter

_DEEPEST_INDEX = 6
"""Reshapes and transposes that do not cancel nest their divisions; past this a view is stored."""


def simplify(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    first_of: dict[object, Value] = {}

    def simplified(node: Map) -> Map:
        output = node.output
        if 0 in output.shape:  # Its strides are 0, which hides its axes from a schedule.
            node = replace(node, body=expr.const(0, output.dtype))
        if isinstance(node.body, Const):
            node = replace(node, body=expr.cast(node.body, output.dtype))
        if not _is_free(node):
            if (first := first_of.setdefault(_key_of(node), output)) is output:
                return node
            node = replace(node, body=expr.load(first, node.axes))
        rewriter.inline(node)
        return node

    return rewriter.replace_maps(simplified)


def _key_of(node: Map) -> object:
    """Return a key for equal maps. It ignores the names of a plain reduction's indices."""
    body = node.body
    if body.loops and anchor_of(body) is None:
        bound = [index for reduction in reductions_in(body) for index in reduction.over]
        renamed = {index: Index(-1 - n, index.extent) for n, index in enumerate(bound)}

        def rule(term: Term, visit: Visit) -> Any:
            if isinstance(term, Reduction):
                return term.rebind([*map(visit, term.over)], [*map(visit, term.children)])
            return renamed.get(term) if isinstance(term, Index) else None

        body = rewrite(body, rule)
    return body, node.output.dtype, node.output.shape


def _is_free(node: Map) -> bool:
    body = node.body
    if not isinstance(body, Load):
        return isinstance(body, Const)
    return body.mask is TRUE and all(
        isinstance(i, int) or (not i.reads_memory and dims.depth_of(i) <= _DEEPEST_INDEX)
        for i in body.index
    )
