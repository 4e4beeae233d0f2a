"""Flash attention: a loop over blocks of keys, with an online softmax.

With few queries, several programs share each range of keys (flash-decoding). Each stores its
partial softmax, and a second routine merges them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from planish.backends.gpu.codegen import float32
from planish.backends.gpu.codegen.arithmetic import without_scale
from planish.backends.gpu.codegen.emitter import Emitter, flattened
from planish.backends.gpu.codegen.writer import Block, Tile, Writer, power_of_two
from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.schedules.key_blocks import KeyBlocks, Keys
from planish.backends.gpu.schedules.key_matrices import KeyMatrix
from planish.backends.kernel import Kernel
from planish.executable.gpu.candidates import Routine
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Select
from planish.ir.reductions import Attend, Roles, Zeroed, anchor_of
from planish.ir.scalar import Op
from planish.ir.terms import substitute, swapped, variables_of, walk

MOST_SPLITS = 32
_MERGED_COLUMNS = 32
_FEWEST_BLOCKS_WITH_INTERIOR = 4
_FLOAT = DType.float32
_LOWEST = expr.const(-math.inf, _FLOAT)


@dataclass(frozen=True)
class Tiling:
    queries: int
    keys: int
    warps: int
    stages: int
    tma: bool = False
    """Whether TMA loads the keys and values, in one loop that branches to mask a block."""


@dataclass(frozen=True)
class _Softmax:
    """For each query: the highest score so far, the sum of weights, and the weighted values."""

    peak: Tile
    total: Tile
    sums: list[Tile]


def _with_groups_apart(kernel: Kernel, attend: Attend) -> Kernel:
    """Make the heads that share their keys and values an index of their own, the last."""
    keyed = attend.product.right, attend.value
    divisions = [x for x in walk(*keyed) if isinstance(x, dims.FloorDiv)]
    for head in attend.roles(kernel.indices).batch:
        sizes = {x.right for x in divisions if x.left is head and isinstance(x.right, int)}
        for size in sorted((n for n in sizes if dims.mod(head.extent, n) == 0), reverse=True):
            group, member = Index(head.number, head.extent // size), Index(-2, size)
            apart = {head: group * size + member}
            if member not in variables_of(*(substitute(x, apart) for x in keyed)):
                indices = (*(group if i is head else i for i in kernel.indices), member)
                return replace(kernel.substituted(apart), indices=indices)
    return kernel


def _attend_in(x: Expr) -> Attend:
    attend = anchor_of(x)
    assert isinstance(attend, Attend)
    return attend


class FlashAttention:
    """A kernel with one index for each of batch, rows (queries), columns, keys and depth."""

    def __init__(self, job: KernelJob, *, halves_values: bool = False) -> None:
        self.job, kernel = job, _with_groups_apart(job.kernel, _attend_in(job.kernel.body))
        roles = _attend_in(kernel.body).roles(kernel.indices)
        if halves_values:  # Each half has programs of its own, which both compute the scores.
            [column], half = roles.columns, Index(-7, 2)
            rest = Index(column.number, column.extent // 2)
            kernel = kernel.substituted({column: half * rest.extent + rest})
            roles = Roles((*roles.batch, half), roles.rows, (rest,))
        self.batch, terms = flattened(roles.batch, kernel.target, kernel.body)
        self.row, terms = flattened(roles.rows, *terms)
        self.column, (self.target, self.body) = flattened(roles.columns, *terms)
        self.attend = attend = _attend_in(self.body)
        self.product, [self.key] = attend.product, attend.over
        self._has_query_for_each_key = self.key.extent in (x.extent for x in roles.rows)
        # Exporters scale query and key. Scaling their product instead leaves them bare loads.
        (query, a), (key, b) = map(without_scale, self.product.children)
        self.depth, self.factors = flattened(self.product.over, query, key)
        score = plain = swapped(attend.score, self.product, self.product * (a * b))
        self.is_clear: Expr = expr.TRUE
        """Whether a query's scores within its range are those of the interior."""
        if (
            attend.bounds
            and isinstance(score, Select)
            and self.key not in score.condition.variables
        ):
            self.is_clear, plain, score = score.children
        self.scores = {True: without_scale(plain), False: without_scale(score)}
        """For the interior and for the edges: an expression, and what is still to scale it."""
        self.method = float32.method_for(self.product, job.target)

    @cached_property
    def matrices(self) -> list[KeyMatrix]:
        """Return the keys and the values, if TMA can load both, a whole block at a time.

        It cannot in a cache, which may hold NaN past a length or a mask that is fed.
        """
        is_uncached = self.is_clear is not expr.TRUE and self._has_query_for_each_key
        if any(x.reads_memory for x in self.attend.bounds) and not is_uncached:
            return []
        dtype, job = self.attend.precision, self.job
        keys = KeyMatrix.of(job, self.factors[1], dtype, (self.batch, self.key, self.depth))
        values = KeyMatrix.of(job, self.attend.value, dtype, (self.batch, self.key, self.column))
        return [keys, values] if keys and values and dtype is self.product.precision else []

    def tiles(self, tiling: Tiling) -> Dim:
        return self.batch.extent * dims.ceildiv(self.row.extent, tiling.queries)

    def routine(self, tiling: Tiling, splits: Dim = 1) -> Routine:
        writer = Writer(self.job)
        emitter, tile, part = self._placed(Emitter(writer), tiling, splits)
        outputs = self._pieces(emitter, tiling, self.column, 1)

        def softmax(method: float32.Method, block: Block) -> _Softmax:
            # The fallback takes a key at a time, which keeps its code short.
            size = tiling.keys if block is writer.body else 1
            inner = replace(emitter, method=method)
            blocks = KeyBlocks(inner, self.attend, self.row, tile, size)
            if splits != 1:
                blocks.keep_share(part, splits)
            return self._softmax(inner, tiling, blocks, block)

        def sums(method: float32.Method, block: Block) -> list[Tile]:
            found = softmax(method, block)
            return [found.total, *found.sums]

        if splits != 1:
            found = softmax(float32.without_fallback(self.method), writer.body)
            self._store_part(outputs, part, splits, found)
        else:
            total, *results = float32.with_fallback(writer, writer.body, self.method, sums)
            for piece, weighted in zip(outputs, results, strict=True):
                self._store(piece, weighted, total)
        return writer.finish(self.tiles(tiling) * splits, tiling.warps, tiling.stages)

    def _placed(self, emitter: Emitter, tiling: Tiling, splits: Dim) -> tuple[Emitter, Tile, Tile]:
        """Bind this program's item and queries, and return their tile and its part of the keys."""
        let, count = emitter.writer.let, dims.ceildiv(self.row.extent, tiling.queries)
        if self.row in variables_of(*self.attend.bounds):
            # Late queries see the most keys, so they start first, in as many items as fit L2.
            size = next(n for n in (8, 4, 2, 1) if dims.mod(self.batch.extent, n) == 0)
            group, up, member, part = emitter.program(
                self.batch.extent // size, count, size, splits
            )
            item = let("{} * {} + {}", group, size, member)
            down = let("{} - {}", emitter.dim(count - 1), up)
        else:
            item, down, part = emitter.program(self.batch.extent, count, splits)
        emitter = emitter.given(self.batch, item).spanning(self.row, 0, tiling.queries, down)
        return emitter, down, part

    def _pieces(self, emitter: Emitter, tiling: Tiling, index: Index, axis: int) -> list[Emitter]:
        return emitter.pieces(index, axis, self._padded(tiling, index))

    def _padded(self, tiling: Tiling, index: Index) -> int:
        """Cover a head with one or two powers of two, as 80 = 64 + 16."""
        extent = dims.estimate(index.extent)
        whole = max(16, power_of_two(extent))
        rest = max(16, power_of_two(extent - whole // 2))
        # With no loop, unlike pieces would take turns in one buffer: see `misleads_ptxas`.
        is_one_step = dims.at_most(self.key.extent, tiling.keys) and not self.attend.bounds
        return whole if is_one_step else min(whole, whole // 2 + rest)

    def _has_interior(self, tiling: Tiling, size: int) -> bool:
        """Unlike pieces would take turns in one buffer here too, from one loop to the next."""
        sides = {self._padded(tiling, index) for index in (self.depth, self.column)}
        is_long = not dims.at_most(self.key.extent, _FEWEST_BLOCKS_WITH_INTERIOR * size)
        is_alike = len({min(n & -n, 64) for n in sides}) == 1 and all(
            n.bit_count() == 1 or n % 64 == 0 for n in sides
        )
        return bool(self.attend.bounds) and is_long and is_alike and min(size, tiling.queries) > 16

    def _softmax(
        self, emitter: Emitter, tiling: Tiling, blocks: KeyBlocks, block: Block
    ) -> _Softmax:
        writer, column = emitter.writer, (tiling.queries, 1)
        outputs = self._pieces(emitter, tiling, self.column, 1)
        state = _Softmax(
            writer.variable(block, writer.broadcast(emitter.of(_LOWEST), column).name, column),
            writer.filled(block, column, 0, _FLOAT),
            [writer.filled(block, (column[0], x.count(self.column)), 0, _FLOAT) for x in outputs],
        )
        has_interior = self._has_interior(tiling, blocks.size)
        if has_interior and tiling.tma:
            loops = blocks.one_loop(block, self.is_clear)
        else:
            loops = blocks.loops(block, self.is_clear if has_interior else None, tiling.stages)
        for keys in loops:
            ratio = self.scores[True][1] / self.scores[False][1]
            if has_interior and not (keys.is_interior or keys.is_edge) and ratio != 1:
                block.do("{0} = {0} * {1!r}", state.peak, ratio)
            scores = self._scores(emitter, tiling, blocks, keys)
            weights, decay = self._weighed(emitter, state, keys, scores)
            precision = self.attend.precision
            weights = writer.let("{}.to(tl.{})", weights, emitter.factor_type(precision))
            for piece, weighted in zip(outputs, state.sums, strict=True):
                value = self._values(piece, tiling, blocks, keys)
                added = emitter.multiply(weights, value, writer.let("{} * {}", weighted, decay))
                keys.number.block.do("{} = {}", weighted, added)
        return state

    def _uses_tma(self, tiling: Tiling) -> bool:
        """The interpreter runs the same loop with plain loads."""
        return tiling.tma and self.job.target.copies_in_bulk

    def _values(self, emitter: Emitter, tiling: Tiling, blocks: KeyBlocks, keys: Keys) -> Tile:
        if self._uses_tma(tiling):
            return self.matrices[1].block(emitter, keys.number, tiling.keys)
        inner, attend = blocks.bound(emitter, keys, 0), self.attend
        return inner.factor(attend.value, attend.precision, self.key, self.column, self.key)

    def _scores(self, emitter: Emitter, tiling: Tiling, blocks: KeyBlocks, keys: Keys) -> Tile:
        writer, inner = emitter.writer, blocks.bound(emitter, keys, 1)
        score, scale = self.scores[keys.is_interior]
        if keys.is_edge is None:
            inner.preload(score)
            inner = inner.given(self.product, self._product(inner, tiling, keys))
            return blocks.masked(inner, keys, inner.of(score), _LOWEST)
        product, (plain, own_scale) = self._product(inner, tiling, keys), self.scores[True]
        plain = plain if own_scale == scale else plain * (own_scale / scale)
        scores = inner.given(self.product, product).of(plain)
        scores = writer.variable(keys.number.block, scores.name, scores.shape)
        with keys.number.block.nested("if {}", keys.is_edge) as branch:
            edge = blocks.bound(emitter, replace(keys, number=keys.number.inside(branch)), 1)
            edge = edge.given(self.product, product.inside(branch))
            branch.do("{} = {}", scores, blocks.masked(edge, keys, edge.of(score), _LOWEST))
        return scores

    def _product(self, emitter: Emitter, tiling: Tiling, keys: Keys) -> Tile:
        writer, precision, product = emitter.writer, self.product.precision, None
        for left, right in zip(
            self._pieces(emitter, tiling, self.depth, 1),
            self._pieces(emitter, tiling, self.depth, 0),
            strict=True,
        ):
            query = left.factor(self.factors[0], precision, self.row, self.depth, self.depth)
            if self._uses_tma(tiling):
                key = writer.transposed(self.matrices[0].block(emitter, keys.number, tiling.keys))
            else:
                key = right.factor(self.factors[1], precision, self.depth, self.key, self.depth)
            product = emitter.multiply(query, key, product)
        assert product is not None
        if emitter.method is float32.Method.compensated:
            return float32.nan_if_infinite(writer, product)  # Or -inf would go unseen.
        return product

    def _weighed(
        self, emitter: Emitter, state: _Softmax, keys: Keys, scores: Tile
    ) -> tuple[Tile, Tile]:
        """Update the peak and the total. Return the weights, and the factor of the earlier sums."""
        let, loop, scale = emitter.writer.let, keys.number.block, self.scores[keys.is_interior][1]
        # A NaN score needs no care here: it reaches the total through its own weight.
        peak = let("tl.maximum({}, {})", state.peak, emitter.across(Op.max, scores))
        weights, decay = (self._exp(emitter, x, peak, scale) for x in (scores, state.peak))
        loop.do("{0} = {0} * {1} + {2}", state.total, decay, emitter.across(Op.add, weights))
        loop.do("{} = {}", state.peak, peak)
        return weights, decay

    def _exp(self, emitter: Emitter, scores: Tile, peak: Tile, scale: float) -> Tile:
        let = emitter.writer.let
        shift = let("tl.where({0} == {1}, 0.0, {0})", peak, emitter.of(_LOWEST))
        rate, is_rounded = scale * math.log2(math.e), self.attend.precision.bits <= 16
        if is_rounded and scores.shape != peak.shape:
            # An FMA keeps the rounding error of shift * rate, which is no more than a score's own.
            # Where that could overflow the weights, a power of two has none.
            exact = min(2.0 ** math.floor(math.log2(rate)), 1.0)
            own = let("tl.where(tl.abs({}) < {!r}, {!r}, {!r})", shift, 2**24 / rate, rate, exact)
            terms = own, let("{} * {} * -1.0", shift, own)
            power = let(
                "tl.fma({}, {}, {})",
                scores,
                *(emitter.writer.broadcast(x, scores.shape) for x in terms),
            )
        else:
            power = let("({} - {}) * {!r}", scores, shift, rate)
        return emitter.flushed_exp2(power) if is_rounded else let("tl.exp2({})", power)

    def _store(self, emitter: Emitter, weighted: Tile, total: Tile) -> None:
        """The total is 0 for a row of -inf or of no keys, and NaN for one with NaN or inf."""
        let, condition = emitter.writer.let, emitter.writer.condition
        result = let("{} * {}", weighted, let("tl.div_rn(1.0, {})", total))
        if self.attend.zeroed is Zeroed.every_nan:
            result = emitter.choose(condition("{} > 0", total), result, 0.0)
        if self.attend.zeroed is not Zeroed.none:
            result = emitter.choose(condition("{} == 0", total), weighted, result)
        elif not dims.at_most(1, self.key.extent):
            result = let("tl.where({} > 0, {}, 0.0)", emitter.dim(self.key.extent), result)
        emitter = emitter.given(self.attend, result)
        emitter.store(self.target, emitter.of(self.body))

    # Flash-decoding. Scratch holds every part's sums, then their peaks, and then their totals.

    def scratch_bytes(self, splits: Dim) -> Dim:
        parts = self.batch.extent * self.row.extent * splits
        return parts * (self.column.extent + 2) * _FLOAT.itemsize

    def _addresses(self, emitter: Emitter, part: Tile, splits: Dim) -> list[Tile]:
        number = Index(-5, splits)
        at = (self.batch * self.row.extent + self.row) * splits + number
        count, width = self.batch.extent * self.row.extent * splits, self.column.extent
        offsets = at * width + self.column, count * width + at, count * (width + 1) + at
        emitter = emitter.given(number, part)
        return [emitter.writer.let("scratch + {}", emitter.dim(x)) for x in offsets]

    def _store_part(self, outputs: list[Emitter], part: Tile, splits: Dim, found: _Softmax) -> None:
        for piece, weighted in zip(outputs, found.sums, strict=True):
            sums, *others = self._addresses(piece, part, splits)
            piece.write(sums, weighted, piece.live(self.row, self.column))
        for address, value in zip(others, (found.peak, found.total), strict=True):
            piece.write(address, value, piece.live(self.row))

    def merging(self, splits: Dim) -> Routine:
        """A program takes some of one query's columns down its tile, and the parts along it."""
        writer = Writer(self.job)
        emitter, let = Emitter(writer), writer.let
        height = min(power_of_two(dims.estimate(self.column.extent)), _MERGED_COLUMNS)
        counts = self.batch.extent, self.row.extent, dims.ceildiv(self.column.extent, height)
        item, row, chunk = emitter.program(*counts)
        width = power_of_two(splits) if isinstance(splits, int) else MOST_SPLITS
        emitter = emitter.given(self.batch, item).given(self.row, row)
        emitter = emitter.spanning(self.column, 0, height, chunk)
        part = writer.lanes(width, 1)
        exists = let("{} < {}", part, emitter.dim(splits))
        inside = emitter.given(self.key, part, exists).live(self.key, self.column)
        sums, peaks, totals = self._addresses(emitter, part, splits)
        sums, totals = emitter.read(sums, inside), emitter.read(totals, exists)
        peaks = emitter.choose(exists, emitter.read(peaks, exists), emitter.of(_LOWEST))
        factors = self._exp(emitter, peaks, emitter.across(Op.max, peaks), self.scores[False][1])
        merged = (emitter.across(Op.add, let("{} * {}", x, factors)) for x in (sums, totals))
        self._store(emitter, *merged)
        return writer.finish(dims.product(counts), warps=4)
