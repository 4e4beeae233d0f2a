"""Matmuls with quantised weights, which `passes/quantized_matmuls.py` has packed in strips.

A few rows multiply each weight as it is unpacked, and so wait for little but memory. More rows
share a block that is unpacked once into scratch, and take the usual register tile.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from planish.backends.cpu.codegen import permutes
from planish.backends.cpu.codegen.frame import Generated, KernelFrame, kernel_frame
from planish.backends.cpu.codegen.llvm import Module, Reg, Type, constant
from planish.backends.cpu.codegen.scope import Given, Places, Scope, element
from planish.backends.cpu.codegen.work import PlainWork
from planish.backends.cpu.dots import PanelDot, UnpackingDot
from planish.backends.cpu.schedules.matmul import Matmul
from planish.backends.cpu.tile import Tile
from planish.backends.kernel import Kernel
from planish.executable.cpu.abi import CACHE_LINE
from planish.executable.cpu.target import Target
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Computed, Expr, Load, loads_in
from planish.ir.terms import Term, Visit, rewrite, substitute, swapped

MOST_DIRECT_ROWS = 3
_CHAINS = 4
"""Sums that advance side by side, so that none waits for its last addition."""
_RUNS_AHEAD = 16
_BLOCK_BYTES, _SHALLOWEST_BLOCK = 16 << 10, 128
"""An unpacked block stays in the L1 cache, yet is deep enough to repay the loading of its sums."""
_LEVEL = Given("level", DType.float32)


class _Strips:
    """Unpacks one strip, a run at a time."""

    def __init__(self, kernel: Kernel, dot: UnpackingDot, target: Target) -> None:
        self.packing, self.lanes, [self.depth] = dot.packing, target.lanes(), dot.over
        self.batch, self.rows, self.columns = dot.roles(kernel.indices)
        self.width = dims.extent_of(self.columns)
        self.count = dims.ceildiv(self.width, self.lanes)
        self.runs = dims.estimate(dot.extent) // dot.packing.run
        self._right, self._permutes = dot.right, permutes.can_permute(target)

    def factors(self, scope: Scope, at: Places, strip: Dim) -> tuple[Expr, Expr | None]:
        """Return a strip's weights at any depth, and apart from them what scales a whole run."""
        first = strip * self.lanes
        corner = row_major.spread(first, self.columns)

        def in_lanes(term: Term, visit: Visit) -> Expr | None:
            if not isinstance(term, Load) or term.variables.isdisjoint(self.columns):
                return None
            [offset] = term.index
            if any(not x.variables.isdisjoint(self.columns) for x in loads_in(offset)):
                return None
            return element(term.value, substitute(offset, corner) + scope.lane)

        if self.packing.in_strips:
            right = substitute(rewrite(self._right, in_lanes), at)
        else:
            places = at | row_major.spread(first + scope.lane, self.columns)
            right = scope.at(self._right, places, expr.less(first + scope.lane, self.width))
        return (
            (right.children[0], right.children[1]) if self.packing.shares_scale else (right, None)
        )

    def vector(self, scope: Scope, x: Expr, run: Dim, step: int) -> Reg:
        x = substitute(x, {self.depth: run * self.packing.run + step})
        table = next(filter(self._is_lookup, loads_in(x)), None)
        if table is None:
            return scope.vector(x)
        starts = range(0, permutes.TABLE_SIZE, self.lanes)
        parts = [scope[element(table.value, start + scope.lane)] for start in starts]
        # Beneath the cast to an index and the mask, which the instruction has no need of.
        codes = table.index[0].children[0].children[0].children[0]  # type: ignore[union-attr]
        scope = scope.given(_LEVEL, permutes.look_up(scope.block, parts, scope.vector(codes)))
        return scope.vector(swapped(x, table, _LEVEL))

    def _is_lookup(self, load: Load) -> bool:
        """Tell a table of levels, which a word picks from, from scales that are picked by group."""
        [place] = load.index
        if not (self._permutes and isinstance(place, Computed) and load.mask is TRUE):
            return False
        return any(x.dtype is DType.uint32 for x in loads_in(place))

    def prefetch(self, scope: Scope, factors: tuple[Expr, Expr | None], run: Dim) -> None:
        """Strips lie end to end, and so do weights, so this runs on into whatever comes next."""
        for load in loads_in(*factors):
            if load.mask is TRUE and scope.lane in load.variables and not loads_in(*load.index):
                now, later = (
                    substitute(load.index[0], {self.depth: at * self.packing.run, scope.lane: 0})
                    for at in (run, run + _RUNS_AHEAD)
                )
                if isinstance(ahead := later - now, int):
                    size = ahead // _RUNS_AHEAD * load.value.dtype.itemsize
                    for offset in range(0, size, CACHE_LINE):
                        start = scope.address(load.value, later)
                        scope.block.prefetch(scope.block.offset(start, offset))


def direct(kernel: Kernel, dot: UnpackingDot, target: Target) -> Generated:
    """A unit is one strip, times each row in turn."""
    strips, module = _Strips(kernel, dot, target), Module()
    height, units = dims.extent_of(strips.rows), dims.extent_of(strips.batch) * strips.count
    total = Given("sum", dot.dtype)
    epilogue = swapped(kernel.body, dot, total)
    with (
        kernel_frame(module, kernel, target, strips.lanes) as (frame, root),
        frame.units(root, units) as (outer, unit),
    ):
        at = outer.spread(unit // strips.count, strips.batch)
        strip = outer.fixed(unit % strips.count, strips.count)
        with outer.loop(height) as (row, number):
            at |= row.spread(number, strips.rows)
            scope = row.given(total, _row_times_strip(row, strips, dot.left, at, strip))
            column = strip * strips.lanes + scope.lane
            at |= row_major.spread(column, strips.columns)
            active = expr.less(column, strips.width)
            scope.store(scope.at(kernel.target, at, active), scope[scope.at(epilogue, at, active)])
    return Generated(str(module), PlainWork(units, units * height * dot.extent * 2))


def _row_times_strip(outer: Scope, strips: _Strips, left: Expr, at: Places, strip: Dim) -> Reg:
    weights, scale = factors = strips.factors(outer, at, strip)
    left, length = substitute(left, at), strips.packing.run
    total = outer.block.variable(constant(0, Type("float", outer.lanes)))
    with outer.loop(strips.runs) as (scope, run):
        b, sums = scope.block, list[Reg]()
        strips.prefetch(scope, factors, run)
        for step in range(length):
            x = scope[substitute(left, {strips.depth: run * length + step})]
            weight = strips.vector(scope, weights, run, step)
            sums.append(b.mul(x, weight) if step < _CHAINS else b.fma(x, weight, sums[-_CHAINS]))
        part = reduce(b.add, sums[-_CHAINS:])
        factor = 1.0 if scale is None else strips.vector(scope, scale, run, 0)
        total.set(b, b.fma(part, factor, total.get(b)))
    return total.get(outer.block)


class UnpackedPanels(Matmul):
    """Unpacks each block of a panel just before its use."""

    def __init__(self, kernel: Kernel, dot: UnpackingDot, target: Target) -> None:
        self._strips = strips = _Strips(kernel, dot, target)
        tile = Tile.choose(target, strips.width, dot.dtype)
        plain = PanelDot(dot.over, dot.left, dot.right, dot.precision, tile)
        super().__init__(replace(kernel, body=swapped(kernel.body, dot, plain)), plain, target)
        self.block_depth = max(_SHALLOWEST_BLOCK, _BLOCK_BYTES // self.tile.step_bytes)
        self.block_depth -= self.block_depth % dot.packing.run
        self.depth_blocks = dims.ceildiv(self.depth, self.block_depth)

    def emit(self, frame: KernelFrame, root: Scope) -> None:
        self._block = frame.scratch(root, self.block_depth * self.tile.width, DType.float32)
        super().emit(frame, root)

    def block_of(
        self, scope: Scope, at: Places, panel: Dim, start: Dim, steps: Dim
    ) -> tuple[Reg, Reg]:
        self._unpack(scope.inside(scope.block, sealed=True), at, panel, start, steps)
        return scope.address(self._block, 0), scope.address(self._block, 0)

    def _unpack(self, block: Scope, at: Places, panel: Dim, start: Dim, depth: Dim) -> None:
        strips, length = self._strips, self._strips.packing.run
        with block.loop(self.tile.vectors) as (outer, vector):
            last = dims.minimum(panel * self.tile.vectors + vector, strips.count - 1)
            weights, scale = factors = strips.factors(outer, at, outer.fixed(last, strips.count))
            first = outer.named(outer[start // length])
            with outer.loop(strips.runs, 0, depth // length) as (scope, number):
                run = scope.fixed(first + number, strips.runs)
                strips.prefetch(scope, factors, run)
                factor = None if scale is None else strips.vector(scope, scale, run, 0)
                for step in range(length):
                    weight = strips.vector(scope, weights, run, step)
                    place = (number * length + step) * self.tile.width + vector * scope.lanes
                    scaled = weight if factor is None else scope.block.mul(weight, factor)
                    scope.store(element(self._block, place + scope.lane), scaled)
