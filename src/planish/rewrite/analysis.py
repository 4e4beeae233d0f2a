"""Questions that several passes ask of a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from planish.ir import dims
from planish.ir.expr import Apply, Cast, Check, Expr, Load, Select, Value
from planish.ir.graph import Compute, Graph
from planish.ir.scalar import TRANSCENDENTALS, Op
from planish.ir.terms import Term, Visit, rewrite, walk, with_children

C = TypeVar("C", bound=Compute)


def weight_values(graph: Graph) -> set[Value]:
    """Return the values that are the same on every call: constants, and what they alone make."""
    fixed = {*graph.constants, *graph.outer_weights}
    for node in graph.nodes:
        if isinstance(node, Compute) and fixed.issuperset(node.inputs) and not node.symbols:
            fixed.add(node.output)
    return fixed


def pinned_values(graph: Graph) -> set[Value]:
    """Return the values that something other than generated code sees, which stay as they are."""
    others = (node for node in graph.nodes if not isinstance(node, Compute))
    return {*graph.outputs, *(value for node in others for value in node.inputs)}


def cost_of(x: Expr) -> int:
    """Return about how many vector instructions the arithmetic of `x` takes."""

    def own(term: Term) -> int:
        if isinstance(term, Apply):
            return 12 if term.op in TRANSCENDENTALS else 4 if term.op in (Op.div, Op.sqrt) else 1
        return isinstance(term, Select | Cast | Check)

    return sum(map(own, walk(x, enter=lambda term: not isinstance(term, Load | dims.Symbolic))))


def has_checks(*terms: Any) -> bool:
    found = walk(*terms, enter=lambda term: term.reads_memory)
    return any(isinstance(term, Check) for term in found)


def replace_loads(node: C, replacement: Callable[[Load], Expr | None]) -> C:
    """Rewrite each load for which `replacement` has something; what it returns is left as is."""

    def rule(term: Term, visit: Visit) -> Any:
        if not term.reads_memory:
            return term
        if isinstance(term, Load):
            term = with_children(term, map(visit, term.children))
            new = replacement(term) if isinstance(term, Load) else None
            return term if new is None else new
        return None

    return node.with_terms(lambda term: rewrite(term, rule))
