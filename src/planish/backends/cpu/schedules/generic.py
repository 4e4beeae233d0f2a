"""Turns a kernel's fixed sizes into arguments where that costs no speed, so fewer are compiled.

A network packs weights of dozens of shapes, with two or three loop nests between them. Its
pointwise and depthwise convolutions differ in little but their sizes, too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from planish.backends.cpu.dots import SPARSE_DEPTH, PanelDot, SparseDot
from planish.backends.cpu.schedules import windows
from planish.backends.cpu.schedules.matmul import deepest_block
from planish.backends.kernel import Kernel
from planish.executable.cpu.target import Target
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index, Symbol
from planish.ir.dtypes import DType
from planish.ir.expr import Apply, Const, Expr, Load, Position
from planish.ir.reductions import Reduce, Reduction, anchor_of, reductions_in
from planish.ir.scalar import COMPARISONS
from planish.ir.terms import Term, Visit, rewrite, variables_of, walk

_LARGEST_KEPT = 4
"""Such sizes and strides decide how a loop is vectorised."""
_MOST_LANES = 16
_BEYOND_ANY_SIZE = 1 << 48

Generalised = tuple[Kernel, Mapping[Symbol, Dim]]


def generalised(kernel: Kernel, target: Target, *, runs_once: bool) -> Generalised:
    """Return a kernel with symbols for some extents and strides, and the value of each."""
    if kernel.kind == "map" and kernel.indices:
        anchor = anchor_of(kernel.body)
        if isinstance(anchor, PanelDot) and type(anchor) in (PanelDot, SparseDot):
            return _matmul(kernel, anchor)
        if anchor is None and (window := windows.window_of(kernel, target)) is not None:
            return _sliding(kernel, window, target)
        found = reductions_in(kernel.body)
        is_flat = all(isinstance(x, Reduce) and len(x.over) == 1 for x in found)
        if runs_once and is_flat and _is_plain(kernel):
            return _copy(kernel)
    return kernel, {}


def _copy(kernel: Kernel) -> Generalised:
    sizes, (*outer, last) = _Sizes(), kernel.indices
    extents = {index: sizes.lifted(index.extent, 1) for index in outer}
    if outer and dims.mod(last.extent, _MOST_LANES) == 0:
        extents[last] = sizes.multiple(last.extent, _MOST_LANES)
    else:
        extents[last] = sizes.lifted(last.extent, _MOST_LANES if outer else 1)
    return sizes.applied(kernel, extents)


def _matmul(kernel: Kernel, dot: PanelDot) -> Generalised:
    """Generalise a matmul, if it is a plain float32 one in whole panels."""
    batch, rows, columns = dot.roles(kernel.indices)
    right, depth = dot.right, dot.over[-1]
    if batch or len(columns) != 1 or len(dot.over) != 1 or not isinstance(right, Load):
        return kernel, {}
    [column], tile = columns, dot.tile

    def in_panels(column: Index, depth: Index) -> list[Expr]:
        """Return the weight, and what a `SparseDot` skips."""
        step = column // tile.width * depth.extent + depth
        skipped = [expr.load(x.value, [step]) for x in expr.loads_in(*dot.children[2:])]
        return [expr.load(right.value, [step * tile.width + column % tile.width]), *skipped]

    loads = in_panels(column, depth)
    is_whole = dims.mod(column.extent, tile.width) == 0 and [*dot.children[1:]] == loads
    is_fixed = right.value.dtype is DType.float32 and isinstance(column.extent, int)
    if not (is_whole and is_fixed and isinstance(depth.extent, int) and _is_plain(kernel, *loads)):
        return kernel, {}
    sizes, deepest = _Sizes(), deepest_block(tile)
    extents = {index: sizes.symbol(index.extent) for index in rows}
    extents[column] = sizes.multiple(column.extent, tile.width)
    if isinstance(dot, SparseDot):
        extents[depth] = sizes.multiple(depth.extent, SPARSE_DEPTH)
    elif 0 < depth.extent <= deepest:  # The schedule must still see that it is one block.
        extents[depth] = 1 + dims.minimum(sizes.symbol(depth.extent - 1), deepest - 1)

    def packed(term: Term, visit: Visit) -> Expr | None:
        return in_panels(visit(column), visit(depth))[loads.index(term)] if term in loads else None

    return sizes.applied(kernel, extents, packed)


def _sliding(kernel: Kernel, window: Reduce, target: Target) -> Generalised:
    *outer, x, channel = kernel.indices
    count, lanes = channel.extent, target.lanes()
    if not (isinstance(count, int) and count % lanes == 0 and _is_plain(kernel)):
        return kernel, {}
    sizes = _Sizes()
    extents = {index: sizes.symbol(index.extent) for index in outer}
    extents[channel] = sizes.multiple(count, lanes)
    if isinstance(x.extent, int) and x.extent > _LARGEST_KEPT:
        together = windows.outputs_together(x.extent)
        extents[x] = together + sizes.symbol(x.extent - together)
    # Neighbouring windows share a load only if they spell its place alike.
    sizes.units = dict.fromkeys([(x,), (window.over[-1],)], (count, extents[channel]))
    return sizes.applied(kernel, extents)


class _Sizes:
    def __init__(self) -> None:
        self.values: dict[Symbol, Dim] = {}
        self.units: dict[dims.Monomial, tuple[int, Dim]] = {}
        """For some indices, a size that their strides are multiples of, and its new form."""

    def symbol(self, size: Dim) -> Dim:
        symbol = Symbol(f"c{len(self.values)}", False)
        self.values[symbol] = size
        return symbol

    def lifted(self, size: Dim, largest_kept: int = _LARGEST_KEPT) -> Dim:
        if not isinstance(size, int) or not largest_kept < abs(size) < _BEYOND_ANY_SIZE:
            return size
        return self.symbol(size) if size > 0 else -self.symbol(-size)

    def multiple(self, size: Dim, factor: int) -> Dim:
        return self.symbol(size // factor) * factor

    def _stride(self, atoms: dims.Monomial, stride: int) -> Dim:
        old, new = self.units.get(atoms, (1, 1))
        return self.lifted(stride) if old == 1 or stride % old else stride // old * new

    def applied(
        self,
        kernel: Kernel,
        extents: Mapping[Index, Dim],
        special: Callable[[Term, Visit], Any] = lambda *_: None,
    ) -> Generalised:
        """Give loops these extents, and lift every stride and bound."""
        new = {index: Index(index.number, extent) for index, extent in extents.items()}

        def rule(term: Term, visit: Visit) -> Any:
            match term:
                case dims.Sum():
                    return dims.total(
                        dims.product(map(visit, atoms)) * self._stride(atoms, stride)
                        for atoms, stride in term.terms
                    )
                case Reduction():
                    return term.rebind([*map(visit, term.over)], [*map(visit, term.children)])
                case Apply(operands=(Position() as place, Const(value=bound))):
                    return expr.apply(term.op, visit(place), self.lifted(bound))
                case Index():
                    return new.get(term, term)
            return special(term, visit)

        target, body = rewrite(kernel.target, rule), rewrite(kernel.body, rule)
        indices = tuple(new.get(index, index) for index in kernel.indices)
        loops = (*indices, *(i for r in reductions_in(body) for i in r.over))
        used = variables_of(target, body, *(index.extent for index in loops))
        symbols = (*(symbol for symbol in kernel.symbols if symbol in used), *self.values)
        general = replace(kernel, indices=indices, target=target, body=body, symbols=symbols)
        return general, self.values


def _is_plain(kernel: Kernel, *but: Expr) -> bool:
    """Divisions need their constants, and so does the proof that arithmetic on positions fits."""

    def is_plain(term: Term) -> bool:
        if isinstance(term, Apply) and term.op not in COMPARISONS:
            return not any(isinstance(operand, Position) for operand in term.operands)
        return not isinstance(term, dims.Binary)

    return all(map(is_plain, walk(kernel.target, kernel.body, enter=lambda x: x not in but)))
