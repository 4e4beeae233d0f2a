"""Maps, with any plain reductions in them: elementwise work, norms, softmax, pools.

The indices that a reduction depends on go outermost, so that it runs once for each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from planish.backends.cpu.codegen.frame import Generated, kernel_frame
from planish.backends.cpu.codegen.llvm import Module
from planish.backends.cpu.codegen.scope import Given, Scope, Stored, is_contiguous
from planish.backends.cpu.codegen.shuffles import store_interleaved
from planish.backends.cpu.codegen.work import PlainWork
from planish.backends.cpu.pieces import Piece, pieces_of
from planish.backends.kernel import Kernel
from planish.backends.split_reductions import split_divided
from planish.executable.cpu.target import Target
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.expr import TRUE, Apply, Expr, Load, Position, loads_in
from planish.ir.reductions import Reduce, Reduction, reductions_in
from planish.ir.scalar import TRANSCENDENTALS
from planish.ir.terms import substitute, swapped, walk
from planish.rewrite.analysis import cost_of

_STEPS_PER_UNIT = 256
_SHORTEST_VECTOR = 4
_VECTORS_OF_COLUMNS = 8
_FEWEST_OUTER_PIECES = 4
_SHORTEST_COLUMN = 32
_MOST_COST_OF_COLUMNS = 8


def generate(kernel: Kernel, target: Target) -> Generated:
    module = Module()
    with kernel_frame(module, kernel, target, _lanes(kernel, target)) as (frame, root):
        nest = _Nest(kernel, root.lanes)
        with frame.units(root, nest.units) as (scope, unit):
            nest.emit_unit(scope, unit)
    cycles_per_step = 2 + len(kernel.buffers) + cost_of(kernel.body) // 2
    return Generated(str(module), PlainWork(nest.units, nest.steps * cycles_per_step))


def with_divided_loops_split(kernel: Kernel, target: Target) -> Kernel:
    if not all(r.variables.issuperset(kernel.indices) for r in reductions_in(kernel.body)):
        return kernel
    terms = (kernel.target, kernel.body)
    indices, (place, body) = split_divided(kernel.indices, terms, target.lanes() // 2)
    return replace(kernel, indices=indices, target=place, body=body)


def _lanes(kernel: Kernel, target: Target) -> int:
    floats = (buffer.dtype.itemsize for buffer in kernel.buffers if buffer.dtype.is_float)
    lanes = target.vector_bytes // max([4, *floats])
    if not kernel.indices:
        return lanes
    last, terms = kernel.indices[-1], [*walk(kernel.target, kernel.body)]
    has_positions = any(isinstance(x, Position) and last in x.variables for x in terms)
    if has_positions or not is_contiguous(kernel.body, last, lanes):
        return lanes
    if kernel.body.loops:
        return lanes_down_columns(last, lanes) if _reduces_columns(kernel) else lanes
    is_plain = dims.stride_along(kernel.target.index[0], last) == 1
    are_bytes = all(x.dtype.itemsize == 1 for x in terms if isinstance(x, Expr))
    return target.vector_bytes if is_plain and are_bytes else lanes


def _reduces_columns(kernel: Kernel) -> bool:
    return cost_of(kernel.body) <= _MOST_COST_OF_COLUMNS and all(
        kernel.indices[-1] in r.variables and dims.estimate(r.extent) >= _SHORTEST_COLUMN
        for r in reductions_in(kernel.body)
    )


def lanes_down_columns(across: Index, lanes: int) -> int:
    """A walk down columns takes several cache lines of each row, or it would wait for memory."""
    wide = lanes * _VECTORS_OF_COLUMNS
    return wide if dims.estimate(across.extent) >= 2 * wide else lanes


def _is_interleaved(kernel: Kernel, lanes: int) -> bool:
    """Tell whether the last axis, such as an image's channels, is so short that vectors should
    run along the one before it, and be interleaved as they are stored."""
    if len(kernel.indices) < 2:
        return False
    along, last = kernel.indices[-2:]
    reductions = reductions_in(kernel.body)
    if not all(along in r.variables and r.extent == last.extent for r in reductions):
        return False
    strides = [dims.stride_along(kernel.target.index[0], index) for index in (along, last)]
    is_short = last.extent in range(2, _SHORTEST_VECTOR + 1) and strides == [last.extent, 1]
    return is_short and dims.estimate(along.extent) >= max(lanes, _SHORTEST_VECTOR)


def _with_summands_kept(scope: Scope, index: Index, target: Load, body: Expr) -> Expr:
    """A costly term of a row's sum, such as a softmax's weight, waits in the target."""
    if target.mask is not TRUE or dims.stride_along(target.index[0], index) != 1:
        return body
    for total in reductions_in(body):
        if not isinstance(total, Reduce) or not total.variables <= body.variables - {index}:
            continue
        [*outer, along], term = total.over, total.body
        if outer or along.extent != index.extent or term.dtype is not target.value.dtype:
            continue
        own = substitute(term, {along: index})
        is_costly = isinstance(term, Apply) and term.op in TRANSCENDENTALS
        if is_costly and along in term.variables and own in walk(body):
            kept = Stored(term, substitute(target, {index: along}))
            scope.bind(known := Given("total", total.dtype), scope[total.rebuild([kept])])
            return swapped(swapped(body, own, target), total, known)
    return body


class _Nest:
    """A unit is one value of the `outer` loops, and a chunk of the first of the `inner` ones."""

    def __init__(self, kernel: Kernel, lanes: int) -> None:
        self.kernel, self.lanes = kernel, lanes
        reductions = reductions_in(kernel.body)
        indices = kernel.indices or (Index(-1, 1),)
        self.interleaved = indices[-1] if _is_interleaved(kernel, lanes) else None
        indices = indices[:-1] if self.interleaved is not None else indices
        loops = sorted(indices, key=lambda index: -sum(index in r.variables for r in reductions))
        self.vector = (
            indices[-1] if self.interleaved is not None else self._vector_index(reductions)
        )
        self.split, self.pieces = self._pieces(loops)
        work: Dim = 1
        for r in reductions:
            along_lanes = self.vector is None or self.vector not in r.variables
            length = dims.ceildiv(r.extent, self.lanes) if along_lanes else r.extent
            work += length * dims.product(self.count(i) for i in loops if i in r.variables)
        self.steps = work + dims.product(map(self.count, loops))
        # Cutting a loop that a reduction does not depend on would repeat the reduction.
        rows = [len(dims.indices_in(r.variables)) for r in reductions]
        cut = min([len(loops), *filter(None, rows)]) - 1
        while cut > 0 and self._steps_from(loops, cut) < _STEPS_PER_UNIT:
            # A loop of unknown length may be all that there is to share, in a batch of one.
            if cut < len(loops) - 1 and not isinstance(loops[cut].extent, int):
                break
            cut -= 1
        self.outer, self.inner = loops[:cut], loops[cut:]
        self.chunk = max(1, _STEPS_PER_UNIT // self._steps_from(loops, cut + 1))
        self.chunks = dims.ceildiv(self.count(self.inner[0]), self.chunk)
        self.units = dims.product(map(self.count, self.outer)) * self.chunks

    def _vector_index(self, reductions: Sequence[Reduction]) -> Index | None:
        if not self.kernel.indices:
            return None
        last = self.kernel.indices[-1]
        for r in reductions:
            suits_own_lanes = dims.estimate(r.over[-1].extent) >= self.lanes // 2
            if last in r.variables and suits_own_lanes and not is_contiguous(r, last, self.lanes):
                return None
        return last if dims.estimate(last.extent) >= _SHORTEST_VECTOR else None

    def _pieces(self, loops: Sequence[Index]) -> tuple[Index | None, list[Piece]]:
        """Choose a loop to split. An outer one pays only for a concatenation of many."""
        for index in reversed(loops if not self.kernel.body.loops else ()):
            pieces = pieces_of(self.kernel.body, index)
            if len(pieces) >= (2 if index is self.vector else _FEWEST_OUTER_PIECES):
                return index, pieces
        return None, []

    def count(self, index: Index) -> Dim:
        return dims.ceildiv(index.extent, self.lanes) if index is self.vector else index.extent

    def _steps_from(self, loops: Sequence[Index], level: int) -> int:
        """Estimate the work of one run of the loops from `level` inwards."""
        outside = dims.product(map(self.count, loops[:level]))
        return max(1, dims.estimate(self.steps) // max(1, dims.estimate(outside)))

    def emit_unit(self, scope: Scope, unit: Dim) -> None:
        counters = [Index(-2 - n, self.count(index)) for n, index in enumerate(self.outer)]
        *places, chunk = scope.spread(unit, [*counters, Index(-100, self.chunks)]).values()
        stop = dims.minimum((chunk + 1) * self.chunk, self.count(self.inner[0]))
        ranges = [(at, at + 1) for at in places] + [(chunk * self.chunk, stop)]
        loops = [*self.outer, *self.inner]
        if self._resamples_rows():  # Then a vector finds its lanes once for all the rows.
            ranges += [(0, self.count(index)) for index in self.inner[1:]]
            loops[-2:], ranges[-2:] = reversed(loops[-2:]), reversed(ranges[-2:])
        self._emit(scope, loops, ranges, self.kernel.target, self.kernel.body)

    def _resamples_rows(self) -> bool:
        """Tell whether lanes read where a table says, and that is the same for each row."""
        if self.kernel.body.loops or len(self.inner) < 2 or self.inner[-1] is not self.vector:
            return False
        tables = (x for load in loads_in(self.kernel.body) for x in loads_in(*load.index))
        return any(dims.indices_in(table.variables) == (self.vector,) for table in tables)

    def _emit(
        self,
        scope: Scope,
        loops: Sequence[Index],
        ranges: Sequence[tuple[Dim, Dim]],
        target: Load,
        body: Expr,
    ) -> None:
        if not loops and self.interleaved is not None:
            steps = range(dims.estimate(self.interleaved.extent))
            strands = [scope.vector(substitute(body, {self.interleaved: step})) for step in steps]
            store_interleaved(scope, substitute(target, {self.interleaved: 0}), strands)
            return
        if not loops:
            scope.store(target, scope[body])
            return
        index = loops[0]
        if len(loops) == 1 and not ranges and index is self.vector and not self.kernel.in_place:
            body = _with_summands_kept(scope, index, target, body)
        start, stop = ranges[0] if ranges else (0, None)
        if index is not self.split:
            self._loop(scope, index, start, stop, loops[1:], ranges[1:], target, body)
            return
        unit = self.lanes if index is self.vector else 1
        for piece in self.pieces:
            part = Index(index.number, piece.length)
            placed = [substitute(term, {index: piece.start + part}) for term in (target, body)]
            if stop is None:
                # Its loads have lost their masks, so none may be hoisted out of an empty piece.
                with scope.when(expr.less(0, piece.length)) as inner:
                    self._loop(inner, part, 0, None, loops[1:], (), *placed)
                continue
            first = dims.maximum(start - piece.start // unit, 0)
            end = dims.minimum(stop - piece.start // unit, dims.ceildiv(piece.length, unit))
            with scope.when(expr.less(first, end)) as inner:
                first, end = (inner.named(inner[each]) for each in (first, end))
                self._loop(inner, part, first, end, loops[1:], ranges[1:], *placed)

    def _loop(
        self,
        scope: Scope,
        index: Index,
        start: Dim,
        stop: Dim | None,
        loops: Sequence[Index],
        ranges: Sequence[tuple[Dim, Dim]],
        *terms: Any,
    ) -> None:
        is_last = not loops and self.interleaved is None
        if is_last and stop is None and index.extent in range(_SHORTEST_VECTOR):
            for only in ({index: step} for step in range(dims.estimate(index.extent))):
                self._emit(scope, (), (), *(substitute(term, only) for term in terms))
        elif self.vector is not None and index.number == self.vector.number:
            for inner, at, active in scope.vectors(index.extent, start, stop):
                placed = (inner.at(term, {index: at}, active) for term in terms)
                self._emit(inner, loops, ranges, *placed)
        else:
            with scope.loop(index.extent, start, stop) as (inner, at):
                self._emit(inner, loops, ranges, *(substitute(term, {index: at}) for term in terms))
