"""A convolution by Winograd's method, with both transforms fused: see `passes/winograd.py`.

A unit is a block of patches times some panels. A patch spreads a NaN or an infinity over all its
outputs, so one that comes out non-finite is done again directly.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce

from planish.backends.cpu.codegen.frame import KernelFrame
from planish.backends.cpu.codegen.llvm import PTR, Block, Reg, Type, constant
from planish.backends.cpu.codegen.scope import Places, Scope, element
from planish.backends.cpu.dots import WinogradDot
from planish.backends.cpu.interpolation import OUTPUTS, Method, vanishing_at
from planish.backends.cpu.schedules.panels import PanelSchedule
from planish.backends.kernel import Kernel
from planish.executable.cpu.abi import LINE_FLOATS
from planish.executable.cpu.target import Target
from planish.executable.cpu.work import WinogradWork
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Value
from planish.ir.terms import substitute

_BLOCK_BYTES = 512 << 10
_FEWEST_PATCHES, _MOST_PATCHES = 16, 48

_Transform = Callable[[Block, Method, Sequence[Reg]], list[Reg]]


class Winograd(PanelSchedule):
    """Along a dilated axis, a patch is every so many places: there is a line of patches for each
    phase. A line ends in a patch with no outputs for each group of taps after the first."""

    settings = 3

    def __init__(self, kernel: Kernel, dot: WinogradDot, target: Target) -> None:
        super().__init__(kernel, dot, dot.transformed, target)
        rank, self.length = len(dot.over) - 1, dims.estimate(dot.over[0].extent)
        self.method, self.dilation = Method.for_window(self.length), dot.dilation
        self.images, self.axes = self.rows[:-rank], self.rows[-rank:]
        self.points = self.method.side**rank
        self.most_taps = self.groups = -(-self.length // self.method.taps)
        counts = (dims.ceildiv(i.extent, OUTPUTS * self.dilation) for i in self.axes)
        self.grid = [Index(-2 - n, count + self.groups - 1) for n, count in enumerate(counts)]
        self.phase = Index(-1, self.dilation)
        self.patches = dims.extent_of([*self.images, self.phase, *self.grid])
        tile = self.tile
        self.channels = -(-dims.estimate(self.depth) // tile.lanes) * tile.lanes
        fitting = _BLOCK_BYTES // (self.points * 4 * (self.channels + tile.width))
        wanted = min(_MOST_PATCHES, max(_FEWEST_PATCHES, fitting))
        self.most_patches = -(-wanted // tile.rows) * tile.rows
        # The odd cache line keeps the streams of a transform out of each other's cache sets.
        self.input_stride = (self.most_patches + self.groups - 1) * self.channels + LINE_FLOATS
        self.sum_stride = self.most_patches * tile.width + LINE_FLOATS

    def work(self) -> WinogradWork:
        tile = self.tile
        cycles = self.groups * self.depth * (self.points * tile.vectors // 2)
        return WinogradWork(
            self.patches, self.panels, cycles, self.most_patches, tile.rows, tile.step_bytes
        )

    def emit(self, frame: KernelFrame, root: Scope) -> None:
        block_patches, group_panels, self.prefetch_step = frame.settings
        self.inputs = frame.scratch(root, self.points * self.input_stride, DType.float32)
        self.sums = frame.scratch(root, self.points * self.sum_stride, DType.float32)
        self.outputs = frame.scratch(
            root, OUTPUTS ** len(self.axes) * self.tile.width, DType.float32
        )
        self.pixels = frame.scratch(root, self.points, DType.int64)
        blocks = root.named(root[dims.ceildiv(self.patches, block_patches)])
        groups = root.named(root[dims.ceildiv(self.panels, group_panels)])
        with frame.units(root, blocks * groups) as (unit, number):
            first = unit.named(unit[number // groups * block_patches])
            count = unit.named(unit[dims.minimum(block_patches, self.patches - first)])
            read = dims.minimum(count + self.groups - 1, self.patches - first)
            with unit.loop(read) as (scope, slot):
                self._transform_input(scope, self._corner(scope, first + slot), slot)
            start = unit.named(unit[number % groups * group_panels])
            stop = dims.minimum(start + group_panels, self.panels)
            with unit.loop(self.panels, start, stop) as (each, panel):
                self._multiply_points(each, panel, count)
                with each.loop(count) as (scope, slot):
                    self._finish_patch(scope, self._corner(scope, first + slot), slot, panel)

    def _corner(self, scope: Scope, patch: Dim) -> Places:
        """Return the index of a patch's first output."""
        counters = [*self.images, self.phase, *self.grid]
        at = scope.spread(scope.fixed(patch, self.patches), counters)
        phase, step = at.pop(self.phase), OUTPUTS * self.dilation
        corner = [at.pop(index) * step + phase for index in self.grid]
        return at | dict(zip(self.axes, corner, strict=True))

    @contextmanager
    def _places(
        self, scope: Scope, corner: Places, side: int, counts: Sequence[Dim]
    ) -> Iterator[tuple[Scope, Places, Dim]]:
        """Loop over the first `counts` places along each side of a patch, and number them."""
        at = dict(corner)
        number: Dim = 0
        with ExitStack() as loops:
            for axis, count in zip(self.axes, counts, strict=True):
                scope, step = loops.enter_context(scope.loop(side, 0, count))
                at[axis] += step * self.dilation
                number = number * side + step
            yield scope, at, number

    def _transform_input(self, patch: Scope, corner: Places, slot: Dim) -> None:
        side, reach = self.method.side, (self.length - 1) * self.dilation
        with self._places(patch, corner, side, [side] * len(self.axes)) as (scope, at, number):
            needed = reduce(operator.and_, (expr.less(at[i], i.extent + reach) for i in self.axes))
            pixel = substitute(self.dot.left, at | dict.fromkeys(self.dot.over, 0))
            pointer = self.pointer_to(scope, expr.only_if(needed, pixel))
            scope.block.store(pointer, scope.address(self.pixels, number))
        for scope, channel, active in patch.vectors(self.depth):

            def read(number: int) -> Reg:
                pixel = Value(DType.float32, (self.depth,))
                pointer = scope.block.load(PTR, scope.address(self.pixels, number))
                return scope.load_from(pointer, element(pixel, channel, active))

            for point, value in enumerate(self._transformed(scope.block, _evaluate, read)):
                offset = point * self.input_stride + slot * self.channels + channel
                scope.store(element(self.inputs, offset), value)

    def _transformed(
        self, b: Block, transform: _Transform, read: Callable[[int], Reg]
    ) -> list[Reg]:
        """Transform the columns of a patch and then any rows; return it in row-major order."""
        step = self.points // self.method.side
        lines = (range(first, self.points, step) for first in range(step))
        columns = [transform(b, self.method, [*map(read, line)]) for line in lines]
        if len(self.axes) == 1:
            return columns[0]
        return [x for row in zip(*columns, strict=True) for x in transform(b, self.method, row)]

    def _multiply_points(self, outer: Scope, panel: Dim, count: Dim) -> None:
        tile = self.tile
        with (
            outer.loop(self.points) as (each, point),
            each.loop(dims.ceildiv(count, tile.rows)) as (scope, turn),
        ):
            top = turn * tile.rows
            rows = scope.named(scope[dims.minimum(tile.rows, count - top)])
            for group, slot in itertools.product(range(self.groups), range(tile.rows)):
                offset = point * self.input_stride + (top + slot + group) * self.channels
                self.set_row(scope, group, slot, scope.address(self.inputs, offset))
            weights = (panel * self.points + point) * self.groups * self.depth * tile.width
            sums = scope.address(self.sums, point * self.sum_stride + top * tile.width)
            shape = rows, self.groups, self.depth
            self.multiply(scope, shape, weights, sums, 0, turn, self.prefetch_step)

    def _finish_patch(self, patch: Scope, corner: Places, slot: Dim, panel: Dim) -> None:
        width, lanes = self.tile.width, self.tile.lanes
        poison = patch.block.variable(constant(0, Type("float", lanes)))
        with patch.loop(self.tile.vectors) as (scope, vector):
            b, column = scope.block, vector * lanes + scope.lane

            def read(point: int) -> Reg:
                offset = point * self.sum_stride + slot * width + column
                return scope.load(element(self.sums, offset))

            values = self._transformed(b, _interpolate, read)
            for place, value in enumerate(values):
                scope.store(element(self.outputs, place * width + column), value)
            while len(values) > 1:
                values = [b.add(*pair) for pair in zip(values[::2], values[1::2], strict=True)]
            poison.set(b, b.fma(values[0], 0.0, poison.get(b)))
        is_spoilt = patch.block.any(patch.block.compare("uno", poison.get(patch.block), 0.0))
        left = (dims.ceildiv(i.extent - corner[i], self.dilation) for i in self.axes)
        counts = [dims.minimum(OUTPUTS, count) for count in left]
        with self._places(patch, corner, OUTPUTS, counts) as (scope, at, number):
            at |= {axis: scope.fixed(at[axis], axis.extent) for axis in self.axes}
            with scope.block.when(is_spoilt) as rare:
                self._directly(scope.inside(rare, sealed=True), at, panel, number * width)
            self.finish_row(scope, at, panel, self.outputs, number * width)

    def _directly(self, outer: Scope, at: Places, panel: Dim, start: Dim) -> None:
        with outer.loop(self.tile.width) as (scope, slot):
            column = dims.minimum(panel * self.tile.width + slot, self.width - 1)
            places = at | row_major.spread(scope.fixed(column, self.width), self.columns)
            total = scope[substitute(self.dot.spelled_out(), places)]
            scope.store(element(self.outputs, start + slot), total)


def _weighted(b: Block, terms: Iterable[tuple[float, Reg]]) -> Reg:
    (factor, x), *rest = terms
    total = x if factor == 1 else b.mul(x, factor)
    for factor, x in rest:
        total = b.add(x, total) if factor == 1 else b.fma(x, factor, total)
    return total


def _evaluate(b: Block, method: Method, inputs: Sequence[Reg]) -> list[Reg]:
    def by_roots(roots: Sequence[float], first: int) -> Reg:
        alternate = inputs[first::2][: len(roots) + 1]
        return _weighted(b, zip(vanishing_at(roots), reversed(alternate), strict=True))

    values = [by_roots(method.pairs, 0)] if method.has_zero else []
    for point in method.pairs:
        others = [other for other in method.pairs if other != point]
        low, high = (by_roots(others, method.has_zero + n) for n in (0, 1))
        values += (b.fma(low, point, high), b.fma(low, -point, high))
    return [*values, by_roots(method.pairs, method.has_zero)]


def _interpolate(b: Block, method: Method, values: Sequence[Reg]) -> list[Reg]:
    *finite, infinite = values[method.has_zero :]
    pairs = list(zip(finite[::2], finite[1::2], strict=True))
    even, odd = ([combine(*pair) for pair in pairs] for combine in (b.add, b.sub))
    ends = {0: values[: method.has_zero], OUTPUTS - 1: [infinite]}

    def output(power: int) -> Reg:
        factors = (point**power for point in method.pairs)
        terms = zip(factors, odd if power % 2 else even, strict=True)
        return _weighted(b, [*((1, x) for x in ends.get(power, ())), *terms])

    return [*map(output, range(OUTPUTS))]
