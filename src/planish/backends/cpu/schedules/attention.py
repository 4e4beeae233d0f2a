"""Attention by blocks of keys, with a running maximum and sum: no matrix of scores exists.

Queries lie along the lanes. So softmax needs nothing across lanes, a narrow head wastes none, and
the weights of a block are already a packed operand for the product with the values.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from planish.backends.cpu import maths, tiles
from planish.backends.cpu.frame import Generated, fixed_places, kernel_frame
from planish.backends.cpu.llvm import Module, Reg, Type, constant
from planish.backends.cpu.scope import Given, Scope, element
from planish.backends.cpu.target import Target
from planish.backends.cpu.work import MOST_QUERY_PANELS, AttentionWork
from planish.backends.kernel import Kernel
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, Value
from planish.ir.reductions import Attend
from planish.ir.terms import rewrite

_BLOCK_KEYS = 64
_UNROLL = 4


def generate(kernel: Kernel, attend: Attend, target: Target) -> Generated:
    attention = _Attention(kernel, attend, target)
    return Generated(attention.source(), attention.work())


class _Attention:
    """A panel is the queries of one register tile; a unit is a few panels of one head."""

    def __init__(self, kernel: Kernel, attend: Attend, target: Target) -> None:
        self.kernel, self.attend, self.product = kernel, attend, attend.product
        self.batch, self.rows, self.columns = attend.roles(kernel.indices)
        [self.key] = attend.over
        self.queries = dims.extent_of(self.rows)
        self.depth = dims.estimate(self.product.extent)
        self.width = dims.estimate(dims.extent_of(self.columns))
        self.lanes = target.lanes()
        self.vector = Type("float", self.lanes)
        self.tile_rows, self.vectors = (8, 2) if target.registers >= 32 else (4, 3)
        self.panel = self.vectors * self.lanes
        # Scratch rows are whole vectors and whole tiles.
        self.depth_room, self.width_room = (
            -(-size // math.lcm(self.lanes, self.tile_rows)) * math.lcm(self.lanes, self.tile_rows)
            for size in (self.depth, self.width)
        )
        self.dot, self.result = Given("dot", DType.float32), Given("result", DType.float32)
        self.score = rewrite(attend.score, lambda t, _: self.dot if t is self.product else None)
        self.epilogue = rewrite(kernel.body, lambda t, _: self.result if t is attend else None)

    def work(self) -> AttentionWork:
        cycles = self.key.extent * (self.vectors * (self.depth + self.width + 16) // 2)
        panels = dims.ceildiv(self.queries, self.panel)
        return AttentionWork(dims.extent_of(self.batch), panels, cycles)

    def source(self) -> str:
        module = Module()
        with kernel_frame(module, self.kernel, self.lanes, settings=1) as (frame, root):

            def scratch(count: int) -> Value:
                return frame.scratch(root, count, DType.float32)

            most = MOST_QUERY_PANELS * self.panel
            self.q, self.out = scratch(self.depth_room * most), scratch(self.width_room * most)
            self.k = scratch(_BLOCK_KEYS * self.depth_room)
            self.v = scratch(_BLOCK_KEYS * self.width_room)
            self.weights = scratch(_BLOCK_KEYS * self.panel)
            self.peaks, self.totals = scratch(most), scratch(most)
            self.staged = scratch(self.lanes * max(self.depth_room, self.width_room))
            unit_queries = frame.settings[0] * self.panel
            blocks = root.named(root[dims.ceildiv(self.queries, unit_queries)])
            with frame.units(root, dims.extent_of(self.batch) * blocks) as (scope, unit):
                self.at = dict(fixed_places(scope, unit // blocks, self.batch))
                self.first = scope.named(scope[unit % blocks * unit_queries])
                self.count = scope.named(
                    scope[dims.minimum(unit_queries, self.queries - self.first)]
                )
                self._unit(scope)
        return str(module)

    def _unit(self, unit: Scope) -> None:
        panels = dims.ceildiv(self.count, self.panel)
        with unit.loop(panels * self.vectors) as (scope, group):
            self._start(scope, group)
        with unit.loop(dims.ceildiv(self.key.extent, _BLOCK_KEYS)) as (block, number):
            start = number * _BLOCK_KEYS
            keys = block.named(block[dims.minimum(_BLOCK_KEYS, self.key.extent - start)])
            with block.loop(_BLOCK_KEYS, 0, keys) as (scope, j):
                at = self.at | {self.key: scope.fixed(start + j, self.key.extent)}
                self._stage(
                    scope, self.product.right, at, self.product.over, self.k, j * self.depth_room
                )
                self._stage(scope, self.attend.value, at, self.columns, self.v, j * self.width_room)
            with block.loop(panels) as (scope, panel):
                self._multiply_keys(scope, panel, keys)
                scales = self._softmax(scope, panel, start, keys)
                self._multiply_values(scope, panel, keys, scales)
        with unit.loop(dims.ceildiv(self.count, self.lanes)) as (scope, group):
            self._finish(scope, group)

    def _stage(
        self,
        scope: Scope,
        x: Expr,
        at: dict[Index, Dim],
        along: tuple[Index, ...],
        to: Value,
        start: Dim,
    ) -> None:
        """Copy one query, key or value into scratch."""
        for inner, position, active in scope.vectors(dims.extent_of(along)):
            row = inner.at(x, at | dims.spread(position, along), active)
            inner.store(element(to, start + position), inner.vector(row))

    def _vector_at(self, buffer: Value, offset: Dim, scope: Scope) -> Load:
        return element(buffer, offset + scope.lane)

    def _group_start(self, group: Dim, room: int) -> Dim:
        """Return where the lanes of a group of queries begin in a buffer of panels."""
        return group // self.vectors * self.panel * room + group % self.vectors * self.lanes

    def _transpose(
        self,
        scope: Scope,
        room: int,
        source: Callable[[Dim, int], Load],
        to: Callable[[Dim, int], Load],
    ) -> None:
        with scope.loop(room // self.lanes) as (inner, square):
            rows = [inner.load(source(square * self.lanes, n)) for n in range(self.lanes)]
            for n, column in enumerate(tiles.transpose(inner.block, rows)):
                inner.store(to(square * self.lanes, n), column)

    def _start(self, scope: Scope, group: Dim) -> None:
        """Lay a vector's worth of queries along the lanes; past the last one, it is repeated."""
        lane, room = scope.lane, self.depth_room
        with scope.loop(self.lanes) as (inner, n):
            row = self.first + dims.minimum(group * self.lanes + n, self.count - 1)
            at = self.at | dims.spread(inner.fixed(row, self.queries), self.rows)
            self._stage(inner, self.product.left, at, self.product.over, self.staged, n * room)
        start = self._group_start(group, room)
        self._transpose(
            scope,
            room,
            lambda d, n: element(self.staged, n * room + d + lane),
            lambda d, n: element(self.q, start + (d + n) * self.panel + lane),
        )
        zero = constant(0, self.vector)
        scope.store(
            element(self.peaks, group * self.lanes + lane), constant(-math.inf, self.vector)
        )
        scope.store(element(self.totals, group * self.lanes + lane), zero)
        start = self._group_start(group, self.width_room)
        with scope.loop(self.width_room) as (inner, d):
            inner.store(element(self.out, start + d * self.panel + lane), zero)

    def _panel_row(self, scope: Scope, buffer: Value, row: Dim) -> list[Load]:
        starts = range(0, self.panel, self.lanes)
        return [element(buffer, row * self.panel + start + scope.lane) for start in starts]

    def _accumulate(
        self,
        scope: Scope,
        tile: tiles.Accumulators,
        depth: Dim,
        scalar: Callable[[int, Dim], Load],
        vectors: Callable[[Dim], list[Load]],
        to: Callable[[int], list[Load]],
    ) -> None:
        whole = depth // _UNROLL
        for count, first, steps in ((whole, 0, _UNROLL), (depth % _UNROLL, whole * _UNROLL, 1)):
            if count == 0:
                continue
            with scope.loop(count) as (inner, number):
                for step in range(steps):
                    k = first + number * steps + step
                    loaded = [inner.load(place) for place in vectors(k)]
                    tile.step(inner.block, lambda row: inner.load(scalar(row, k)), loaded)
        for row, cells in enumerate(tile.cells):
            for place, cell in zip(to(row), cells, strict=True):
                scope.store(place, cell.get(scope.block))

    def _multiply_keys(self, outer: Scope, panel: Dim, keys: Dim) -> None:
        with outer.loop(dims.ceildiv(keys, self.tile_rows)) as (scope, number):
            top = number * self.tile_rows
            zeros = [[constant(0, self.vector)] * self.vectors] * self.tile_rows
            self._accumulate(
                scope,
                tiles.Accumulators(scope.block, zeros),
                self.depth,
                lambda row, d: element(self.k, (top + row) * self.depth_room + d),
                lambda d: self._panel_row(scope, self.q, panel * self.depth_room + d),
                lambda row: self._panel_row(scope, self.weights, top + row),
            )

    def _softmax(self, scope: Scope, panel: Dim, start: Dim, keys: Dim) -> list[Reg]:
        """Turn a block's products into weights; return what to scale the earlier sums by."""
        b = scope.block
        peak_places = self._panel_row(scope, self.peaks, panel)
        old_peaks = [scope.load(place) for place in peak_places]
        peaks = [b.variable(old) for old in old_peaks]
        with scope.loop(_BLOCK_KEYS, 0, keys) as (each, j):
            key = each.fixed(start + j, self.key.extent)
            for v, place in enumerate(self._panel_row(each, self.weights, j)):
                inner = each.given(self.dot, each.load(place))
                query = self.first + panel * self.panel + v * self.lanes + scope.lane
                at = self.at | dims.spread(query, self.rows) | {self.key: key}
                score = inner[inner.at(self.score, at, expr.less(query, self.queries))]
                inner.store(place, score)
                peaks[v].set(inner.block, inner.block.larger(score, peaks[v].get(inner.block)))
        new_peaks = [peak.get(b) for peak in peaks]
        # While every score is -inf the weights are 0, not the NaN of -inf less -inf.
        shifts = [b.select(b.compare("oeq", peak, -math.inf), 0, peak) for peak in new_peaks]
        sums = [b.variable(constant(0, self.vector)) for _ in shifts]
        with scope.loop(_BLOCK_KEYS, 0, keys) as (each, j):
            inner_block = each.block
            for place, shift, total in zip(
                self._panel_row(each, self.weights, j), shifts, sums, strict=True
            ):
                weight = maths.softmax_weight(inner_block, inner_block.sub(each.load(place), shift))
                each.store(place, weight)
                total.set(inner_block, inner_block.add(total.get(inner_block), weight))
        scales = [
            maths.softmax_weight(b, b.sub(*pair)) for pair in zip(old_peaks, shifts, strict=True)
        ]
        for v, place in enumerate(self._panel_row(scope, self.totals, panel)):
            scope.store(place, b.fma(scope.load(place), scales[v], sums[v].get(b)))
            scope.store(peak_places[v], new_peaks[v])
        return scales

    def _multiply_values(self, outer: Scope, panel: Dim, keys: Dim, scales: list[Reg]) -> None:
        with outer.loop(-(-self.width // self.tile_rows)) as (scope, number):
            b, top = scope.block, number * self.tile_rows

            def sums(row: int) -> list[Load]:
                return self._panel_row(scope, self.out, panel * self.width_room + top + row)

            scaled = [
                [
                    b.mul(scope.load(place), scale)
                    for place, scale in zip(sums(row), scales, strict=True)
                ]
                for row in range(self.tile_rows)
            ]
            self._accumulate(
                scope,
                tiles.Accumulators(b, scaled),
                keys,
                lambda row, j: element(self.v, j * self.width_room + top + row),
                lambda j: self._panel_row(scope, self.weights, j),
                sums,
            )

    def _finish(self, scope: Scope, group: Dim) -> None:
        b, lane, room = scope.block, scope.lane, self.width_room
        start = self._group_start(group, room)
        total = scope.load(element(self.totals, group * self.lanes + lane))
        # With no keys at all the result is an empty sum, as it is where NaN weights count as 0.
        is_empty = scope[expr.equal(self.key.extent, 0)]
        is_zero = b.compare("ueq", total, 0) if self.attend.zero_nan else is_empty
        inverse = b.binary("fdiv", 1.0, total)
        with scope.loop(self.width) as (inner, d):
            place = element(self.out, start + d * self.panel + lane)
            inner.store(
                place, inner.block.select(is_zero, 0, inner.block.mul(inner.load(place), inverse))
            )
        self._transpose(
            scope,
            room,
            lambda d, n: element(self.out, start + (d + n) * self.panel + lane),
            lambda d, n: element(self.staged, n * room + d + lane),
        )
        rows = dims.minimum(self.lanes, self.count - group * self.lanes)
        with scope.loop(self.lanes, 0, rows) as (each, n):
            row = each.fixed(self.first + group * self.lanes + n, self.queries)
            for inner, column, active in each.vectors(self.width):
                inner = inner.given(
                    self.result, inner.load(element(self.staged, n * room + column))
                )
                at = self.at | dims.spread(row, self.rows) | dims.spread(column, self.columns)
                result = inner[inner.at(self.epilogue, at, active)]
                inner.store(inner.at(self.kernel.target, at, active), result)
