"""Estimates the cost of an expression, and tells whether it can fail."""

from __future__ import annotations

from typing import Any

from planish.ir import dims
from planish.ir.expr import Apply, Cast, Check, Expr, Load, Select
from planish.ir.scalar import TRANSCENDENTALS, Op
from planish.ir.terms import Term, walk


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
