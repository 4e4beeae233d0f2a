"""Matmuls of int8 activations and quantised weights, which both have a scale for each block.

A unit is one panel of the weights times a group of rows. Each block is summed exactly on the
integer units, and then scaled and added to sums in floats. A row gets the same result in any tile.
"""

from __future__ import annotations

from planish.backends.cpu.codegen.frame import Generated, kernel_frame
from planish.backends.cpu.codegen.llvm import I32, Module, Reg, Type, constant
from planish.backends.cpu.codegen.scope import Given, Places, Scope, element
from planish.backends.cpu.codegen.work import PlainWork
from planish.backends.cpu.dots import BLOCK, BlockDot
from planish.backends.kernel import Kernel
from planish.executable.cpu.abi import CACHE_LINE
from planish.executable.cpu.target import Target
from planish.ir import dims, row_major
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, Value, loads_in
from planish.ir.terms import Term, Visit, rewrite, substitute, swapped

_GROUP_BYTES, _MOST_TILES = 384 << 10, 32
"""A group's activations stay in the L2 cache while every panel passes."""
_MOST_SINGLE_ROWS = 2
"""So few rows are quicker one by one than in a tile."""
_BYTES_AHEAD = 4096


class BlockMatmul:
    def __init__(self, kernel: Kernel, dot: BlockDot, target: Target) -> None:
        self.kernel, self.dot, self.target, [self.depth] = kernel, dot, target, dot.over
        self.batch, self.rows, self.columns = dot.roles(kernel.indices)
        self.height, self.width = dims.extent_of(self.rows), dims.extent_of(self.columns)
        self.lanes, self.vectors = target.lanes(), dot.unit.vectors(target)
        self.tile_rows, self.length = dot.unit.rows(target), dims.estimate(dot.extent)

    def generate(self) -> Generated:
        module, tall, width = Module(), self.tile_rows, self.vectors * self.lanes
        most = tall * max(2, min(_MOST_TILES, _GROUP_BYTES // (tall * self.length)))
        panels, groups = dims.ceildiv(self.width, width), dims.ceildiv(self.height, most)
        units = dims.extent_of(self.batch) * groups * panels
        with kernel_frame(module, self.kernel, self.target, self.lanes) as (frame, root):
            sums = frame.scratch(root, most * width, DType.float32)
            with frame.units(root, units) as (scope, unit):
                at = scope.spread(unit // panels // groups, self.batch)
                panel = scope.fixed(unit % panels, panels)
                first = scope.named(scope[unit // panels % groups * most])
                count = scope.named(scope[dims.minimum(most, self.height - first)])
                tiles = scope.named(scope[(count + tall - 1 - _MOST_SINGLE_ROWS) // tall])
                if not dims.at_most(self.height, _MOST_SINGLE_ROWS):
                    with scope.loop(tiles) as (tile, number):
                        self._multiply(tile, at, panel, first, number * tall, tall, sums)
                with scope.loop(most, tiles * tall, count) as (row, number):
                    self._multiply(row, at, panel, first, number, 1, sums)
                with scope.loop(most, 0, count) as (row, number):
                    place = row.spread(row.fixed(first + number, self.height), self.rows)
                    self._finish(row, at | place, panel, sums, number * width)
        cycles = dims.extent_of(self.batch) * (self.height + 4) * panels * (self.length // 3)
        return Generated(str(module), PlainWork(units, cycles))

    def _multiply(
        self, outer: Scope, at: Places, panel: Dim, first: Dim, top: Dim, rows: int, sums: Value
    ) -> None:
        """Store the sums of `rows` rows from the group's `top`. Any past the last repeat it."""
        unit, parts, lanes = self.dot.unit, self.dot.parts, self.lanes
        numbers = (dims.minimum(first + top + n, self.height - 1) for n in range(rows))
        lefts = [at | outer.spread(outer.fixed(x, self.height), self.rows) for x in numbers]
        words, scales, zeros = (
            [self._in_lanes(outer, x, at, panel, n) for n in range(self.vectors)]
            for x in (parts.words, parts.scale, parts.zero)
        )
        nothing = constant(0, Type("float", lanes))
        totals = [[outer.block.variable(nothing) for _ in words] for _ in lefts]
        with outer.loop(self.length // BLOCK) as (scope, block):
            b = scope.block

            def of(x: Expr, member: int = 0) -> Expr:
                placed: Expr = substitute(x, {self.depth: block * BLOCK + member})
                return placed

            self._prefetch(scope, block, words[0], scales[0], zeros[0])
            exact = [[unit.start(lanes) for _ in words] for _ in lefts]
            for start in range(0, BLOCK, 32 // unit.bits):
                halves = [unit.unpacked(b, scope[of(x, start)]) for x in words]
                for half, weights in enumerate(zip(*halves, strict=True)):
                    for row, place in zip(exact, lefts, strict=True):
                        x = self._four(scope, of(substitute(parts.codes, place), start + 4 * half))
                        row[:] = [unit.add(b, *pair, x) for pair in zip(row, weights, strict=True)]
            for cells, row, place in zip(totals, exact, lefts, strict=True):
                step, whole = (
                    scope.vector(of(substitute(x, place))) for x in (parts.unit, parts.total)
                )
                for cell, total, scale, zero in zip(cells, row, scales, zeros, strict=True):
                    scaled = b.mul(unit.finished(b, total), step)
                    centred = b.fma(scope.vector(-of(zero)), whole, scaled)
                    cell.set(b, b.fma(centred, scope.vector(of(scale)), cell.get(b)))
        for number, cell in enumerate(cell for cells in totals for cell in cells):
            place_of_sums = (top * self.vectors + number) * lanes + outer.lane
            outer.store(element(sums, place_of_sums), cell.get(outer.block))

    def _in_lanes(self, scope: Scope, x: Expr, at: Places, panel: Dim, vector: int) -> Expr:
        """Return what is laid out in panels, for one of a panel's vectors."""
        corner = row_major.spread(panel * self.vectors * self.lanes, self.columns)

        def rule(term: Term, visit: Visit) -> Expr | None:
            if not isinstance(term, Load):
                return None
            start = substitute(term.index[0], corner | at)
            return element(term.value, start + vector * self.lanes + scope.lane)

        result: Expr = rewrite(x, rule)
        return result

    def _four(self, scope: Scope, code: Expr) -> Reg:
        """Broadcast four successive activations."""
        [load] = loads_in(code)
        four = scope.block.load(I32, scope.address(load.value, load.index[0]))
        return scope.block.splat(four, self.lanes)

    def _prefetch(self, scope: Scope, block: Dim, *streams: Expr) -> None:
        """Panels lie end to end, and so do weights, so this runs on into whatever comes next."""
        for load in loads_in(*streams):
            if self.depth in load.variables:
                each = self.vectors * self.lanes * load.value.dtype.itemsize
                size = each * self.dot.unit.bits if load.dtype is DType.uint32 else each
                ahead = _BYTES_AHEAD * size // (self.vectors * self.lanes * 4 * self.dot.unit.bits)
                now = substitute(load.index[0], {self.depth: block * BLOCK, scope.lane: 0})
                for offset in range(ahead, ahead + size, CACHE_LINE):
                    scope.block.prefetch(scope.block.offset(scope.address(load.value, now), offset))

    def _finish(self, row: Scope, at: Places, panel: Dim, sums: Value, start: Dim) -> None:
        """Run the epilogue on one row of a panel's sums, and store it."""
        total, first = Given("sum", self.dot.dtype), panel * self.vectors
        epilogue = swapped(self.kernel.body, self.dot, total)
        last = dims.minimum(first + self.vectors, dims.ceildiv(self.width, self.lanes))
        for vector, column, active in row.vectors(self.width, first, last):
            scope = vector.given(
                total, vector.load(element(sums, start + column - first * self.lanes))
            )
            places = at | row_major.spread(column, self.columns)
            result = scope[scope.at(epilogue, places, active)]
            scope.store(scope.at(self.kernel.target, places, active), result)
