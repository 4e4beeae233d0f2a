"""Bounds a kernel's index arithmetic, to tell at which sizes 32 bits are enough."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from planish.backends.gpu.codegen.emitter import is_size
from planish.backends.kernel import Kernel
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.reductions import reductions_in
from planish.ir.terms import walk

NARROW_LIMIT = (1 << 31) - (1 << 20)
"""Below 2**31 by enough for the lanes past an extent."""


def narrow_guards(kernel: Kernel, *others: Dim) -> tuple[Dim, ...]:
    """Return sizes that are all at least 0 if every index, and each of `others`, fits 32 bits."""

    @cache
    def bound(dim: Dim) -> Dim:
        if isinstance(dim, int):
            return abs(dim)
        if isinstance(dim, dims.Sum):
            return dims.total(
                abs(scale) * dims.product(_largest([bound(atom), 1]) for atom in atoms)
                for atoms, scale in dim.terms
            )
        if is_size(dim):
            return dim if isinstance(dim, dims.Symbol) and not dim.signed else dims.Max(dim, -dim)
        if isinstance(dim, dims.Ranged):
            return bound(dim.extent)
        if isinstance(dim, dims.FloorDiv) and isinstance(dim.right, int):
            return bound(dim.left) // dim.right + 1
        if isinstance(dim, dims.FloorDiv) and is_size(dim.right):  # type: ignore[arg-type]
            return dims.FloorDiv(bound(dim.left), dims.Max(dim.right, 1)) + 1
        if isinstance(dim, dims.Mod):
            return bound(dim.right)
        return _largest(map(bound, dim.children))

    terms = kernel.target, kernel.body
    extents = [dims.extent_of(kernel.indices), *(r.extent for r in reductions_in(*terms))]
    found = walk(*terms, enter=lambda t: not (isinstance(t, dims.Binary) and is_size(t)))
    parts = [c for term in found for c in term.children if isinstance(c, int | dims.Symbolic)]
    slack = (NARROW_LIMIT - 1 - bound(dim) for dim in dict.fromkeys([*others, *extents, *parts]))
    return tuple(dict.fromkeys(x for x in slack if not isinstance(x, int) or x < 0))


def _largest(bounds: Iterable[Dim]) -> Dim:
    """Unlike `dims.maximum` it tries no proof, which would be slow."""
    a, *rest = bounds
    for b in rest:
        a = max(a, b) if isinstance(a, int) and isinstance(b, int) else dims.Max(a, b)
    return a
