"""Counts the arithmetic and the memory traffic that a kernel cannot do without."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.expr import Apply, Load
from planish.ir.graph import Compute, Iterate, Scan, Suppress
from planish.ir.reductions import Attend, Dot, Reduction
from planish.ir.terms import walk

_SOFTMAX_STEPS = 4
"""For each score: a maximum, a difference, an exponential and a sum."""


def operations(node: Compute, sizes: Mapping[Symbol, int]) -> int:
    """Each operation on data counts as one, whatever it costs; a multiply-add is two.

    It counts once for each value of the indices that it depends on. Indexing is free.
    """
    if isinstance(node, Suppress | Iterate):
        return 0  # Their work depends on the data.
    total = dims.evaluate(node.output.size, sizes) if isinstance(node, Scan) else 0
    for term in walk(*node.terms, enter=lambda t: t.reads_memory and not isinstance(t, Load)):
        if isinstance(term, Reduction):
            steps = _count([*term.variables, *term.over], sizes)
            total += steps * (2 if isinstance(term, Dot | Attend) else 1)
        if isinstance(term, Attend):
            total += _SOFTMAX_STEPS * _count(term.score.variables, sizes)
        elif isinstance(term, Apply):
            total += _count(term.variables, sizes)
    return total


def traffic(node: Compute, sizes: Mapping[Symbol, int]) -> int:
    """Return the bytes moved if each element that is used is read once."""
    total = dims.evaluate(node.output.size, sizes) * node.output.dtype.itemsize
    for value in node.inputs:
        reads = sum(_count(load.variables, sizes) for load in node.loads if load.value is value)
        total += min(reads, dims.evaluate(value.size, sizes)) * value.dtype.itemsize
    return total


def _count(variables: Iterable[Any], sizes: Mapping[Symbol, int]) -> int:
    return max(dims.evaluate(dims.extent_of(dims.indices_in(variables)), sizes), 0)
