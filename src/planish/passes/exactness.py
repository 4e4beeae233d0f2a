"""Find the values for which close is not good enough, so that no product of theirs is narrowed."""

from __future__ import annotations

from planish.ir import dims
from planish.ir.expr import Apply, Cast, Expr, Load, Value
from planish.ir.graph import Compute, Graph
from planish.ir.reductions import anchor_of
from planish.ir.scalar import Op
from planish.ir.terms import walk

_JUMPY = (Op.sin, Op.cos, Op.tan, Op.floor, Op.ceil, Op.trunc, Op.rint, Op.rem)
"""A small relative error in a large operand makes their results wholly wrong."""


def counted_values(graph: Graph, weights: set[Value], outer: set[Value]) -> set[Value]:
    """Return `outer`, and the floats made of integers or codes with no other activation mixed in.

    They are positions, tables of them, and whatever has been dequantised, but for a product's sums.
    """
    counted = set(outer)
    sums = {node.output for node in graph.nodes if isinstance(node, Compute) and _is_product(node)}
    for node in graph.nodes:
        if isinstance(node, Compute) and node.output.dtype.is_float and not _is_product(node):
            if not sums.isdisjoint(node.inputs):
                continue
            is_from_counts = any(_is_count(x, counted) for x in _floats_in(node.body))
            if is_from_counts and all(_is_exact(x, counted) for x in _activations(node, weights)):
                counted.add(node.output)
    return counted


def delicate_values(graph: Graph, weights: set[Value]) -> set[Value]:
    """Return the values that, with no other activation mixed in, become angles or are rounded.

    Rounding to 8 bits does not count, for its steps are coarser than those of 16.
    """
    delicate: set[Value] = set()
    for node in reversed(graph.nodes):
        if not isinstance(node, Compute) or node.body.loops or node.output.dtype.bits == 8:
            continue
        sources = _activations(node, weights)
        if any(map(_jumps, walk(node.body))) or (node.output in delicate and len(sources) == 1):
            delicate |= sources
    return delicate


def _is_product(node: Compute) -> bool:
    return anchor_of(node.body) is not None


def _floats_in(x: Expr) -> list[Expr]:
    """Return the terms whose values make that of `x`, which conditions and indices do not."""
    found = walk(x, enter=lambda term: isinstance(term, Expr) and term.dtype.is_float)
    return list(found)


def _is_exact(value: Value, counted: set[Value]) -> bool:
    return value in counted or value.dtype.bits < 16


def _is_count(x: Expr, counted: set[Value]) -> bool:
    if isinstance(x, Cast):
        is_size = not x.operand.reads_memory and not dims.indices_in(x.variables)
        return x.operand.dtype.is_integer and not is_size
    return isinstance(x, Load) and _is_exact(x.value, counted)


def _activations(node: Compute, weights: set[Value]) -> set[Value]:
    """Return the float inputs that are neither weights nor mere scales."""
    return {
        load.value
        for load in node.loads
        if load.dtype.is_float and load.value not in weights and load.value.size != 1
    }


def _jumps(term: object) -> bool:
    if isinstance(term, Cast):
        return term.operand.dtype.is_float and term.to.is_integer
    return isinstance(term, Apply) and term.op in _JUMPY and term.dtype.is_float
