"""Makes one kernel, with two results, of a residual sum and the norm that follows it."""

from __future__ import annotations

from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.dtypes import FLOAT8
from planish.ir.expr import TRUE, Apply, Cast, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import Dot, anchor_of, reductions_in
from planish.ir.scalar import Op
from planish.ir.terms import swapped
from planish.rewrite.analysis import has_checks
from planish.rewrite.rewriter import Rewriter, replace_loads
from planish.rewrite.uses import Uses

_LONGEST_ROW = 8192
"""It stays in registers, so the sum's operands are read once."""
_MOST_LEVELS = 48
_LEAST_DETACHED = 1 << 34
"""Multiplications. With fewer, our own matmul with the whole epilogue is as fast."""


def fuse_residual_norms(graph: Graph) -> Graph:
    """Put the sum right before the norm, and have the norm compute it afresh.

    The memory plan then holds for one kernel that stores both, which `paired_launches` makes.
    """
    graph = _detach_gates(graph)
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
        if isinstance(node, Map) and _is_norm(node):
            for source in [*filter(None, (residual(node, value) for value in node.inputs))][:1]:
                pairs[source], pairs[node] = [], [source, inlined(source, node)]
    return graph.with_nodes(x for node in graph.nodes for x in pairs.get(node, [node]))


def _detach_gates(graph: Graph) -> Graph:
    """Leave `residual + gate * y` to the next norm, where y is a matmul that a library does best.

    No library fuses a gate, so it would take a pass over memory of its own.
    """
    rewriter = Rewriter(graph)

    def detached(node: Map) -> Map | None:
        dot, output = anchor_of(node.body), node.output
        if not isinstance(dot, Dot) or dims.estimate(output.size * dot.extent) < _LEAST_DETACHED:
            return None
        norm = next(iter(rewriter.users[output]), None)
        if not (isinstance(norm, Map) and _is_norm(norm) and norm.output.shape == output.shape):
            return None
        # The model itself rounds y to its output's type.
        is_rounded = output.dtype.bits == 16 and dot.precision in (output.dtype, *FLOAT8)
        if not (is_rounded and _reads_rows(norm, output)) or has_checks(node.body):
            return None
        match node.body.operand if isinstance(node.body, Cast) else node.body:
            case Apply(op=Op.add, operands=terms):
                gated = [x for x in terms if x.loops and isinstance(x, Apply) and x.op is Op.mul]
                for y in (y for x in gated[:1] for y in x.operands if y.loops):
                    stored = rewriter.store(node.axes, y, output.dtype, node.origins)
                    return replace(node, body=swapped(node.body, y, expr.load(stored, node.axes)))
        return None

    return rewriter.replace_maps(detached)


def _is_norm(node: Map) -> bool:
    return node.body.loops and anchor_of(node.body) is None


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
