"""What the back ends share for an integer `Dot`, whose instructions take no zero points."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import Dot, Reduce
from planish.ir.scalar import Op
from planish.numerics.integer_operands import NOTHING, Steps, recode
from planish.rewrite.staging import Stager


def recode_left_operands(graph: Graph, dtype: DType) -> Graph:
    """Have left operands stored as `dtype`. Other users convert back, so nothing is copied."""
    lefts = {node: left for node in graph.nodes if (left := _left_operand(node, dtype))}
    if not lefts:
        return graph
    recoded = {codes.value: replace(codes.value, dtype=dtype) for _, codes in lefts.values()}
    nodes: list[Node] = []
    done: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node, Map) and node in lefts:
            steps, codes = lefts[node]
            value = recoded[codes.value]
            if value not in done:
                done.add(value)
                element = expr.load(codes.value, dims.axes(value.shape))
                nodes.append(Map(value, recode(element, dtype), origins=node.origins))
            steps = steps.recoded(dtype)._replace(codes=expr.load(value, codes.index, codes.mask))
            node = replace(node, body=node.body.rebuild([steps.as_type(), node.body.children[1]]))
        if isinstance(node, Map) and node.output in recoded:
            value = recoded[node.output]
            done.add(value)
            stored = expr.cast(node.body, node.output.dtype)
            nodes.append(replace(node, output=value, body=recode(stored, dtype)))
            node = replace(node, body=recode(expr.load(value, node.axes), node.body.dtype))
        nodes.append(node)
    return graph.with_nodes(nodes)


def _left_operand(node: Node, unless: DType) -> tuple[Steps, Load] | None:
    if not (isinstance(node, Map) and isinstance(node.body, Dot) and node.body.dtype.is_integer):
        return None
    steps = Steps.of(node.body.left, node.body.over)
    if steps is None or not isinstance(steps.codes, Load) or steps.codes.value.dtype is unless:
        return None
    return steps, steps.codes


def excess(
    left: Steps, right: Steps, over: Sequence[Index], axes: Sequence[Index], stager: Stager
) -> Expr:
    """Return by how much the product of the `filled` codes exceeds that of the steps.

    (a - za)(b - zb) = ab - za(b - zb) - zb a. The sums over one operand are stored.
    """

    def staged(x: Expr) -> Expr:
        return stager.staged([axis for axis in axes if axis in x.variables], x)

    def weighted_sum(zero: Expr, terms: Expr) -> Expr:
        if zero is NOTHING:
            return zero
        total = Reduce(Op.add, tuple(over), terms)
        return zero * staged(total) if zero.reads_memory else staged(zero * total)

    of_columns = weighted_sum(left.zero, right.as_type())
    return of_columns + weighted_sum(right.zero, expr.cast(left.filled, DType.int32))
