"""Kernels whose speed hardly matters take their sizes as arguments, so that fewer are compiled.

A network packs weights of dozens of shapes, with two or three loop nests between them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from planish.backends.kernel import Kernel
from planish.ir import dims
from planish.ir.dims import Dim, Index, Symbol
from planish.ir.expr import Apply, Position
from planish.ir.scalar import COMPARISONS
from planish.ir.terms import Term, Visit, rewrite, walk

_LARGEST_KEPT = 4
"""Such sizes and strides decide how a loop is vectorised."""
_MOST_LANES = 16


def generalised(kernel: Kernel) -> tuple[Kernel, dict[Symbol, int]]:
    """Return a kernel with symbols for its extents and strides, and the value of each."""
    if kernel.kind != "map" or not all(map(_is_plain, walk(kernel.target, kernel.body))):
        return kernel, {}
    values: dict[Symbol, int] = {}

    def lifted(size: Dim, largest_kept: int = _LARGEST_KEPT) -> Dim:
        if not isinstance(size, int) or size <= largest_kept:
            return size
        symbol = Symbol(f"c{len(values)}", False)
        values[symbol] = size
        return symbol

    def loop(index: Index) -> Index:
        is_row = index is kernel.indices[-1] and len(kernel.indices) > 1
        if is_row and isinstance(index.extent, int) and index.extent % _MOST_LANES == 0:
            return Index(index.number, lifted(index.extent // _MOST_LANES, 0) * _MOST_LANES)
        return Index(index.number, lifted(index.extent, _MOST_LANES if is_row else 1))

    indices = {index: loop(index) for index in kernel.indices}

    def rule(term: Term, visit: Visit) -> Any:
        if isinstance(term, dims.Sum):
            return dims.total(
                dims.product(map(visit, atoms)) * lifted(n) for atoms, n in term.terms
            )
        return indices[term] if isinstance(term, Index) else None

    target, body = rewrite(kernel.target, rule), rewrite(kernel.body, rule)
    loops, symbols = tuple(indices.values()), (*kernel.symbols, *values)
    return replace(kernel, indices=loops, target=target, body=body, symbols=symbols), values


def _is_plain(term: Term) -> bool:
    """Divisions need their constants, and so does the proof that arithmetic on positions fits."""
    if isinstance(term, Apply) and term.op not in COMPARISONS:
        return not any(isinstance(operand, Position) for operand in term.operands)
    return not (term.loops or isinstance(term, dims.Binary))
