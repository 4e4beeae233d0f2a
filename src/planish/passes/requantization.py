"""Simplifies the requantisation between one integer matmul and the next, once it is fused.

It runs for every output element, and could otherwise take longer than a matmul of little depth.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from planish.ir import dims, expr
from planish.ir.dtypes import DType
from planish.ir.expr import Apply, Cast, Const, Expr
from planish.ir.graph import Graph, Map
from planish.ir.scalar import Op
from planish.ir.terms import Term, Visit, rewrite, with_children
from planish.numerics import ranges
from planish.rewrite.rewriter import Rewriter

_PLAIN_SCALES = (2.0**-40, 2.0**40)
"""Dividing weights by one of these early makes nothing overflow."""


def shorten_requantization(graph: Graph) -> Graph:
    if not any(value.dtype.is_integer and value.dtype.itemsize == 1 for value in graph.producers):
        return graph
    rewriter = Rewriter(graph)

    def shortened(node: Map) -> Map:
        def rule(term: Term, visit: Visit) -> Any:
            if not isinstance(term, Expr):
                return term
            x = with_children(term, map(visit, term.children))
            x = _without_relu(_with_folded_scale(x, node, rewriter))
            return _without_zero_point(_without_narrowing(x))

        return replace(node, body=rewrite(node.body, rule))

    return rewriter.replace_maps(shortened)


def _operands(x: Expr, *ops: Op) -> tuple[Expr, ...]:
    return x.operands if isinstance(x, Apply) and x.op in ops else ()


def _plain_scale(x: Expr) -> Const | None:
    """Return the literal that `x` divides by."""
    match _operands(x, Op.div):
        case _, Const() as scale if _PLAIN_SCALES[0] < scale.value < _PLAIN_SCALES[1]:
            return scale if x.dtype.is_float else None
    return None


def _with_folded_scale(x: Expr, node: Map, rewriter: Rewriter) -> Expr:
    """(sums * a + b) / scale becomes sums * (a / scale) + b / scale, through any clamps."""
    if (scale := _plain_scale(x)) is None:
        return x

    def quotient(weight: Expr) -> Expr:
        axes = [axis for axis in dims.indices_in(node.axes) if axis in weight.variables]
        return rewriter.staged(axes, weight / scale) if weight.reads_memory else weight / scale

    def divided(y: Expr) -> Expr | None:
        if not isinstance(y, Apply) or len(y.operands) != 2 or not y.loops:
            return None
        inner, weight = y.operands
        if weight.loops or not rewriter.is_weight(weight) or weight.variables - set(node.axes):
            return None
        if y.op is Op.mul:
            is_sums = isinstance(inner, Cast) and inner.operand.dtype is DType.int32
            return inner * quotient(weight) if is_sums else None
        rest = divided(inner) if y.op in (Op.add, Op.min, Op.max) else None
        return None if rest is None else expr.apply(y.op, rest, quotient(weight))

    folded = divided(x.children[0])
    return x if folded is None else folded


def _without_relu(x: Expr) -> Expr:
    """Drop a ReLU before a quantisation whose range has no negative values."""
    match ranges.unclamped(x):
        case steps, Const() as low, high if low.value >= 0:
            scale = _plain_scale(steps)
            match _operands(steps if scale is None else steps.children[0], Op.max):
                case inner, Const(value=0):
                    return ranges.clamped(inner if scale is None else inner / scale, low, high)
    return x


def _without_narrowing(x: Expr) -> Expr:
    """Keep a quantised value in int32 if it is dequantised in the same kernel."""
    match x:
        case Cast(operand=Cast(operand=Expr(dtype=DType.int32) as code, to=to)) if to.is_integer:
            return expr.cast(code, x.to) if ranges.fits(code, to) else x
    return x


def _without_zero_point(x: Expr) -> Expr:
    """Drop a zero point that is added and then subtracted in the same kernel."""
    match _operands(x, Op.sub):
        case Cast(operand=Expr() as code, to=DType.float32), Const() as zero if (
            code.dtype.is_integer
        ):
            if zero.value == 0:
                return expr.cast(code, x.dtype)
            match _operands(code, Op.add):
                case steps, Const(value=zero.value, dtype=DType.int32) if ranges.fits(
                    code, DType.int16
                ):
                    return expr.cast(steps, x.dtype)
    return x
