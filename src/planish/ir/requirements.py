"""Evaluates conditions on sizes, and checks a graph's requirements."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

from planish.errors import InputError
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.expr import TRUE, Apply, Expr, as_dim
from planish.ir.graph import Requirement
from planish.ir.scalar import Op
from planish.ir.terms import substitute

_COMPARISONS = {Op.eq: operator.eq, Op.lt: operator.lt, Op.le: operator.le}


def holds(condition: Expr, sizes: Mapping[Symbol, int]) -> bool:
    """A loop may ask on every trip, so the usual conditions are decided without making terms."""
    if isinstance(condition, Apply):
        op, operands = condition.op, condition.operands
        if op is Op.not_:
            return not holds(operands[0], sizes)
        if op in (Op.and_, Op.or_):
            return (all if op is Op.and_ else any)(holds(x, sizes) for x in operands)
        a, b = as_dim(operands[0]), as_dim(operands[1])
        if a is not None and b is not None:
            return bool(_COMPARISONS[op](dims.evaluate(a, sizes), dims.evaluate(b, sizes)))
    return substitute(condition, {size: sizes[size] for size in condition.variables}) is TRUE


def check_requirements(
    requirements: Sequence[Requirement], sizes: Mapping[Symbol, int]
) -> list[Requirement]:
    """Raise InputError for the first that fails; return those whose sizes are not yet known."""
    undecided = []
    for requirement in requirements:
        if not requirement.condition.variables <= sizes.keys():
            undecided.append(requirement)
        elif not holds(requirement.condition, sizes):
            raise InputError(requirement.explain(sizes))
    return undecided
