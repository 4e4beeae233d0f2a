"""Matmuls and direct convolutions, with their epilogues.

A unit is one panel of the right operand times a block of rows. `pack_operands` has made sure that
the left operand is contiguous along the last index summed; the other indices summed are taps.
"""

from __future__ import annotations

from collections.abc import Iterator

from planish.backends.cpu.codegen.frame import KernelFrame
from planish.backends.cpu.codegen.llvm import Reg
from planish.backends.cpu.codegen.scope import Places, Scope
from planish.backends.cpu.codegen.tiles import Copy
from planish.backends.cpu.codegen.work import MOST_BLOCK_ROWS, MatmulWork
from planish.backends.cpu.dots import PanelDot
from planish.backends.cpu.schedules.panels import DEEPEST_BLOCK, PanelSchedule
from planish.backends.cpu.tile import AMX_SIDE, MOST_ROWS, Tile
from planish.backends.kernel import Kernel
from planish.executable.cpu.matmul_units import FMA, LONGEST_FLOAT_SUM, Shape
from planish.executable.cpu.target import Target
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.terms import substitute

_BLOCK_BYTES = 192 << 10
"""So that a block of a panel, and the next one as it is prefetched, stay in the L2 cache."""
_FEWEST_TILES_FOR_COPY = 5
_MOST_TAPS = 64
_MOST_UNROLLED_TAPS = 3


def deepest_block(tile: Tile) -> int:
    longest = LONGEST_FLOAT_SUM if tile.unit == FMA and tile.sums.is_integer else DEEPEST_BLOCK
    return min(longest, _BLOCK_BYTES // tile.widened.step_bytes)


class Matmul(PanelSchedule):
    settings = 3

    def __init__(self, kernel: Kernel, dot: PanelDot, target: Target) -> None:
        super().__init__(kernel, dot, dot.right, target)
        self.height, self.taps = dims.extent_of(self.rows), dims.extent_of(self.dot.over[:-1])
        self.block_depth = deepest = deepest_block(self.tile)
        self.depth_blocks = dims.ceildiv(self.depth, deepest)
        if isinstance(self.depth, int) and isinstance(self.depth_blocks, int):
            grain = AMX_SIDE if self.tile.unit.shape is Shape.tile else 1
            self.block_depth = -(-self.depth // (self.depth_blocks * grain)) * grain
            if isinstance(self.taps, int):
                most = max(1, min(_MOST_TAPS, deepest // self.depth))
                self.most_taps = max(n for n in range(1, most + 1) if self.taps % n == 0)

    def work(self) -> MatmulWork:
        sizes = (dims.extent_of(self.batch), self.height, self.panels, self.taps, self.depth)
        return MatmulWork(*sizes, self.tile.rows, self.tile.vectors, self.tile.step_bytes)

    def emit(self, frame: KernelFrame, root: Scope) -> None:
        block_rows, by_rows, self.prefetch_step = frame.settings
        self.sums = frame.scratch(root, MOST_BLOCK_ROWS * self.tile.width, self.sum_type)
        self.copy = root.address(frame.scratch(root, _BLOCK_BYTES, DType.uint8), 0)
        blocks = root.named(root[dims.ceildiv(self.height, block_rows)])
        each = root.named(root[blocks * self.panels])
        with frame.units(root, dims.extent_of(self.batch) * each) as (scope, unit):
            rest = scope.fixed(unit % each, each) if self.batch else unit
            is_by_rows = expr.less(0, by_rows)
            block = scope.named(scope[expr.select(is_by_rows, rest // self.panels, rest % blocks)])
            panel = scope.named(scope[expr.select(is_by_rows, rest % self.panels, rest // blocks)])
            first = scope.named(scope[block * block_rows])
            count = scope.named(scope[dims.minimum(block_rows, self.height - first)])
            at = scope.spread(unit // each, self.batch)
            self._unit(scope, at, scope.fixed(panel, self.panels), first, count)

    def _unit(self, unit: Scope, at: Places, panel: Dim, first: Dim, count: Dim) -> None:
        tile, taps = self.tile, self.most_taps
        steps = self.taps // taps * self.depth_blocks
        # With no depth at all, one step still clears the sums and runs the epilogue.
        with unit.loop(dims.maximum(steps, 1)) as (block, step):
            tap = dims.floordiv(step, self.depth_blocks) * taps
            start = dims.mod(step, self.depth_blocks) * self.block_depth
            depth = dims.minimum(self.block_depth, self.depth - start) * dims.minimum(self.taps, 1)
            right = self.block_of(block, at, panel, tap * self.depth + start, taps * depth)
            with block.loop(dims.ceildiv(count, tile.rows)) as (scope, turn):
                top = scope.fixed(first + turn * tile.rows, self.height)
                rows = scope.named(scope[dims.minimum(tile.rows, count - turn * tile.rows)])
                origin = at | {self.dot.over[-1]: start}
                if len(self.dot.over) == 1:
                    self._point_to_rows(scope, origin, top, rows, panel)
                else:
                    self._point_to_windows(scope, origin, top, rows, tap, panel)
                sums = 0 if steps == 1 else turn * tile.rows * tile.width
                shape, to = (rows, taps, depth), scope.address(self.sums, sums)
                copy = self.copy, self._use_of_copy(count, turn)
                self.multiply(scope, shape, right, to, step, turn, self.prefetch_step, *copy)
                is_last = expr.at_most(steps - 1, step)
                with scope.when(is_last) as last, last.loop(tile.rows, 0, rows) as (row, slot):
                    place = row_major.spread(row.fixed(top + slot, self.height), self.rows)
                    self.finish_row(row, at | place, panel, self.sums, sums + slot * tile.width)

    def block_of(
        self, scope: Scope, at: Places, panel: Dim, start: Dim, steps: Dim
    ) -> tuple[Reg, Reg]:
        """Return where these steps of a panel start, and what to prefetch meanwhile."""
        first = row_major.spread(panel * self.tile.width, self.columns)
        offset = substitute(self.packed.index[0], at | first | dict.fromkeys(self.dot.over, 0))
        return self.block_at(scope, self.packed.value, offset + start * self.tile.step, steps)

    def _use_of_copy(self, rows: Dim, turn: Dim) -> Expr | int:
        if self.tile.widened == self.tile:
            return Copy.unused.value
        use = expr.select(expr.equal(turn, 0), Copy.written, Copy.read)
        return expr.select(
            expr.less(rows, _FEWEST_TILES_FOR_COPY * self.tile.rows), Copy.unused, use
        )

    def _point_to_rows(self, tile: Scope, at: Places, top: Dim, rows: Dim, panel: Dim) -> None:
        """Rows past the last repeat it, so that a taller tile reads nothing it should not."""
        with tile.loop(self.tile.rows) as (row, slot):
            number = row.fixed(top + dims.minimum(slot, rows - 1), self.height)
            at = at | row_major.spread(number, self.rows)
            self.prefetch_row(row, at, panel)
            self.set_row(row, 0, slot, self.pointer_to(row, substitute(self.dot.left, at)))

    def _point_to_windows(
        self, tile: Scope, at: Places, top: Dim, rows: Dim, first_tap: Dim, panel: Dim
    ) -> None:
        """Take a vector of rows at a time, as far as they lie in one line of an image.

        Rows past the last lead to some other row, or to the padding.
        """
        *_, x = indices = self.rows or (Index(-1, 1),)
        together, filled = min(tile.lanes, MOST_ROWS), tile.block.variable(tile[0])
        with tile.block.repeat() as (block, again):
            line = tile.inside(block)
            slot = line.named(filled.get(block))
            number = line.fixed(dims.minimum(top + slot, self.height - 1), self.height)
            at = at | line.spread(number, indices)
            end = line.named(line[slot + dims.minimum(together, x.extent - at[x])])
            with line.loop(together, 0, dims.minimum(end, rows) - slot) as (row, n):
                self.prefetch_row(row, at | {x: at[x] + n}, panel)
            at[x] += line.lane
            for scope, tap, places in self._taps(line, first_tap):
                left = scope.at(self.dot.left, at | places, expr.less(at[x], x.extent))
                pointers = scope.block.splat(self.pointer_to(scope, left), scope.lanes)
                first = scope.block.shuffle(pointers, pointers, range(together))
                self.set_row(scope, tap, slot, first)
            filled.set(block, line[end])
            again.set(
                block, line[expr.less(end, rows) | expr.less(slot + together, self.tile.rows)]
            )

    def _taps(self, outer: Scope, first: Dim) -> Iterator[tuple[Scope, Dim, Places]]:
        """Loop over a block of taps; over whole rows of them if it can, which spares divisions."""
        taps = self.dot.over[:-1]
        across = taps[-1].extent if len(taps) > 1 else None
        if isinstance(across, int) and self.most_taps % across == 0:
            with outer.loop(self.most_taps // across) as (row, number):
                places = row.spread(first // across + number, taps[:-1])
                for scope, tap in row.steps(across, _MOST_UNROLLED_TAPS):
                    yield scope, number * across + tap, places | {taps[-1]: tap}
        else:
            for scope, tap in outer.steps(self.most_taps, _MOST_UNROLLED_TAPS):
                yield scope, tap, row_major.spread(first + tap, taps)
