"""Finds the values that are sensitive to rounding, whose matmuls `precision=` leaves in float32."""

from __future__ import annotations

from planish.ir import dims
from planish.ir.expr import Apply, Cast, Expr, Load, Value
from planish.ir.graph import Compute, Graph
from planish.ir.reductions import anchor_of
from planish.ir.scalar import Op
from planish.ir.terms import walk

_SENSITIVE_OPS = (Op.sin, Op.cos, Op.tan, Op.floor, Op.ceil, Op.trunc, Op.rint, Op.rem)
"""A small relative error in a large operand makes their results wholly wrong."""


def integer_derived_values(graph: Graph, weights: set[Value], outer: set[Value]) -> set[Value]:
    """Return `outer`, and the floats that are computed from integers and weights alone.

    They are positions, tables of them, and dequantised values other than a matmul's sums.
    """
    derived = set(outer)
    sums = {node.output for node in graph.nodes if isinstance(node, Compute) and _is_matmul(node)}
    for node in graph.nodes:
        if isinstance(node, Compute) and node.output.dtype.is_float and not _is_matmul(node):
            if not sums.isdisjoint(node.inputs):
                continue
            is_from_integers = any(_is_integral(x, derived) for x in _floats_in(node.body))
            if is_from_integers and all(_is_exact(x, derived) for x in _activations(node, weights)):
                derived.add(node.output)
    return derived


def rounding_sensitive_values(graph: Graph, weights: set[Value]) -> set[Value]:
    """Return the values that, with no other activation mixed in, become angles or are rounded.

    Rounding to 8 bits does not count, for its steps are coarser than those of 16.
    """
    sensitive: set[Value] = set()
    for node in reversed(graph.nodes):
        if not isinstance(node, Compute) or node.body.loops or node.output.dtype.bits == 8:
            continue
        sources = _activations(node, weights)
        if any(map(_amplifies, walk(node.body))) or (
            node.output in sensitive and len(sources) == 1
        ):
            sensitive |= sources
    return sensitive


def _is_matmul(node: Compute) -> bool:
    return anchor_of(node.body) is not None


def _floats_in(x: Expr) -> list[Expr]:
    """Return the terms whose values make that of `x`, which conditions and indices do not."""
    found = walk(x, enter=lambda term: isinstance(term, Expr) and term.dtype.is_float)
    return list(found)


def _is_exact(value: Value, derived: set[Value]) -> bool:
    return value in derived or value.dtype.bits < 16


def _is_integral(x: Expr, derived: set[Value]) -> bool:
    if isinstance(x, Cast):
        is_size = not x.operand.reads_memory and not dims.indices_in(x.variables)
        return x.operand.dtype.is_integer and not is_size
    return isinstance(x, Load) and _is_exact(x.value, derived)


def _activations(node: Compute, weights: set[Value]) -> set[Value]:
    """Return the float inputs that are neither weights nor mere scales."""
    return {
        load.value
        for load in node.loads
        if load.dtype.is_float and load.value not in weights and load.value.size != 1
    }


def _amplifies(term: object) -> bool:
    if isinstance(term, Cast):
        return term.operand.dtype.is_float and term.to.is_integer
    return isinstance(term, Apply) and term.op in _SENSITIVE_OPS and term.dtype.is_float
