"""Searches for sizes that lie in none of some regions.

Conditions may multiply and divide sizes, so no method decides them all. This one tries millions.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array
from planish.ir.evaluator import Elements, Evaluator
from planish.ir.expr import Check, Const, Expr, Value
from planish.ir.terms import Term, variables_of

Region: TypeAlias = Mapping[Expr, bool]
"""The sizes for which each condition goes this way."""
Point: TypeAlias = dict[Symbol, int]
_Points: TypeAlias = dict[Symbol, Array]

_BATCH, _LARGEST_SWEPT, _LARGEST_TRIED = 1 << 16, 1 << 20, 1 << 24
_MOST_ELEMENTS = 1 << 40


def point_outside(
    regions: Sequence[Region], inputs: Sequence[Value], starts: Sequence[Point]
) -> Point | None:
    """Return sizes for the inputs' symbols. The search takes in the lines through `starts`."""
    symbols = [*dict.fromkeys(x for value in inputs for x in value.shape if isinstance(x, Symbol))]
    conditions = [*dict.fromkeys(x for region in regions for x in region)]
    if not all(regions):
        return None
    for points in _candidates(symbols, conditions, starts):
        answers, is_new = {x: _Answers(points).to(x) for x in conditions}, np.ones(_BATCH, bool)
        for region in regions:
            is_new &= reduce(np.logical_or, (answers[x] != way for x, way in region.items()))
        for value in inputs if is_new.any() else ():
            sizes: Any = (points[x] + 1.0 if isinstance(x, Symbol) else x for x in value.shape)
            is_new &= math.prod(sizes) < _MOST_ELEMENTS
        if is_new.any():
            smallest = np.where(is_new, sum(points.values()), np.inf).argmin()
            return {x: int(sizes[smallest]) for x, sizes in points.items()}
    return None


def _candidates(
    symbols: Sequence[Symbol], conditions: Sequence[Expr], starts: Sequence[Point]
) -> Iterator[_Points]:
    """First come mixtures of likely sizes. Then each size takes every value, as do equal ones."""
    varied = [x for x in symbols if x in variables_of(*conditions)]
    edges = {abs(n) + step for x in conditions for n in _numbers(x) for step in (-1, 0, 1)}
    edges = {n for n in edges if 0 <= n <= _LARGEST_TRIED} | {0, 1, 2, 3}
    powers = {1 << n for n in range(_LARGEST_TRIED.bit_length())}
    random, plain = np.random.default_rng(0), dict.fromkeys(symbols, 2)

    def around(start: Point, changed: _Points) -> _Points:
        return {x: changed[x] if x in changed else np.full(_BATCH, n) for x, n in start.items()}

    for sizes in (range(4), range(64), edges, edges | powers):
        yield around(plain, {x: random.choice(sorted(sizes), _BATCH) for x in varied})
    for start in (dict.fromkeys(symbols, 1), plain, *starts):
        equal = (tuple(x for x in varied if start[x] == size) for size in start.values())
        for line in dict.fromkeys([*zip(varied), *filter(None, equal)]):
            for first in range(0, _LARGEST_SWEPT, _BATCH):
                yield around(start, dict.fromkeys(line, np.arange(first, first + _BATCH)))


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


class _Answers(Elements):
    """`requirements.holds`, for many points at once."""

    def __init__(self, points: _Points) -> None:
        super().__init__(Evaluator({}, {}), ())
        self.done.update(points.items())
        self._is_defined: Any = True

    def to(self, condition: Expr) -> Any:
        with np.errstate(all="ignore"):
            return self.of(condition) & self._is_defined

    def _evaluate(self, term: Term) -> Any:
        if not isinstance(term, Check):
            return super()._evaluate(term)
        self._is_defined = self.of(term.ok) & self._is_defined
        return self.of(term.result)
