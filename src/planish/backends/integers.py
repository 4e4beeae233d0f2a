"""Rewrites of an integer `Dot` that both devices need: operand types, and zero points."""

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
from planish.rewrite.rewriter import Rewriter


def convert_quantized_activations(graph: Graph, dtype: DType) -> Graph:
    """Store the left operands of integer matmuls as `dtype`, which the instruction takes.

    Their other users convert back as they load, so nothing is copied.
    """
    lefts = (_left_operand(node, dtype) for node in graph.nodes)
    wanted = {codes.value for _, codes in filter(None, lefts)}
    if not wanted:
        return graph
    rewriter = Rewriter(graph)
    converted: dict[Value, Value] = {}

    def changed(node: Map) -> Map:
        if left := _left_operand(node, dtype):
            steps, codes = left
            if codes.value not in converted:  # It is not the output of a map of this graph.
                axes = dims.axes(codes.value.shape)
                element = recode(expr.load(codes.value, axes), dtype)
                converted[codes.value] = rewriter.store(axes, element, dtype)
            load = expr.load(converted[codes.value], codes.index, codes.mask)
            operand = steps.recoded(dtype)._replace(codes=load).as_type()
            node = replace(node, body=node.body.rebuild([operand, node.body.children[1]]))
        if node.output in wanted:
            element = recode(expr.cast(node.body, node.output.dtype), dtype)
            value = converted[node.output] = rewriter.store(node.axes, element, dtype)
            node = replace(node, body=recode(expr.load(value, node.axes), node.body.dtype))
        return node

    return rewriter.replace_maps(changed)


def _left_operand(node: Node, unless: DType) -> tuple[Steps, Load] | None:
    if not (isinstance(node, Map) and isinstance(node.body, Dot) and node.body.dtype.is_integer):
        return None
    steps = Steps.of(node.body.left, node.body.over)
    if steps is None or not isinstance(steps.codes, Load) or steps.codes.value.dtype is unless:
        return None
    return steps, steps.codes


def excess(
    left: Steps, right: Steps, over: Sequence[Index], axes: Sequence[Index], rewriter: Rewriter
) -> Expr:
    """Return the zero points' correction, to subtract from a matmul of the `filled` values.

    (a - za)(b - zb) = ab - za(b - zb) - zb a. The sums over one operand are stored.
    """

    def staged(x: Expr) -> Expr:
        return rewriter.staged([axis for axis in axes if axis in x.variables], x)

    def weighted_sum(zero: Expr, terms: Expr) -> Expr:
        if zero is NOTHING:
            return zero
        total = Reduce(Op.add, tuple(over), terms)
        return zero * staged(total) if zero.reads_memory else staged(zero * total)

    of_columns = weighted_sum(left.zero, right.as_type())
    return of_columns + weighted_sum(right.zero, expr.cast(left.filled, DType.int32))
