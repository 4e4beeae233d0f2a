"""A 3x3 convolution by Winograd's method, with both transforms fused: see `passes/winograd.py`.

A unit is a block of patches times some panels. A patch spreads a NaN or an infinity over all its
outputs, so one that comes out non-finite is done again directly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from planish.backends.cpu.abi import LINE_FLOATS
from planish.backends.cpu.codegen.frame import KernelFrame
from planish.backends.cpu.codegen.llvm import PTR, Block, Reg, Type, constant
from planish.backends.cpu.codegen.scope import Places, Scope, element
from planish.backends.cpu.dots import WinogradDot
from planish.backends.cpu.passes.winograd import FAR, NEAR, OUTPUTS, SIDE, TAPS
from planish.backends.cpu.schedules.panels import PanelSchedule
from planish.backends.cpu.target import Target
from planish.backends.cpu.work import WinogradWork
from planish.backends.kernel import Kernel
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Value
from planish.ir.terms import substitute

_POINTS = SIDE * SIDE
_BLOCK_BYTES = 512 << 10
_FEWEST_PATCHES, _MOST_PATCHES = 16, 48


class Winograd(PanelSchedule):
    settings = 3

    def __init__(self, kernel: Kernel, dot: WinogradDot, target: Target) -> None:
        super().__init__(kernel, dot, dot.transformed, target)
        *self.images, self.y, self.x = self.rows
        self.grid = [
            Index(-1 - n, dims.ceildiv(i.extent, OUTPUTS)) for n, i in enumerate(self.rows[-2:])
        ]
        self.patches = dims.extent_of([*self.images, *self.grid])
        tile = self.tile
        self.channels = -(-dims.estimate(self.depth) // tile.lanes) * tile.lanes
        fitting = _BLOCK_BYTES // (_POINTS * 4 * (self.channels + tile.width))
        wanted = min(_MOST_PATCHES, max(_FEWEST_PATCHES, fitting))
        self.most_patches = -(-wanted // tile.rows) * tile.rows
        # The odd cache line keeps the 36 streams of a transform out of each other's cache sets.
        self.input_stride = self.most_patches * self.channels + LINE_FLOATS
        self.sum_stride = self.most_patches * tile.width + LINE_FLOATS

    def work(self) -> WinogradWork:
        tile = self.tile
        cycles = self.depth * (_POINTS * tile.vectors // 2)
        return WinogradWork(
            self.patches, self.panels, cycles, self.most_patches, tile.rows, tile.step_bytes
        )

    def emit(self, frame: KernelFrame, root: Scope) -> None:
        block_patches, group_panels, self.prefetch_step = frame.settings
        self.inputs = frame.scratch(root, _POINTS * self.input_stride, DType.float32)
        self.sums = frame.scratch(root, _POINTS * self.sum_stride, DType.float32)
        self.outputs = frame.scratch(root, OUTPUTS * OUTPUTS * self.tile.width, DType.float32)
        self.pixels = frame.scratch(root, _POINTS, DType.int64)
        blocks = root.named(root[dims.ceildiv(self.patches, block_patches)])
        groups = root.named(root[dims.ceildiv(self.panels, group_panels)])
        with frame.units(root, blocks * groups) as (unit, number):
            first = unit.named(unit[number // groups * block_patches])
            count = unit.named(unit[dims.minimum(block_patches, self.patches - first)])
            with unit.loop(count) as (scope, slot):
                self._transform_input(scope, self._corner(scope, first + slot), slot)
            start = unit.named(unit[number % groups * group_panels])
            stop = dims.minimum(start + group_panels, self.panels)
            with unit.loop(self.panels, start, stop) as (each, panel):
                self._multiply_points(each, panel, count)
                with each.loop(count) as (scope, slot):
                    self._finish_patch(scope, self._corner(scope, first + slot), slot, panel)

    def _corner(self, scope: Scope, patch: Dim) -> Places:
        """Return the index of a patch's first output."""
        at = scope.spread(scope.fixed(patch, self.patches), [*self.images, *self.grid])
        down, across = (at.pop(index) * OUTPUTS for index in self.grid)
        return at | {self.y: down, self.x: across}

    def _transform_input(self, patch: Scope, corner: Places, slot: Dim) -> None:
        with patch.loop(SIDE) as (row, i), row.loop(SIDE) as (scope, j):
            y, x = corner[self.y] + i, corner[self.x] + j
            at = corner | {self.y: y, self.x: x} | dict.fromkeys(self.dot.over, 0)
            needed = expr.less(y, self.y.extent + TAPS - 1) & expr.less(x, self.x.extent + TAPS - 1)
            pointer = self.pointer_to(scope, expr.only_if(needed, substitute(self.dot.left, at)))
            scope.block.store(pointer, scope.address(self.pixels, i * SIDE + j))
        for scope, channel, active in patch.vectors(self.depth):

            def read(i: int, j: int) -> Reg:
                pixel = Value(DType.float32, (self.depth,))
                pointer = scope.block.load(PTR, scope.address(self.pixels, i * SIDE + j))
                return scope.load_from(pointer, element(pixel, channel, active))

            values = _both_ways(scope.block, _evaluate, read)
            for point, value in enumerate(values):
                offset = point * self.input_stride + slot * self.channels + channel
                scope.store(element(self.inputs, offset), value)

    def _multiply_points(self, outer: Scope, panel: Dim, count: Dim) -> None:
        tile = self.tile
        with (
            outer.loop(_POINTS) as (each, point),
            each.loop(dims.ceildiv(count, tile.rows)) as (scope, turn),
        ):
            top = turn * tile.rows
            rows = scope.named(scope[dims.minimum(tile.rows, count - top)])
            for slot in range(tile.rows):
                offset = point * self.input_stride + (top + slot) * self.channels
                self.set_row(scope, 0, slot, scope.address(self.inputs, offset))
            weights = (panel * _POINTS + point) * self.depth * tile.width
            sums = scope.address(self.sums, point * self.sum_stride + top * tile.width)
            self.multiply(scope, (rows, 1, self.depth), weights, sums, 0, turn, self.prefetch_step)

    def _finish_patch(self, patch: Scope, corner: Places, slot: Dim, panel: Dim) -> None:
        width, lanes = self.tile.width, self.tile.lanes
        poison = patch.block.variable(constant(0, Type("float", lanes)))
        with patch.loop(self.tile.vectors) as (scope, vector):
            b, column = scope.block, vector * lanes + scope.lane

            def read(i: int, j: int) -> Reg:
                offset = (i * SIDE + j) * self.sum_stride + slot * width + column
                return scope.load(element(self.sums, offset))

            values = _both_ways(b, _interpolate, read)
            for place, value in enumerate(values):
                scope.store(element(self.outputs, place * width + column), value)
            while len(values) > 1:
                values = [b.add(*pair) for pair in zip(values[::2], values[1::2], strict=True)]
            poison.set(b, b.fma(values[0], 0.0, poison.get(b)))
        is_spoilt = patch.block.any(patch.block.compare("uno", poison.get(patch.block), 0.0))
        down, across = (dims.minimum(OUTPUTS, i.extent - corner[i]) for i in (self.y, self.x))
        with patch.loop(OUTPUTS, 0, down) as (row, i), row.loop(OUTPUTS, 0, across) as (scope, j):
            y, x = (
                scope.fixed(corner[n] + step, n.extent) for n, step in ((self.y, i), (self.x, j))
            )
            at, start = corner | {self.y: y, self.x: x}, (i * OUTPUTS + j) * width
            with scope.block.when(is_spoilt) as rare:
                self._directly(scope.inside(rare, sealed=True), at, panel, start)
            self.finish_row(scope, at, panel, self.outputs, start)

    def _directly(self, outer: Scope, at: Places, panel: Dim, start: Dim) -> None:
        with outer.loop(self.tile.width) as (scope, slot):
            column = dims.minimum(panel * self.tile.width + slot, self.width - 1)
            places = at | row_major.spread(scope.fixed(column, self.width), self.columns)
            total = scope[substitute(self.dot.spelled_out(), places)]
            scope.store(element(self.outputs, start + slot), total)


def _both_ways(
    b: Block,
    transform: Callable[[Block, Sequence[Reg]], list[Reg]],
    read: Callable[[int, int], Reg],
) -> list[Reg]:
    """Transform the columns of a patch and then its rows; return it in row-major order."""
    columns = [transform(b, [read(i, j) for i in range(SIDE)]) for j in range(SIDE)]
    return [x for row in zip(*columns, strict=True) for x in transform(b, row)]


def _evaluate(b: Block, d: Sequence[Reg]) -> list[Reg]:
    def end(low: Reg, middle: Reg, high: Reg) -> Reg:
        return b.fma(low, (NEAR * FAR) ** 2, b.fma(middle, -(NEAR**2 + FAR**2), high))

    def pair(point: float, other: float) -> list[Reg]:
        even, odd = b.fma(d[2], -(other**2), d[4]), b.fma(d[1], -(other**2), d[3])
        return [b.fma(odd, point, even), b.fma(odd, -point, even)]

    return [end(*d[0::2]), *pair(NEAR, FAR), *pair(FAR, NEAR), end(*d[1::2])]


def _interpolate(b: Block, m: Sequence[Reg]) -> list[Reg]:
    even = b.add(m[1], m[2]), b.add(m[3], m[4])
    odd = b.sub(m[1], m[2]), b.sub(m[3], m[4])
    return [
        b.add(b.add(m[0], even[0]), even[1]),
        b.fma(odd[0], NEAR, b.mul(odd[1], FAR)),
        b.fma(even[0], NEAR**2, b.mul(even[1], FAR**2)),
        b.fma(odd[0], NEAR**3, b.fma(odd[1], FAR**3, m[5])),
    ]
