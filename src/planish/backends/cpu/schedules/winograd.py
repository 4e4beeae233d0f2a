"""Convolution by Winograd's method, with both transforms fused. `passes/winograd.py` chooses it.

A unit is a block of patches times some panels. The method spreads the rounding error of a patch's
largest input, or a NaN, over all its outputs. So a patch is screened as it is transformed, and the
outputs of an uneven one are computed directly, with the same register tile.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

from planish.backends.cpu.codegen import arithmetic
from planish.backends.cpu.codegen.frame import KernelFrame
from planish.backends.cpu.codegen.llvm import PTR, Block, Reg, Type, Variable, constant
from planish.backends.cpu.codegen.scope import Places, Scope, element
from planish.backends.cpu.codegen.work import WinogradWork
from planish.backends.cpu.dots import WinogradDot
from planish.backends.cpu.interpolation import FILTER_SCALE, OUTPUTS, Method, vanishing_at
from planish.backends.cpu.schedules.panels import PanelSchedule
from planish.backends.kernel import Kernel
from planish.executable.cpu.abi import LINE_FLOATS
from planish.executable.cpu.target import Target
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Value
from planish.ir.terms import substitute

_BLOCK_BYTES = 512 << 10
_FEWEST_PATCHES, _MOST_PATCHES = 16, 48
_MOST_UNEVENNESS = 8
"""How many times the energy of a probe a patch may have, for each term of a window's sum. It keeps
an output's error under 1e-4 of its terms' magnitudes, and few patches of a trained network fail."""
_LEAST_ENERGY = 2.0**-80
"""Below this, squares may have underflowed."""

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
        self.groups, self.most_taps = -(-self.length // self.method.taps), self.length**rank
        counts = (dims.ceildiv(i.extent, OUTPUTS * self.dilation) for i in self.axes)
        self.grid = [Index(-2 - n, count + self.groups - 1) for n, count in enumerate(counts)]
        self.image, self.filters = (expr.loads_in(x)[0] for x in (dot.left, dot.right))
        self.gains, self.zero = dot.gains, constant(0, Type("float", self.tile.lanes))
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
        self.energies = frame.scratch(root, self.most_patches + self.groups, DType.float32)
        self.widened = frame.scratch(
            root, self.tile.rows * self.most_taps * self.channels, DType.float32
        )
        self.even = frame.scratch(root, self.most_patches, DType.int64)
        self.direct = frame.scratch(root, self.most_patches * OUTPUTS**2, DType.int64)
        blocks = root.named(root[dims.ceildiv(self.patches, block_patches)])
        groups = root.named(root[dims.ceildiv(self.panels, group_panels)])
        with frame.units(root, blocks * groups) as (unit, number):
            first = unit.named(unit[number // groups * block_patches])
            count = unit.named(unit[dims.minimum(block_patches, self.patches - first)])
            read = dims.minimum(count + self.groups - 1, self.patches - first)
            with unit.loop(read) as (scope, slot):
                self._transform_input(scope, self._corner(scope, first + slot), slot)
            even, direct = self._screen(unit, first, count)
            start = unit.named(unit[number % groups * group_panels])
            stop = dims.minimum(start + group_panels, self.panels)
            with unit.loop(self.panels, start, stop) as (each, panel):
                self._multiply_points(each, panel, even)
                with each.loop(even) as (scope, n):
                    corner = self._corner(scope, first + _entry(scope, self.even, n))
                    self._finish_patch(scope, corner, n, panel)
                self._convolve_directly(each, panel, direct)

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
            pixel = substitute(self.image, at | dict.fromkeys(self.dot.over, 0))
            pointer = self.pointer_to(scope, expr.only_if(needed, pixel))
            scope.block.store(pointer, scope.address(self.pixels, number))
        energy = patch.block.variable(self.zero)
        for scope, channel, active in patch.vectors(self.depth):
            b = scope.block
            squares = [self.zero] * 4  # Several sums, so that none waits for its last addition.

            def read(number: int) -> Reg:
                pointer = b.load(PTR, scope.address(self.pixels, number))
                x = self._channels_at(scope, pointer, channel, active)
                squares.append(b.fma(x, x, squares.pop(0)))
                return x

            for point, value in enumerate(self._transformed(b, _evaluate, _evaluate, read)):
                offset = point * self.input_stride + slot * self.channels + channel
                scope.store(element(self.inputs, offset), value)
            gains = self._gains(scope, channel, active)
            energy.set(b, b.fma(reduce(b.add, squares), gains, energy.get(b)))
        b = patch.block
        patch.store(element(self.energies, slot), b.lane_of(b.across(b.add, energy.get(b)), 0))

    def _channels_at(self, scope: Scope, pixel: Reg, channel: Dim, active: Expr) -> Reg:
        stored = self.image.value.dtype
        x = scope.load_from(pixel, element(Value(stored, (self.depth,)), channel, active))
        return arithmetic.widen(scope.block, x, DType.bfloat16) if stored is DType.uint16 else x

    def _gains(self, scope: Scope, channel: Dim, active: Expr) -> Reg:
        return scope.vector(scope.at(self.gains, {self.dot.over[-1]: channel}, active))

    def _counts(self, corner: Places) -> list[Dim]:
        """Return how many of a patch's outputs exist, along each side."""
        left = (dims.ceildiv(i.extent - corner[i], self.dilation) for i in self.axes)
        return [dims.minimum(OUTPUTS, count) for count in left]

    def _screen(self, unit: Scope, first: Dim, count: Dim) -> tuple[Dim, Dim]:
        """List the slots of the even patches, and the outputs of the others; return how many."""
        even, direct = unit.block.variable(unit[0]), unit.block.variable(unit[0])

        def append(scope: Scope, to: Value, length: Variable, item: Dim) -> None:
            end = scope.named(length.get(scope.block))
            scope.store(element(to, end), scope[item])
            length.set(scope.block, scope[end + 1])

        with unit.loop(count) as (each, slot):
            corner = self._corner(each, first + slot)
            counts = self._counts(corner)
            with (
                each.when(expr.all_of([expr.less(0, n) for n in counts])) as patch,
                patch.block.either(self._is_even(patch, corner, slot)) as sides,
            ):
                kept, redone = (patch.inside(side, sealed=True) for side in sides)
                append(kept, self.even, even, slot)
                with self._places(redone, corner, OUTPUTS, counts) as (scope, at, _):
                    row = row_major.flatten(
                        [at[i] for i in self.rows], [i.extent for i in self.rows]
                    )
                    append(scope, self.direct, direct, row)
        return unit.named(even.get(unit.block)), unit.named(direct.get(unit.block))

    def _is_even(self, patch: Scope, corner: Places, slot: Dim) -> Reg:
        """Tell whether each window holds a fair share of the patch's energy, which must be finite.

        Every window holds a probe: the middle pixel of one of the patch's inner outputs. Its share
        must lie in two lanes at least, since any one weight may be near zero.
        """
        b, middle = patch.block, dict.fromkeys(self.dot.over[:-1], (self.length - 1) // 2)
        inner = [
            [corner[axis] + dims.minimum(step, count - 1) * self.dilation for step in (1, 2)]
            for axis, count in zip(self.axes, self._counts(corner), strict=True)
        ]
        probes = []
        for place in itertools.product(*inner):
            at = corner | dict(zip(self.axes, place, strict=True)) | middle | {self.dot.over[-1]: 0}
            probes.append(
                (self.pointer_to(patch, substitute(self.image, at)), b.variable(self.zero))
            )
        for scope, channel, active in patch.vectors(self.depth):
            gains, block = self._gains(scope, channel, active), scope.block
            for pixel, share in probes:
                x = self._channels_at(scope, pixel, channel, active)
                share.set(block, block.fma(block.mul(x, x), gains, share.get(block)))
        energy = reduce(
            b.add, (patch.load(element(self.energies, slot + n)) for n in range(self.groups))
        )
        most = _MOST_UNEVENNESS * dims.estimate(self.dot.extent) * patch.lanes
        fair = b.larger(_LEAST_ENERGY, b.mul(energy, 1 / most))
        lanes = (b.count(b.compare("ogt", share.get(b), fair)) for _, share in probes)
        return reduce(partial(b.binary, "and"), (b.compare("ugt", count, 1) for count in lanes))

    def _transformed(
        self, b: Block, first: _Transform, last: _Transform, read: Callable[[int], Reg]
    ) -> list[Reg]:
        """Transform a line, or a patch's columns and then its rows, which come out row-major."""
        side = self.method.side
        if len(self.axes) == 1:
            return last(b, self.method, [*map(read, range(side))])
        columns = [
            first(b, self.method, [*map(read, range(n, side**2, side))]) for n in range(side)
        ]
        return [x for row in zip(*columns, strict=True) for x in last(b, self.method, row)]

    def _multiply_points(self, outer: Scope, panel: Dim, count: Dim) -> None:
        tile = self.tile
        with (
            outer.loop(self.points) as (each, point),
            each.loop(dims.ceildiv(count, tile.rows)) as (scope, turn),
        ):
            top = turn * tile.rows
            rows = scope.named(scope[dims.minimum(tile.rows, count - top)])
            for row in range(tile.rows):
                slot = _entry(scope, self.even, top + dims.minimum(row, rows - 1))
                for group in range(self.groups):
                    offset = point * self.input_stride + (slot + group) * self.channels
                    self.set_row(scope, group, row, scope.address(self.inputs, offset))
            weights = (panel * self.points + point) * self.groups * self.depth * tile.width
            sums = scope.address(self.sums, point * self.sum_stride + top * tile.width)
            shape = rows, self.groups, self.depth
            right = self.block_at(scope, self.packed.value, weights, self.groups * self.depth)
            self.multiply(scope, shape, right, sums, 0, turn, self.prefetch_step)

    def _finish_patch(self, patch: Scope, corner: Places, slot: Dim, panel: Dim) -> None:
        width, lanes = self.tile.width, self.tile.lanes
        with patch.loop(self.tile.vectors) as (scope, vector):
            column = vector * lanes + scope.lane

            def read(point: int) -> Reg:
                offset = point * self.sum_stride + slot * width + column
                return scope.load(element(self.sums, offset))

            unscaled = partial(_interpolate, scale=1 / FILTER_SCALE)
            values = self._transformed(scope.block, _interpolate, unscaled, read)
            for place, value in enumerate(values):
                scope.store(element(self.outputs, place * width + column), value)
        with self._places(patch, corner, OUTPUTS, self._counts(corner)) as (scope, at, number):
            at |= {axis: scope.fixed(at[axis], axis.extent) for axis in self.axes}
            self.finish_row(scope, at, panel, self.outputs, number * width)

    def _as_floats(self, outer: Scope, pixel: Reg, slot: Dim, tap: Dim) -> Reg:
        """Return a pixel as the register tile reads it: a bfloat16 one is copied."""
        if self.image.value.dtype is DType.float32:
            return pixel
        start = (slot * self.most_taps + tap) * self.channels
        for scope, channel, active in outer.vectors(self.depth):
            x = self._channels_at(scope, pixel, channel, active)
            scope.store(element(self.widened, start + channel), x)
        return outer.address(self.widened, start)

    def _convolve_directly(self, outer: Scope, panel: Dim, count: Dim) -> None:
        tile, (*taps, channel) = self.tile, self.dot.over

        is_float32 = self.image.value.dtype is DType.float32

        def output(scope: Scope, number: Dim) -> Places:
            row = scope.fixed(_entry(scope, self.direct, number), dims.extent_of(self.rows))
            return scope.spread(row, self.rows)

        with outer.loop(dims.ceildiv(count, tile.rows)) as (each, turn):
            scope, top = each.inside(each.block, sealed=True), turn * tile.rows
            rows = scope.named(scope[dims.minimum(tile.rows, count - top)])
            with scope.loop(tile.rows) as (row, slot):
                at = output(row, top + dims.minimum(slot, rows - 1)) | {channel: 0}
                for inner, tap in row.steps(self.most_taps, 9 if is_float32 else 0):
                    left = substitute(self.image, at | row_major.spread(tap, taps))
                    pixel = self._as_floats(inner, self.pointer_to(inner, left), slot, tap)
                    self.set_row(inner, tap, slot, pixel)
            right = self.block_at(
                scope, self.filters.value, panel * self.dot.extent * tile.width, 0
            )
            shape = rows, self.most_taps, self.depth
            self.multiply(scope, shape, right, scope.address(self.sums, 0), 0, 0, 0)
            with scope.loop(tile.rows, 0, rows) as (row, slot):
                self.finish_row(row, output(row, top + slot), panel, self.sums, slot * tile.width)


def _entry(scope: Scope, numbers: Value, place: Dim) -> Dim:
    return scope.named(scope.load(element(numbers, place)))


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


def _interpolate(b: Block, method: Method, values: Sequence[Reg], scale: float = 1) -> list[Reg]:
    *finite, infinite = values[method.has_zero :]
    pairs = list(zip(finite[::2], finite[1::2], strict=True))
    even, odd = ([combine(*pair) for pair in pairs] for combine in (b.add, b.sub))
    ends = {0: values[: method.has_zero], OUTPUTS - 1: [infinite]}

    def output(power: int) -> Reg:
        factors = (point**power * scale for point in method.pairs)
        terms = zip(factors, odd if power % 2 else even, strict=True)
        return _weighted(b, [*((scale, x) for x in ends.get(power, ())), *terms])

    return [*map(output, range(OUTPUTS))]
