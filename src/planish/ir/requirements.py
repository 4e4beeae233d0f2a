"""Deciding conditions on sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from planish.errors import InputError
from planish.ir.dims import Symbol
from planish.ir.expr import TRUE, Expr
from planish.ir.graph import Requirement
from planish.ir.terms import substitute


def holds(condition: Expr, sizes: Mapping[Symbol, int]) -> bool:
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
