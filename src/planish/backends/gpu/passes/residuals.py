"""Makes one kernel, with two results, of a residual sum and the norm that follows it."""

from __future__ import annotations

from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.expr import TRUE, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import anchor_of, reductions_in
from planish.rewrite.analysis import has_checks
from planish.rewrite.rewriter import replace_loads
from planish.rewrite.uses import Uses

_LONGEST_ROW = 8192
"""It stays in registers, so the sum's operands are read once."""
_MOST_LEVELS = 48


def fuse_residual_norms(graph: Graph) -> Graph:
    """Put the sum right before the norm, and have the norm compute it afresh.

    The memory plan then holds for one kernel that stores both, which `paired_launches` makes.
    """
    uses = Uses(graph)

    def residual(norm: Map, value: Value) -> Map | None:
        source = graph.producers.get(value)
        if not isinstance(source, Map) or value in uses.weights or not value.dtype.is_float:
            return None
        if source.body.loops or has_checks(source.body) or not source.body.reads_memory:
            return None
        is_first = uses.users[value][0] is norm and value.shape == norm.output.shape != ()
        is_shallow = source.body.height + norm.body.height <= _MOST_LEVELS
        return source if is_first and is_shallow and _reads_rows(norm, value) else None

    pairs: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(node, Map) and node.body.loops and anchor_of(node.body) is None:
            for source in [*filter(None, (residual(node, value) for value in node.inputs))][:1]:
                pairs[source], pairs[node] = [], [source, inlined(source, node)]
    return graph.with_nodes(x for node in graph.nodes for x in pairs.get(node, [node]))


def _reads_rows(norm: Map, value: Value) -> bool:
    """Tell whether it reads its own element of a value, and reduces along that element's row."""
    *row, last = norm.axes
    extent, loads = value.shape[-1], [load for load in norm.loads if load.value is value]
    reductions = reductions_in(norm.body)
    along = {last, *(x.over[0] for x in reductions)}
    return (
        expr.load(value, norm.axes) in loads
        and dims.at_most(extent, _LONGEST_ROW)
        and all(x.extent == extent and last not in x.variables for x in reductions)
        and all(x.mask is TRUE and [*x.index[:-1]] == row and x.index[-1] in along for x in loads)
    )


def inlined(source: Map, user: Map) -> Map:
    node = replace_loads(user, lambda x: source.inlined(x) if x.value is source.output else None)
    return replace(node, origins=tuple(dict.fromkeys(source.origins + user.origins)))
