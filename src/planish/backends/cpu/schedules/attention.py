"""Flash attention: blocks of keys with an online softmax, so that no matrix of scores is stored.

Queries lie along the lanes. So softmax needs nothing across lanes, a narrow head wastes none, and
the weights of a block are already a packed operand for the matmul with the values. Scratch holds
32-bit words: a float32, or for a 16-bit matmul unit two neighbours along the depth of a matmul.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from planish.backends.cpu.codegen import amx, bfloat16, maths, tiles
from planish.backends.cpu.codegen.frame import Generated, kernel_frame
from planish.backends.cpu.codegen.llvm import Module, Reg, Type, constant
from planish.backends.cpu.codegen.scope import Given, Places, Scope, element
from planish.backends.cpu.codegen.work import MOST_QUERY_PANELS, AttentionWork
from planish.backends.cpu.schedules import softmax
from planish.backends.cpu.schedules.key_parts import KeyParts, State
from planish.backends.cpu.schedules.keys import blocks_seen, prefetch_rows
from planish.backends.kernel import Kernel
from planish.executable.cpu.matmul_units import FMA, MatmulUnit
from planish.executable.cpu.target import Target
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, Value
from planish.ir.reductions import Attend, reductions_in
from planish.ir.scalar import Op
from planish.ir.terms import Term, Visit, rewrite, swapped
from planish.numerics import narrow

BLOCK_KEYS = 64
_UNROLL = 4
_LARGEST_SCALE = 1 << 16
_SLACK = 1.01
"""Covers the rounding of a dot product, and of the bound on it."""


class Attention:
    """A panel is the queries of one register tile; a unit is a few panels of one head."""

    def __init__(self, kernel: Kernel, attend: Attend, target: Target, unit: MatmulUnit) -> None:
        self.kernel, self.attend, self.product, self.unit = kernel, attend, attend.product, unit
        self.batch, self.rows, self.columns = attend.roles(kernel.indices)
        [self.key] = attend.over
        self.queries = dims.extent_of(self.rows)
        self.depth = dims.estimate(self.product.extent)
        self.width = dims.estimate(dims.extent_of(self.columns))
        self.target, self.lanes = target, target.lanes()
        self.zero = constant(0, Type("float", self.lanes))
        self.tile_rows, self.vectors = (8, 2) if target.registers >= 32 else (4, 3)
        self.panel = self.vectors * self.lanes
        self.steps, self.key_grain = -(-self.depth // unit.group), unit.group
        # Scratch rows are whole vectors and whole tiles.
        grain = max(self.lanes, self.tile_rows)
        self.depth_stride, self.width_stride = (
            -(-n // grain) * grain for n in (self.steps, self.width)
        )
        self.dot, self.result = Given("dot", DType.float32), Given("result", DType.float32)
        self.score = rewrite(attend.masked_score, self._score_term)
        self.epilogue = swapped(kernel.body, attend, self.result)

    def _score_term(self, term: Term, visit: Visit) -> Expr | None:
        """Multiply by the scale: a division would cost as much as a narrow head's matmul."""
        match term:
            case expr.Apply(op=Op.div, operands=(score, expr.Const(value=size))):
                if self.product in reductions_in(score) and 1 <= size <= _LARGEST_SCALE:
                    return expr.apply(Op.mul, visit(score), 1 / size)
        return self.dot if term is self.product else None

    def generate(self) -> Generated:
        module, heads = Module(), dims.extent_of(self.batch)
        self.panels = dims.ceildiv(self.queries, self.panel)
        slots, rows = heads * self.panels * self.vectors, self.width_stride
        self.key_parts = KeyParts(self.kernel, self.attend, slots, rows, self.lanes, self._state)
        frames = kernel_frame(module, self.kernel, self.target, self.lanes, self.key_parts.settings)
        with frames as (frame, root), amx.configured(root.block, self.unit):

            def scratch(count: int) -> Value:
                return frame.scratch(root, count, DType.float32)

            most = MOST_QUERY_PANELS * self.panel
            self.q, self.out = scratch(self.depth_stride * most), scratch(self.width_stride * most)
            self.k = scratch(BLOCK_KEYS * self.depth_stride)
            self.v = scratch(BLOCK_KEYS * self.width_stride)
            self.weights = scratch(BLOCK_KEYS * self.panel)
            self.peaks, self.totals = scratch(most), scratch(most)
            self.staged = scratch(self.lanes * max(self.depth_stride, self.width_stride))
            self._more_scratch(scratch)
            unit_queries = frame.settings[0] * self.panel
            blocks = root.named(root[dims.ceildiv(self.queries, unit_queries)])
            units = heads * blocks
            with self.key_parts.units(frame, root, units) as (scope, unit):
                following = scope.fixed(dims.minimum(unit + 1, units - 1), units)
                self.at, self.next_at = (
                    scope.spread(n // blocks, self.batch) for n in (unit, following)
                )
                self.first, self.next_first = (
                    scope.named(scope[n % blocks * unit_queries]) for n in (unit, following)
                )
                self.count = scope.named(
                    scope[dims.minimum(unit_queries, self.queries - self.first)]
                )
                self._unit(scope, unit // blocks)
        cycles = self.key.extent * (
            self.vectors * ((self.depth + self.width) // self.unit.group + 16) // 2
        )
        work = AttentionWork(heads, self.panels, heads * self.panels * cycles)
        return Generated(str(module), self.key_parts.work(work))

    def _more_scratch(self, scratch: Callable[[int], Value]) -> None:
        """For a subclass."""

    def _state(self, scope: Scope, group: Dim) -> State:
        peak, total = (self._lanes_of(scope, x, 1, group, 0) for x in (self.peaks, self.totals))
        sums = partial(self._lanes_of, scope, self.out, self.width_stride, group)
        return State(peak, total, sums)

    def _unit(self, unit: Scope, head: Dim) -> None:
        panels = dims.ceildiv(self.count, self.panel)
        with unit.loop(panels * self.vectors) as (scope, group):
            self._start(scope, group)
        seen = blocks_seen(unit, self.attend, BLOCK_KEYS, self.count, self._query_at)
        first_slot = (head * self.panels + self.first // self.panel) * self.vectors
        with self.key_parts.blocks(unit, seen, first_slot, panels * self.vectors) as (
            block,
            number,
        ):
            start = number * BLOCK_KEYS
            keys = block.named(block[dims.minimum(BLOCK_KEYS, self.key.extent - start)])
            self._stage_keys(block, start, keys)
            with (
                block.loop(panels) as (each, panel),
                each.block.when(self._may_matter(each, panel, start, keys)) as visible,
            ):
                scope = each.inside(visible)
                peaks = self._score(scope, panel, start, keys)
                with scope.block.when(self._matters(scope, panel, keys, peaks)) as needed:
                    inner = scope.inside(needed)
                    scales = self._weigh(inner, panel, keys, peaks)
                    self._multiply_values(inner, panel, number, keys, scales)
        with (
            unit.when(self.key_parts.finishes) as last,
            last.loop(dims.ceildiv(self.count, self.lanes)) as (scope, group),
        ):
            self._finish(scope, group)

    def _query_at(self, scope: Scope, number: Dim) -> Places:
        return self.at | scope.spread(scope.fixed(self.first + number, self.queries), self.rows)

    # Moving data in and out of scratch

    def _stage(self, outer: Scope, x: Expr, at: Places, to: Value, start: Dim) -> None:
        """Copy one query or key into a row of scratch."""
        along = self.product.over
        if self.unit != FMA:
            halves = Value(DType.uint16, (0,))
            outer.frame.pointers[halves] = outer.frame.pointers[to]
            to, start = halves, 2 * start
            if self.depth < 2 * self.depth_stride:
                for place in range(
                    self.depth - self.depth % self.lanes, 2 * self.depth_stride, self.lanes
                ):
                    outer.store(element(to, start + place + outer.lane), constant(0, Type("i16")))
        for scope, position, active in outer.vectors(self.depth):
            row = self._operand(scope, x, at | row_major.spread(position, along), active)
            scope.store(element(to, start + position), scope.vector(row))

    def _operand(self, scope: Scope, x: Expr, at: Places, active: Expr) -> Expr:
        """Return a vector as the unit takes it. For a 16-bit unit it has zeros where not active."""
        x = scope.at(x, at, active)
        return x if self.unit == FMA else expr.select(active, narrow.encode(x, self.unit.left), 0)

    def _stage_keys(self, block: Scope, start: Dim, keys: Dim) -> None:
        """The last key is repeated to fill its tile, which leaves the maximum as it is."""

        def key(scope: Scope, j: Dim) -> Places:
            place = scope.fixed(start + dims.minimum(j, keys - 1), self.key.extent)
            return self.at | {self.key: place}

        filled = dims.ceildiv(keys, self.tile_rows) * self.tile_rows
        with block.loop(BLOCK_KEYS, 0, filled) as (scope, j):
            self._stage(scope, self.product.right, key(scope, j), self.k, j * self.depth_stride)
        with block.loop(BLOCK_KEYS, 0, self._key_steps(keys)) as (each, step):
            members = [step * self.unit.group + n for n in range(self.unit.group)]
            places = [key(each, j) for j in members]
            for scope, column, active in each.vectors(self.width):
                columns = row_major.spread(column, self.columns)
                parts = [
                    self._operand(scope, self.attend.value, at | columns, active) for at in places
                ]
                word = parts[0]
                if self.unit != FMA:
                    pairs = zip(members, parts, strict=True)
                    word = bfloat16.word_of(
                        *(expr.select(expr.less(j, keys), x, 0) for j, x in pairs)
                    )
                scope.store(element(self.v, step * self.width_stride + column), scope.vector(word))

    def _key_steps(self, keys: Dim) -> Dim:
        """Return the depth of the matmul with the values. Past the last key, both sides are 0."""
        return dims.ceildiv(keys, self.key_grain) * (self.key_grain // self.unit.group)

    def _prefetch_keys(self, scope: Scope, start: Dim, panel: Dim, top: Dim) -> None:
        """Each tile prefetches its share of the next block of keys, or of the next unit's first."""
        is_last = expr.at_most(self.key.extent, start + BLOCK_KEYS)

        def following(here: Dim, there: Dim) -> Dim:
            return scope.named(scope[expr.select(is_last, there, here)])

        at = {index: following(self.at[index], self.next_at[index]) for index in self.batch}
        first = following(start + BLOCK_KEYS, 0) + top
        share = dims.ceildiv(self.tile_rows, dims.ceildiv(self.count, self.panel))
        stop = dims.minimum((panel + 1) * share, self.tile_rows)
        with scope.loop(self.tile_rows, panel * share, stop) as (each, n):
            prefetch_rows(each, self.product.right, at | {self.key: first + n}, self.product.over)
            prefetch_rows(each, self.attend.value, at | {self.key: first + n}, self.columns)

    def _prefetch_queries(self, scope: Scope, panel: Dim, left: Dim, tiles: Dim) -> None:
        """A panel's last tiles fetch where its results go, and the next unit's queries."""
        share = dims.ceildiv(self.panel, tiles)
        stop = dims.minimum((left + 1) * share, self.panel)
        with scope.loop(self.panel, left * share, stop) as (each, n):
            for x, at, first, along in (
                (self.kernel.target, self.at, self.first, self.columns),
                (self.product.left, self.next_at, self.next_first, self.product.over),
            ):
                row = first + panel * self.panel + n
                prefetch_rows(each, x, at | row_major.spread(row, self.rows), along)

    def _lanes_of(self, scope: Scope, buffer: Value, stride: int, group: Dim, row: Dim) -> Load:
        """Return one vector of queries in a buffer of panels with `stride` rows each."""
        panel, vector = group // self.vectors, group % self.vectors
        return element(
            buffer, (panel * stride + row) * self.panel + vector * self.lanes + scope.lane
        )

    def _panel_row(self, scope: Scope, buffer: Value, row: Dim) -> list[Load]:
        return [self._lanes_of(scope, buffer, 0, vector, row) for vector in range(self.vectors)]

    def _transpose(
        self, outer: Scope, buffer: Value, stride: int, group: Dim, *, inwards: bool
    ) -> None:
        """Move a vector's worth of queries between `staged`, a row each, and a buffer of panels."""
        with outer.loop(stride // self.lanes) as (scope, square):
            corner, count = square * self.lanes, range(self.lanes)
            rows = [element(self.staged, n * stride + corner + scope.lane) for n in count]
            columns = [self._lanes_of(scope, buffer, stride, group, corner + n) for n in count]
            sources, targets = (rows, columns) if inwards else (columns, rows)
            turned = tiles.transpose(scope.block, [scope.load(place) for place in sources])
            for place, vector in zip(targets, turned, strict=True):
                scope.store(place, vector)

    def _start(self, scope: Scope, group: Dim) -> None:
        """Lay a vector's worth of queries along the lanes; past the last one, it is repeated."""
        with scope.loop(self.lanes) as (inner, n):
            row = self.first + dims.minimum(group * self.lanes + n, self.count - 1)
            at = self.at | row_major.spread(inner.fixed(row, self.queries), self.rows)
            self._stage(inner, self.product.left, at, self.staged, n * self.depth_stride)
        self._transpose(scope, self.q, self.depth_stride, group, inwards=True)

    def _finish(self, scope: Scope, group: Dim) -> None:
        stride = self.width_stride
        total = scope.load(self._lanes_of(scope, self.totals, 1, group, 0))
        normalised = softmax.normaliser(scope, self.attend, total)
        with scope.loop(self.width) as (inner, d):
            place = self._lanes_of(inner, self.out, stride, group, d)
            inner.store(place, normalised(inner.block, inner.load(place)))
        self._transpose(scope, self.out, stride, group, inwards=False)
        rows = dims.minimum(self.lanes, self.count - group * self.lanes)
        with scope.loop(self.lanes, 0, rows) as (each, n):
            row = each.fixed(self.first + group * self.lanes + n, self.queries)
            parts = each.vectors(self.width) if self.columns else [(each, 0, expr.TRUE)]
            for vector, column, active in parts:
                inner = vector.given(
                    self.result, vector.load(element(self.staged, n * stride + column))
                )
                at = (
                    self.at
                    | row_major.spread(row, self.rows)
                    | row_major.spread(column, self.columns)
                )
                result = inner[inner.at(self.epilogue, at, active)]
                inner.store(inner.at(self.kernel.target, at, active), result)

    # One block of keys against one panel

    def _accumulate(
        self,
        scope: Scope,
        initial: Sequence[Sequence[Reg]],
        depth: Dim,
        scalar: Callable[[int, Dim], Load],
        vectors: Callable[[Dim], list[Load]],
    ) -> list[list[Reg]]:
        tile, whole = tiles.Accumulators(scope.block, initial, self.unit), depth // _UNROLL
        for count, first, steps in ((whole, 0, _UNROLL), (depth % _UNROLL, whole * _UNROLL, 1)):
            if count == 0:
                continue
            with scope.loop(count) as (inner, number):
                for step in range(steps):
                    k = first + number * steps + step
                    loaded = [inner.load(place) for place in vectors(k)]
                    tile.step(inner.block, lambda row: inner.load(scalar(row, k)), loaded)
        return tile.rows(scope.block)

    def _dots(self, scope: Scope, panel: Dim, top: Dim) -> list[list[Reg]]:
        """Return a tile of keys times a panel of queries."""
        return self._accumulate(
            scope,
            [[self.zero] * self.vectors] * self.tile_rows,
            self.steps,
            lambda row, d: element(self.k, (top + row) * self.depth_stride + d),
            lambda d: self._panel_row(scope, self.q, panel * self.depth_stride + d),
        )

    def _add_values(
        self, scope: Scope, sums: list[list[Reg]], top: Dim, keys: Dim
    ) -> list[list[Reg]]:
        """Add a tile of the values' columns times the weights."""
        return self._accumulate(
            scope,
            sums,
            self._key_steps(keys),
            lambda row, j: element(self.v, j * self.width_stride + top + row),
            lambda j: self._panel_row(scope, self.weights, j),
        )

    def _score(self, outer: Scope, panel: Dim, start: Dim, keys: Dim) -> list[Reg]:
        """Leave the block's scores in `weights`, and return their maxima."""
        lowest = constant(-math.inf, self.zero.type)
        peaks = [outer.block.variable(lowest) for _ in range(self.vectors)]
        with outer.loop(dims.ceildiv(keys, self.tile_rows)) as (scope, number):
            b, top = scope.block, number * self.tile_rows
            self._prefetch_keys(scope, start, panel, top)
            for row, vectors in enumerate(self._dots(scope, panel, top)):
                key = scope.fixed(start + dims.minimum(top + row, keys - 1), self.key.extent)
                for v, (dot, peak) in enumerate(zip(vectors, peaks, strict=True)):
                    score = self._score_of(scope, dot, panel, v, key)
                    scope.store(self._lanes_of(scope, self.weights, 0, v, top + row), score)
                    peak.set(b, b.larger(score, peak.get(b)))
        return [peak.get(outer.block) for peak in peaks]

    def _score_of(self, outer: Scope, dot: Reg, panel: Dim, vector: int, key: Dim) -> Reg:
        query = self.first + panel * self.panel + vector * self.lanes + outer.lane
        at = self.at | row_major.spread(query, self.rows) | {self.key: key}
        scope = outer.given(self.dot, dot)
        return scope[scope.at(self.score, at, expr.less(query, self.queries))]

    def _is_near(self, scope: Scope, panel: Dim, scores: Sequence[Reg]) -> Reg:
        """Return the lanes in which any of these scores is NaN, or would have a weight."""
        b = scope.block
        pairs = zip(scores, self._panel_row(scope, self.peaks, panel), strict=True)
        gaps = (b.compare("ugt", b.sub(x, scope.load(peak)), maths.NEGLIGIBLE) for x, peak in pairs)
        return reduce(partial(b.binary, "or"), gaps)

    def _floats(self, scope: Scope, place: Load) -> list[Reg]:
        """Return the elements of staged words. As a float, a pair shows only its upper half."""
        b, words = scope.block, scope.load(place)
        if self.unit == FMA:
            return [words]
        return [words, b.reinterpret(b.binary("shl", b.reinterpret(words, "i32"), 16), "float")]

    def _squares(self, outer: Scope, rows: Dim, row: Callable[[Dim], list[Load]]) -> list[Reg]:
        """Return each vector's sum of squares over some rows, plus 1 for those that underflow."""
        sums = [outer.block.variable(constant(1, self.zero.type)) for _ in row(0)]
        with outer.loop(rows) as (scope, n):
            for total, place in zip(sums, row(n), strict=True):
                for x in self._floats(scope, place):
                    total.set(scope.block, scope.block.fma(x, x, total.get(scope.block)))
        return [total.get(outer.block) for total in sums]

    def _energy(self, scope: Scope, staged: Value, rows: Dim, width: int, stride: int) -> Reg:
        """Return in every lane at least the sum of the squares of a block's keys or values."""
        b, starts = scope.block, range(0, width, self.lanes)
        sums = self._squares(
            scope, rows, lambda j: [element(staged, j * stride + n + scope.lane) for n in starts]
        )
        return b.across(b.add, reduce(b.add, sums))

    def _may_matter(self, outer: Scope, panel: Dim, start: Dim, keys: Dim) -> Reg:
        """Tell without a matmul whether a block is masked, if its first key seems to be.

        A dot product is at most the product of two norms, so the scores of that bound will do.
        """
        if self.key not in self.score.variables or not softmax.rises_with(self.score, self.dot):
            return outer[expr.TRUE]

        def is_near(scope: Scope, dots: Sequence[Reg], j: Dim) -> Reg:
            key = scope.fixed(start + j, self.key.extent)
            scores = [self._score_of(scope, dot, panel, v, key) for v, dot in enumerate(dots)]
            return self._is_near(scope, panel, scores)

        near = outer.block.variable(is_near(outer, [self.zero] * self.vectors, 0))
        with outer.block.either(outer.block.any(near.get(outer.block))) as (_, b):
            scope, top = outer.inside(b, sealed=True), panel * self.depth_stride
            q = self._squares(scope, self.steps, lambda d: self._panel_row(scope, self.q, top + d))
            k = self._energy(scope, self.k, keys, self.steps, self.depth_stride)
            v = self._energy(scope, self.v, self._key_steps(keys), self.width, self.width_stride)
            bounds = [b.mul(b.intrinsic("sqrt", b.mul(x, k)), _SLACK) for x in q]
            near.set(b, b.compare("ueq", v, math.inf))
            with scope.loop(BLOCK_KEYS, 0, keys) as (each, j):
                found = is_near(each, bounds, j)
                near.set(each.block, each.block.binary("or", near.get(each.block), found))
                with each.when(expr.equal(j % self.tile_rows, 0)) as first:
                    self._prefetch_keys(first, start, panel, j)
        return outer.block.any(near.get(outer.block))

    def _matters(self, scope: Scope, panel: Dim, keys: Dim, peaks: Sequence[Reg]) -> Reg:
        """A masked block can be skipped if all weights are 0 and none meets a NaN."""
        b = scope.block
        is_near = b.any(self._is_near(scope, panel, peaks))
        poison = b.variable(self.zero)
        with (
            b.either(is_near) as (_, far),
            scope.inside(far).loop(BLOCK_KEYS, 0, keys) as (each, j),
        ):
            # The larger of -1 and a masked score is finite, unless the score is NaN.
            seen = [
                each.block.larger(-1, each.load(x)) for x in self._panel_row(each, self.weights, j)
            ]
            for column in range(0, self.width, self.lanes):
                first = j // self.unit.group * self.width_stride + column
                seen += self._floats(each, element(self.v, first + each.lane))
            total = reduce(each.block.add, seen)
            poison.set(each.block, each.block.add(each.block.mul(total, 0), poison.get(each.block)))
        return b.binary("or", is_near, b.any(b.compare("uno", poison.get(b), 0)))

    def _weigh(self, scope: Scope, panel: Dim, keys: Dim, peaks: Sequence[Reg]) -> list[Reg]:
        """Turn the scores into weights; return what to scale the earlier sums by."""
        b, shifts, scales = scope.block, [], []
        for place, peak in zip(self._panel_row(scope, self.peaks, panel), peaks, strict=True):
            old = scope.load(place)
            new = b.larger(peak, old)
            scope.store(place, new)
            shift, scale = softmax.rebased(b, old, new)
            shifts.append(shift)
            scales.append(scale)
        sums = [b.variable(self.zero) for _ in shifts]
        group = self.unit.group
        turns = dims.ceildiv(self._key_steps(keys) * group, _UNROLL)
        with scope.loop(BLOCK_KEYS, keys, turns * _UNROLL) as (each, j):
            for place in self._panel_row(each, self.weights, j):
                each.store(place, constant(-math.inf, self.zero.type))
        with scope.loop(BLOCK_KEYS // _UNROLL, 0, turns) as (each, turn):
            inner, first = each.block, turn * _UNROLL
            for v, (shift, total) in enumerate(zip(shifts, sums, strict=True)):
                row = partial(self._lanes_of, each, self.weights, 0, v)
                gaps = [inner.sub(each.load(row(first + n)), shift) for n in range(_UNROLL)]
                weights = [maths.softmax_weight(inner, gap) for gap in gaps]
                for n in range(0, _UNROLL, group):
                    word = weights[n] if group == 1 else bfloat16.paired(inner, *weights[n : n + 2])
                    each.store(row((first + n) // group), word)
                total.set(inner, inner.add(total.get(inner), reduce(inner.add, weights)))
        for v, place in enumerate(self._panel_row(scope, self.totals, panel)):
            scope.store(place, b.fma(scope.load(place), scales[v], sums[v].get(b)))
        return scales

    def _multiply_values(
        self, outer: Scope, panel: Dim, block: Dim, keys: Dim, scales: Sequence[Reg]
    ) -> None:
        count = -(-self.width // self.tile_rows)
        total = count * dims.ceildiv(self.key.extent, BLOCK_KEYS)
        with outer.loop(count) as (scope, number):
            self._prefetch_queries(scope, panel, total - 1 - block * count - number, total)
            top = number * self.tile_rows
            first = panel * self.width_stride + top
            places = [
                self._panel_row(scope, self.out, first + row) for row in range(self.tile_rows)
            ]
            earlier = [[*map(scope.block.mul, map(scope.load, row), scales)] for row in places]
            sums = self._add_values(scope, earlier, top, keys)
            for row, vectors in zip(places, sums, strict=True):
                for place, vector in zip(row, vectors, strict=True):
                    scope.store(place, vector)
