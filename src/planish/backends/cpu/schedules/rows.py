"""Maps, with any plain reductions in them: elementwise work, norms, softmax, pools.

The indices that a reduction depends on go outermost, so that it runs once for each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from planish.backends.cpu.codegen.frame import Generated, kernel_frame
from planish.backends.cpu.codegen.llvm import Module
from planish.backends.cpu.codegen.scope import Scope, is_contiguous
from planish.backends.cpu.codegen.shuffles import store_interleaved
from planish.backends.cpu.codegen.work import PlainWork
from planish.backends.kernel import Kernel
from planish.backends.split_reductions import split_divided
from planish.executable.cpu.target import Target
from planish.ir import dims
from planish.ir.dims import Dim, Index
from planish.ir.expr import Expr, Load, loads_in
from planish.ir.reductions import Reduction, reductions_in
from planish.ir.terms import substitute
from planish.rewrite.analysis import cost_of

_STEPS_PER_UNIT = 256
_SHORTEST_VECTOR = 4


def generate(kernel: Kernel, target: Target) -> Generated:
    module = Module()
    widest = max(
        [4, *(buffer.dtype.itemsize for buffer in kernel.buffers if buffer.dtype.is_float)]
    )
    if all(r.variables.issuperset(kernel.indices) for r in reductions_in(kernel.body)):
        terms = (kernel.target, kernel.body)
        indices, (place, body) = split_divided(kernel.indices, terms, target.lanes() // 2)
        kernel = replace(kernel, indices=indices, target=place, body=body)
    with kernel_frame(module, kernel, target, target.vector_bytes // widest) as (frame, root):
        nest = _Nest(kernel, root.lanes)
        with frame.units(root, nest.units) as (scope, unit):
            nest.emit_unit(scope, unit)
    cycles_per_step = 2 + len(kernel.buffers) + cost_of(kernel.body) // 2
    return Generated(str(module), PlainWork(nest.units, nest.steps * cycles_per_step))


def _is_interleaved(kernel: Kernel, lanes: int) -> bool:
    """Tell whether the last axis, such as an image's channels, is so short that vectors should
    run along the one before it, and be interleaved as they are stored."""
    if kernel.body.loops or len(kernel.indices) < 2:
        return False
    along, last = kernel.indices[-2:]
    strides = [dims.stride_along(kernel.target.index[0], index) for index in (along, last)]
    is_short = last.extent in range(2, _SHORTEST_VECTOR + 1) and strides == [last.extent, 1]
    return is_short and dims.estimate(along.extent) >= max(lanes, _SHORTEST_VECTOR)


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
        start, stop = ranges[0] if ranges else (0, None)
        if len(loops) == 1 and not ranges and index.extent in range(_SHORTEST_VECTOR):
            for only in ({index: step} for step in range(dims.estimate(index.extent))):
                scope.store(substitute(target, only), scope[substitute(body, only)])
        elif index is self.vector:
            for inner, at, active in scope.vectors(index.extent, start, stop):
                placed = (inner.at(term, {index: at}, active) for term in (target, body))
                self._emit(inner, loops[1:], ranges[1:], *placed)
        else:
            with scope.loop(index.extent, start, stop) as (inner, at):
                placed = (substitute(term, {index: at}) for term in (target, body))
                self._emit(inner, loops[1:], ranges[1:], *placed)
