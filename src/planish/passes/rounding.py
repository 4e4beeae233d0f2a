"""Rounds 16-bit values wherever the model tests them.

Kernels keep a 16-bit value in float32 when they can, so it may be finite where the stored value
is infinite, or just below a bound that the stored value equals. Arithmetic only gains by that,
but a comparison, a cast to an integer or a sort would give another answer. So every value that
such a test depends on is rounded, back to the nearest matmul or attention.
"""

from __future__ import annotations

from dataclasses import replace

from planish.ir import expr
from planish.ir.expr import Apply, Bitcast, Cast, Const, Expr, Load, Select, Value
from planish.ir.graph import Compute, Graph, Map, Sort
from planish.ir.reductions import Attend, Dot
from planish.ir.scalar import COMPARISONS, Op
from planish.ir.terms import Term, walk
from planish.rewrite.rewriter import Rewriter

_STEPS = (Op.floor, Op.ceil, Op.trunc, Op.rint, Op.rem)


def round_tested_values(graph: Graph) -> Graph:
    if not any(_is_narrow(value) for value in graph.producers):
        return graph
    tested: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node, Compute):
            tested |= _floats_read(*(node.terms if node.output in tested else _tests_in(node)))

    def rounded(node: Map) -> Map | None:
        if node.output in tested and _is_narrow(node.output):
            return replace(node, body=expr.cast(node.body, node.output.dtype))
        return None

    return Rewriter(graph).replace_maps(rounded)


def _is_narrow(value: Value) -> bool:
    return value.dtype.is_float and value.dtype.compute is not value.dtype


def _floats_read(*terms: Term) -> set[Value]:
    found = walk(*terms, enter=lambda x: x.reads_memory and not isinstance(x, Dot | Attend))
    return {x.value for x in found if isinstance(x, Load) and x.dtype.is_float}


def _tests_in(node: Compute) -> list[Term]:
    """Return the terms of a node whose value can jump when an operand is rounded."""
    if isinstance(node, Sort):
        return [node.body]
    terms = list(walk(*node.terms, enter=lambda term: term.reads_memory))
    seams = {term.condition for term in terms if _is_piecewise(term)}
    # Rounding commutes with a clamp in the same type, but not with one in a wider type.
    clamps = () if _is_narrow(node.output) else (Op.min, Op.max)
    return [term for term in terms if term not in seams and _is_test(term, clamps)]


def _is_piecewise(term: Term) -> bool:
    """Tell whether a select joins two formulas, as a leaky ReLU or a softplus does."""
    if not (isinstance(term, Select) and isinstance(term.condition, Apply)):
        return False
    compared = _floats_read(term.condition)
    sides = (term.then, term.otherwise)
    return term.condition.op is Op.lt and all(compared & _floats_read(side) for side in sides)


def _is_test(term: Term, clamps: tuple[Op, ...]) -> bool:
    if isinstance(term, Cast | Bitcast):
        return term.operand.dtype.is_float and not term.dtype.is_float
    if not (isinstance(term, Apply) and term.operands[0].dtype.is_float):
        return False
    is_clamp = term.op in clamps and not any(map(_is_zero, term.operands))
    return is_clamp or term.op in COMPARISONS or term.op in _STEPS


def _is_zero(x: Expr) -> bool:
    return isinstance(x, Const) and x.value == 0
