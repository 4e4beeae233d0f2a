"""Matmuls whose right operand may change between calls, such as unfrozen PyTorch weights.

Packing it in memory would cost more than multiplying a few rows by it. So a few rows stream it
once from where it lies, and more rows share blocks that are packed in scratch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from planish.backends.cpu.codegen import bfloat16, tiles
from planish.backends.cpu.codegen.frame import Generated, KernelFrame, kernel_frame
from planish.backends.cpu.codegen.llvm import Module, Reg, Type, constant
from planish.backends.cpu.codegen.scope import Given, Places, Scope, element
from planish.backends.cpu.codegen.work import PlainWork
from planish.backends.cpu.dots import FedDot, PanelDot
from planish.backends.cpu.schedules.matmul import Matmul
from planish.backends.kernel import Kernel
from planish.executable.cpu.abi import CACHE_LINE
from planish.executable.cpu.matmul_units import FMA, Shape
from planish.executable.cpu.target import Target
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, Value, loads_in
from planish.ir.terms import substitute, swapped
from planish.numerics import narrow

MOST_DIRECT_ROWS = 8
_ROWS_TOGETHER = 4
_STEPS_AHEAD = 24
_SHORTEST_RUN, _LONGEST_RUN, _FEWEST_RUNS = 128, 1024, 4
"""Of the columns of a unit. Long runs stream well, and threads need several."""


def _steps_of(scope: Scope, x: Expr, depth: Index, step: Dim, active: Expr, group: int) -> Reg:
    """Load a vector of steps along the depth, with zeros where not active."""
    if group == 1:
        return scope.vector(scope.at(x, {depth: step}, active))
    first = substitute(loads_in(x)[0], {depth: 0})
    words = element(Value(DType.float32, (0,)), step, active)
    return scope.load_from(scope.address(first.value, first.index[0]), words)


def _prefetch(scope: Scope, x: Expr, at: Places) -> None:
    load = loads_in(x)[0]
    scope.block.prefetch(scope.address(load.value, substitute(load.index[0], at)))


def for_few_rows(kernel: Kernel, dot: FedDot, target: Target) -> Generated:
    if dot.is_along_depth:
        return _DotProducts(kernel, dot, target).generate()
    return _scaled_rows(kernel, dot, target)


def _store(outer: Scope, kernel: Kernel, dot: FedDot, at: Places, active: Expr, sums: Reg) -> None:
    """Run the epilogue on a vector of sums."""
    total = Given("sum", dot.dtype)
    scope, epilogue = outer.given(total, sums), swapped(kernel.body, dot, total)
    scope.store(scope.at(kernel.target, at, active), scope[scope.at(epilogue, at, active)])


def _scaled_rows(kernel: Kernel, dot: FedDot, target: Target) -> Generated:
    """Add up multiples of the right operand's rows. A unit is a long run of their columns."""
    (batch, rows, columns), [depth], lanes = dot.roles(kernel.indices), dot.over, target.lanes()
    height, width = dims.extent_of(rows), dims.estimate(dims.extent_of(columns))
    runs = min(
        -(-width // _SHORTEST_RUN), -(-width // (_FEWEST_RUNS * _LONGEST_RUN)) * _FEWEST_RUNS
    )
    vectors, together = -(-width // (runs * lanes)), math.gcd(dims.estimate(depth.extent), 8)
    runs = -(-width // (vectors * lanes))
    module, units = Module(), dims.extent_of(batch) * runs
    with (
        kernel_frame(module, kernel, target, lanes) as (frame, root),
        frame.units(root, units) as (unit, number),
    ):
        sums = frame.scratch(root, MOST_DIRECT_ROWS * vectors * lanes, DType.float32)
        factors = frame.scratch(root, MOST_DIRECT_ROWS * together, DType.float32)
        at, start = unit.spread(number // runs, batch), unit.fixed(number % runs, runs) * vectors
        stop = dims.minimum(start + vectors, -(-width // lanes))

        def sum_at(row: Dim, column: Dim) -> Load:
            return element(sums, (row * vectors - start) * lanes + column)

        with unit.loop(height * vectors) as (scope, vector):
            scope.store(element(sums, vector * lanes + scope.lane), constant(0, Type("float")))
        with unit.loop(depth.extent // together) as (outer, turn):
            steps = [at | {depth: turn * together + n} for n in range(together)]
            with outer.loop(height) as (scope, row):
                for n, step in enumerate(steps):
                    left = substitute(dot.left, step | scope.spread(row, rows))
                    scope.store(element(factors, row * together + n), scope[left])
            for each, column, active in outer.vectors(width, start, stop):
                places = [step | row_major.spread(column, columns) for step in steps]
                weights = [each.vector(each.at(dot.right, place, active)) for place in places]
                for step in steps:
                    later = row_major.spread(column - each.lane, columns)
                    _prefetch(each, dot.right, step | later | {depth: step[depth] + 2 * together})
                with each.loop(height) as (scope, row):
                    b, part = scope.block, constant(0, Type("float", lanes))
                    for n, weight in enumerate(weights):
                        part = b.fma(scope.load(element(factors, row * together + n)), weight, part)
                    scope.store(sum_at(row, column), b.add(part, scope.load(sum_at(row, column))))
        with unit.loop(height) as (outer, row):
            for scope, column, active in outer.vectors(width, start, stop):
                place = at | outer.spread(row, rows) | row_major.spread(column, columns)
                _store(scope, kernel, dot, place, active, scope.load(sum_at(row, column)))
    cycles = units * vectors * dims.maximum(height, _ROWS_TOGETHER) * dot.extent
    return Generated(str(module), PlainWork(units, cycles))


class _DotProducts:
    """A unit is as many columns as there are lanes, times all the rows."""

    def __init__(self, kernel: Kernel, dot: FedDot, target: Target) -> None:
        self.kernel, self.dot, self.target, self.lanes = kernel, dot, target, target.lanes()
        self.batch, self.rows, self.columns = dot.roles(kernel.indices)
        self.height, self.width = dims.extent_of(self.rows), dims.extent_of(self.columns)
        self.unit = FMA
        if dot.tile.unit != FMA:
            self.unit = target.without(Shape.tile).without(Shape.square).unit_for(dot.precision)
        most = _ROWS_TOGETHER if target.registers >= 32 else _ROWS_TOGETHER - 1
        self.together = min(most, self.height) if isinstance(self.height, int) else most

    def generate(self) -> Generated:
        module, strips = Module(), dims.ceildiv(self.width, self.lanes)
        units = dims.extent_of(self.batch) * strips
        with kernel_frame(module, self.kernel, self.target, self.lanes) as (frame, root):
            self.parts = frame.scratch(root, self.together * self.lanes**2, DType.float32)
            with frame.units(root, units) as (unit, number):
                at = unit.spread(number // strips, self.batch)
                first = unit.fixed(number % strips, strips) * self.lanes
                with unit.loop(dims.ceildiv(self.height, self.together)) as (scope, turn):
                    self._multiply(scope, at, turn * self.together, first)
                    self._finish(scope, at, turn * self.together, first)
        cycles = units * dims.maximum(self.height, _ROWS_TOGETHER) * self.dot.extent
        return Generated(str(module), PlainWork(units, cycles))

    def _some(
        self, scope: Scope, x: Expr, indices: Sequence[Index], first: Dim, count: int
    ) -> list[Expr]:
        """Return `x` for neighbouring rows or columns. Those past the last repeat it."""
        extent = dims.extent_of(indices)
        numbers = (scope.fixed(dims.minimum(first + n, extent - 1), extent) for n in range(count))
        return [substitute(x, scope.spread(number, indices)) for number in numbers]

    def _multiply(self, outer: Scope, at: Places, top: Dim, first: Dim) -> None:
        """Leave in `parts`, for each row and column, a vector whose lanes add up to its sum."""
        [depth], group, across = self.dot.over, self.unit.group, 4
        left, right = (substitute(x, at) for x in self.dot.children)
        lefts = self._some(outer, left, self.rows, top, self.together)
        zero = constant(0, Type("float", self.lanes))
        with outer.loop(self.lanes // across) as (each, number):
            column = first + number * across
            rights = self._some(each, right, self.columns, column, 2 * across)
            total = tiles.Accumulators(each.block, [[zero] * self.together] * across, self.unit)
            for scope, step, active in each.vectors(depth.extent // group):
                rows = [_steps_of(scope, x, depth, step, active, group) for x in lefts]
                total.step(
                    scope.block,
                    lambda n: _steps_of(scope, rights[n], depth, step, active, group),
                    rows,
                )
                for x in rights[across:]:
                    _prefetch(scope, x, {depth: (step - scope.lane) * group})
            for n, sums in enumerate(total.rows(each.block)):
                for row, part in enumerate(sums):
                    place = (row * self.lanes + number * across + n) * self.lanes
                    each.store(element(self.parts, place + each.lane), part)

    def _finish(self, outer: Scope, at: Places, top: Dim, first: Dim) -> None:
        with outer.loop(self.together, 0, dims.minimum(self.together, self.height - top)) as (
            each,
            row,
        ):
            starts = ((row * self.lanes + n) * self.lanes for n in range(self.lanes))
            parts = [each.load(element(self.parts, start + each.lane)) for start in starts]
            column, sums = first + each.lane, tiles.sum_of_each(each.block, parts)
            place = at | each.spread(top + row, self.rows) | row_major.spread(column, self.columns)
            _store(each, self.kernel, self.dot, place, expr.less(column, self.width), sums)


class FedPanels(Matmul):
    """Packs each block of a panel just before its use."""

    def __init__(self, kernel: Kernel, dot: FedDot, target: Target) -> None:
        [self.along], group = dot.over, dot.tile.group
        self.source, self.is_along_depth = dot.right, dot.is_along_depth
        step, member = Index(self.along.number, self.along.extent // group), Index(-1, group)
        over, at = ((step,), step) if group == 1 else ((step, member), step * group + member)
        left, right = (substitute(x, {self.along: at}) for x in dot.children)
        plain = PanelDot(over, left, right, dot.precision, dot.tile)
        super().__init__(replace(kernel, body=swapped(kernel.body, dot, plain)), plain, target)

    def emit(self, frame: KernelFrame, root: Scope) -> None:
        rows = self.block_depth + self.tile.lanes
        self.block = frame.scratch(root, rows * self.tile.width, DType.float32)
        super().emit(frame, root)

    def block_of(
        self, scope: Scope, at: Places, panel: Dim, start: Dim, steps: Dim
    ) -> tuple[Reg, Reg]:
        source, width = substitute(self.source, at), self.tile.width
        depth = scope.named(scope[steps])
        (self._transpose if self.is_along_depth else self._copy)(
            scope, source, panel * width, start, depth
        )
        # Along the depth, the next panel is one run of memory. Each block prefetches a part of it.
        column = scope.fixed(dims.minimum((panel + 1) * width, self.width - 1), self.width)
        following = substitute(
            loads_in(source)[0], scope.spread(column, self.columns) | {self.along: 0}
        )
        ahead = scope.address(following.value, following.index[0] + start * self.tile.step)
        block = scope.address(self.block, 0)
        return block, ahead if self.is_along_depth else block

    def _transpose(self, outer: Scope, source: Expr, first: Dim, start: Dim, depth: Dim) -> None:
        lanes, group = self.tile.lanes, self.tile.group
        with outer.loop(self.tile.vectors) as (each, vector):
            last = self.width - 1
            numbers = (dims.minimum(first + vector * lanes + n, last) for n in range(lanes))
            places = [each.spread(each.fixed(n, self.width), self.columns) for n in numbers]
            for scope, step, active in each.vectors(depth):
                columns = (substitute(source, at) for at in places)
                square = [
                    _steps_of(scope, x, self.along, start + step, active, group) for x in columns
                ]
                for n, row in enumerate(tiles.transpose(scope.block, square)):
                    place = (step - scope.lane + n) * self.tile.width + vector * lanes
                    scope.store(element(self.block, place + scope.lane), row)

    def _copy(self, outer: Scope, source: Expr, first: Dim, start: Dim, depth: Dim) -> None:
        lanes, group = self.tile.lanes, self.tile.group
        with outer.loop(self.block_depth, 0, depth) as (scope, step):
            for slot in range(0, self.tile.width, lanes):
                column = first + slot + scope.lane
                at, active = row_major.spread(column, self.columns), expr.less(column, self.width)
                places = [at | {self.along: (start + step) * group + n} for n in range(group)]
                word, *high = (scope.at(source, place, active) for place in places)
                if high:
                    word = bfloat16.word_of(
                        *(narrow.encode(x, DType.bfloat16) for x in (word, *high))
                    )
                scope.store(
                    element(self.block, step * self.tile.width + slot + scope.lane),
                    scope.vector(word),
                )
                for n in range(
                    group
                    if slot * loads_in(source)[0].value.dtype.itemsize % CACHE_LINE == 0
                    else 0
                ):
                    later = {self.along: (start + step + _STEPS_AHEAD) * group + n}
                    _prefetch(scope, source, row_major.spread(first + slot, self.columns) | later)
