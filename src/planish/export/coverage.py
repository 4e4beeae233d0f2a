"""Compiles ahead of time the variants that a program would compile when it met their inputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from typing import Any

import numpy as np

from planish.errors import ModelError, PlanishError
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.expr import Const
from planish.ir.interpreter import sizes_of
from planish.ir.printer import format_term
from planish.ir.requirements import holds
from planish.ir.terms import Term, variables_of
from planish.jit.program import Program

_MOST_VARIANTS = 8
_MOST_TRIALS = 4096
_LARGEST_TRIED = 1 << 24


def compile_likely_variants(program: Program) -> None:
    """Try the sizes at which a guard changes its answer. Empty inputs are left out."""
    tried: set[object] = set()
    count = 0
    while count < len(program._variants):
        count = len(program._variants)
        for tensors in _trials(program):
            if (kind := _kind_of(program, tensors)) not in tried:
                tried.add(kind)
                with suppress(PlanishError):  # The model does not take these sizes.
                    program._specialise(tensors)
            if len(program._variants) > _MOST_VARIANTS:
                conditions = ", ".join(map(format_term, program._variants[-1].guards.conditions))
                raise ModelError(
                    f"the model needs more than {_MOST_VARIANTS} variants, as its structure "
                    f"depends on {conditions}; fix those sizes with --shape"
                )


def _trials(program: Program) -> Iterator[dict[str, Any]]:
    first = program._variants[0]
    conditions = [x for variant in program._variants for x in variant.guards.conditions]
    edges = {abs(n) + step for x in conditions for n in _numbers(x) for step in (-1, 0, 1)}
    candidates = sorted({1, 2, 3, *(n for n in edges if 0 < n < _LARGEST_TRIED)})
    names = {str(symbol) for symbol in variables_of(*conditions)}
    symbols = dict.fromkeys(
        dim for value in first.graph.inputs for dim in value.shape if isinstance(dim, Symbol)
    )
    varied = [symbol for symbol in symbols if str(symbol) in names]
    for chosen in islice(product(candidates, repeat=len(varied)), _MOST_TRIALS * bool(varied)):
        sizes = dict.fromkeys(symbols, 2) | dict(zip(varied, chosen, strict=True))
        with suppress(ValueError):  # Too large even for a view.
            yield {
                x.name: np.broadcast_to(
                    np.zeros((), x.dtype.numpy), [dims.evaluate(n, sizes) for n in x.shape]
                )
                for x in first.graph.inputs
            }


def _numbers(term: Any) -> Iterator[int]:
    if isinstance(term, int):
        yield term
    elif isinstance(term, Const):
        yield from [term.value] if isinstance(term.value, int) else []
    elif isinstance(term, dims.Sum):
        for atoms, scale in term.terms:
            yield scale
            yield from (number for atom in atoms for number in _numbers(atom))
    elif isinstance(term, Term):
        yield from (number for child in term.children for number in _numbers(child))


def _kind_of(program: Program, tensors: dict[str, Any]) -> object:
    """Return what is equal for inputs that are likely to get the same graph, or the same error."""
    answers = [size == 1 for x in tensors.values() for size in x.shape]
    for variant in program._variants:
        sizes = sizes_of(variant.graph.inputs, [*tensors.values()])
        answers += [holds(condition, sizes) for condition in variant.guards.conditions]
    return tuple(answers)
