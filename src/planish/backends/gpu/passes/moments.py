"""Computes a mean and a variance in one kernel, where fusion has left them in two.

That is so in group and instance norms, whose sums are too long for the kernel that applies them.
"""

from __future__ import annotations

from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.expr import Apply, Expr, Load, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import Reduce, anchor_of
from planish.ir.scalar import Op
from planish.ir.terms import substitute
from planish.rewrite.rewriter import Rewriter, replace_loads

_MOST_NODES_APART = 2


def fuse_mean_and_variance(graph: Graph) -> Graph:
    """Store the two reductions as the halves of one tensor."""
    rewriter = Rewriter(graph)
    nodes: list[Node] = []

    def pair_with_earlier(second: Map) -> bool:
        for place in reversed(range(max(len(nodes) - _MOST_NODES_APART, 0), len(nodes))):
            first = nodes[place]
            if not (isinstance(first, Map) and _are_alike(first, second)):
                continue
            if not rewriter.pinned.isdisjoint([first.output, second.output]):
                continue
            both = Value(first.output.dtype, (2, *first.output.shape))
            halves = [expr.load(both, [which, *first.axes]) for which in (0, 1)]
            found = _partial_sums(first, second, halves) or _dependent(first, second, halves)
            if found is not None:
                stored, result = found
                rewriter.inline(replace(first, body=halves[0]))
                rewriter.inline(replace(second, body=result))
                nodes[place:] = [
                    _stacked(both, first, second, stored),
                    *map(rewriter.redirected, nodes[place + 1 :]),
                ]
                return True
        return False

    for node in map(rewriter.redirected, graph.nodes):
        if not (isinstance(node, Map) and pair_with_earlier(node)):
            nodes.append(node)
    return graph.with_nodes(nodes)


def _are_alike(first: Map, second: Map) -> bool:
    a, b = first.output, second.output
    reduce_plainly = all(x.body.loops and anchor_of(x.body) is None for x in (first, second))
    return a.shape == b.shape and a.dtype is b.dtype is a.dtype.compute and reduce_plainly


def _partial_sums(first: Map, second: Map, halves: list[Expr]) -> tuple[Expr, Expr] | None:
    """Sums of x and of (x - mean)², for a mean that is not yet known.

    Squares are taken about the part's own mean instead, and are moved to the real one on loading.
    Returns what to store, and what the second sum then is.
    """
    match first.body, second.body:
        case (
            Reduce(op=Op.add) as total,
            Reduce(op=Op.add, body=Apply(op=Op.mul, operands=(Apply(op=Op.sub) as d, again))) as sq,
        ) if d is again and total.dtype.is_float:
            x, mean = d.operands
            if [i.extent for i in total.over] != [i.extent for i in sq.over]:
                return None
            renamed = substitute(total.body, dict(zip(total.over, sq.over, strict=True)))
            if renamed is not x or not mean.variables.isdisjoint(sq.over):
                return None
            count = dims.maximum(total.extent, 1)
            centered, shift = x - total / count, halves[0] / count - mean
            squares = Reduce(Op.add, sq.over, centered * centered)
            return squares, halves[1] + shift * shift * total.extent
    return None


def _dependent(first: Map, second: Map, halves: list[Expr]) -> tuple[Expr, Expr] | None:
    """A second reduction of the same data, which needs the result of the first."""
    own = expr.load(first.output, first.axes)
    uses: list[Load] = [load for load in second.loads if load.value is first.output]
    if uses != [own] or not {*second.inputs} <= {*first.inputs, first.output}:
        return None
    return replace_loads(second, lambda load: first.body if load is own else None).body, halves[1]


def _stacked(both: Value, first: Map, second: Map, stored: Expr) -> Map:
    which, *axes = dims.axes(both.shape)
    moved = dict(zip(dims.indices_in(first.axes), dims.indices_in(axes), strict=True))
    halves = (substitute(body, moved) for body in (first.body, stored))
    origins = tuple(dict.fromkeys(first.origins + second.origins))
    return Map(both, expr.select(expr.equal(which, 0), *halves), origins=origins)
