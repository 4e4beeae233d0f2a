"""Flash attention: a loop over blocks of keys, with an online softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from planish.backends.gpu.codegen.arithmetic import without_scale
from planish.backends.gpu.codegen.emitter import Emitter, flattened
from planish.backends.gpu.codegen.writer import Tile, Writer, power_of_two
from planish.backends.gpu.job import Job
from planish.backends.kernel import Kernel
from planish.executable.gpu.candidates import Candidate, Routine
from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.reductions import Attend, Zeroed, anchor_of
from planish.ir.scalar import Op
from planish.ir.terms import swapped


@dataclass(frozen=True)
class Tiling:
    queries: int
    keys: int
    warps: int
    stages: int


_HALF_TILINGS = (
    Tiling(64, 128, warps=4, stages=2),
    Tiling(64, 64, warps=4, stages=3),
    Tiling(128, 64, warps=8, stages=3),
    Tiling(16, 128, warps=4, stages=2),
)
_WORTH_TUNING = 1 << 20
"""Outputs times keys."""
_WIDEST_HEAD = 512
_FLOAT = DType.float32


def suits(kernel: Kernel, anchor: Attend) -> bool:
    columns = dims.extent_of(anchor.roles(kernel.indices).columns)
    return all(isinstance(n, int) and n <= _WIDEST_HEAD for n in (columns, anchor.product.extent))


def candidates(job: Job, anchor: Attend) -> list[Candidate]:
    attention = _Attention(job, anchor)
    width = dims.estimate(dims.maximum(attention.depth.extent, attention.column.extent))
    tilings: Sequence[Tiling]
    if anchor.precision.bits > 16:
        queries = 64 if width <= 32 else 32 if width <= 128 else 16  # More spill their sums.
        tilings = [Tiling(queries, 32, warps=4, stages=2 if width <= 128 else 1)]
    elif width > 192:
        tilings = _wide_tilings(width, job.target.shared_bytes)
    elif job.kernel.symbols and width > 64:
        tilings = _HALF_TILINGS[1:]
    else:
        tilings = _HALF_TILINGS
    work = dims.estimate(dims.extent_of([*job.kernel.indices, *anchor.over]))
    is_tuned = work >= _WORTH_TUNING and not job.kernel.symbols
    return [
        Candidate((attention.routine(tiling),)) for tiling in tilings[: None if is_tuned else 1]
    ]


def _wide_tilings(width: int, shared_bytes: int) -> list[Tiling]:
    """Queries, keys and their scores must fit in shared memory together."""
    large = [Tiling(32, 64, warps=8, stages=2)]
    if width <= 256:
        large = [Tiling(64, 64, warps=4, stages=2), Tiling(128, 64, warps=8, stages=2)]

    def fits(x: Tiling) -> bool:
        return 2 * (power_of_two(width) * (x.queries + x.keys) + x.queries * x.keys) <= shared_bytes

    return [*filter(fits, large)] or [Tiling(32, 32, warps=8, stages=2)]


class _Attention:
    def __init__(self, job: Job, anchor: Attend) -> None:
        self.job = job
        roles = anchor.roles(job.kernel.indices)
        self.batch, terms = flattened(roles.batch, job.kernel.target, job.kernel.body)
        self.row, terms = flattened(roles.rows, *terms)
        self.column, (self.target, self.body) = flattened(roles.columns, *terms)
        attend = anchor_of(self.body)
        assert isinstance(attend, Attend)
        self.attend, self.product = attend, attend.product
        [self.key] = attend.over
        # Exporters scale query and key. Scaling their product instead leaves them bare loads.
        (query, a), (key, b) = map(without_scale, self.product.children)
        self.depth, self.factors = flattened(self.product.over, query, key)
        scaled = self.product * (a * b)
        score = swapped(attend.score, self.product, scaled)
        self.score, self.scale = without_scale(score)

    def routine(self, tiling: Tiling) -> Routine:
        writer = Writer(self.job)
        emitter, let, body = Emitter(writer), writer.let, writer.body
        counts = self.batch.extent, dims.ceildiv(self.row.extent, tiling.queries)
        item, down = emitter.program(*counts)
        emitter = emitter.given(self.batch, item).spanning(self.row, 0, tiling.queries, down)
        lowest = emitter.of(expr.const(-math.inf, _FLOAT))
        column = (tiling.queries, 1)
        peak = writer.variable(body, writer.broadcast(lowest, column).name, column)
        total = writer.filled(body, column, 0, _FLOAT)
        outputs = self._pieces(emitter, tiling, self.column, 1)
        sums = [
            writer.filled(body, (tiling.queries, x.count(self.column)), 0, _FLOAT) for x in outputs
        ]
        with writer.loop(body, 0, emitter.dim(dims.ceildiv(self.key.extent, tiling.keys))) as step:
            scores = self._scores(emitter, tiling, step)
            # A NaN score needs no care here: it reaches the total through its own weight.
            highest = let("lanes.reduce_max({})", scores, shape=column)
            new_peak = let("tl.maximum({}, {})", peak, highest)
            shift = let("tl.where({0} == {1}, 0.0, {0})", new_peak, lowest)
            weights, decay = (self._weighed(emitter, x, shift) for x in (scores, peak))
            step.block.do("{0} = {0} * {1} + {2}", total, decay, emitter.across(Op.add, weights))
            precision = self.attend.precision
            weights = let("{}.to(tl.{})", weights, emitter.factor_type(precision))
            for piece, weighted in zip(outputs, sums, strict=True):
                values = piece.spanning(self.key, 0, tiling.keys, step)
                value = values.factor(self.attend.value, precision, self.key, self.column, self.key)
                added = emitter.multiply(weights, value, let("{} * {}", weighted, decay))
                step.block.do("{} = {}", weighted, added)
            step.block.do("{} = {}", peak, new_peak)
        for piece, weighted in zip(outputs, sums, strict=True):
            piece = piece.given(self.attend, self._normalised(emitter, weighted, total))
            piece.store(self.target, piece.of(self.body))
        return writer.finish(dims.product(counts), tiling.warps, tiling.stages)

    def _pieces(self, emitter: Emitter, tiling: Tiling, index: Index, axis: int) -> list[Emitter]:
        """Cover a head with one or two powers of two, as 80 = 64 + 16."""
        extent = dims.estimate(index.extent)
        whole = max(16, power_of_two(extent))
        rest = max(16, power_of_two(extent - whole // 2))
        # With no loop, unlike pieces would take turns in one buffer: see `misleads_ptxas`.
        is_one_step = dims.at_most(self.key.extent, tiling.keys)
        return emitter.pieces(index, axis, whole if is_one_step else min(whole, whole // 2 + rest))

    def _scores(self, emitter: Emitter, tiling: Tiling, step: Tile) -> Tile:
        keys, precision = emitter.spanning(self.key, 1, tiling.keys, step), self.product.precision
        keys.preload(self.score)
        product = None
        for left, right in zip(
            self._pieces(emitter, tiling, self.depth, 1),
            self._pieces(keys, tiling, self.depth, 0),
            strict=True,
        ):
            query = left.factor(self.factors[0], precision, self.row, self.depth, self.depth)
            key = right.factor(self.factors[1], precision, self.depth, self.key, self.depth)
            product = emitter.multiply(query, key, product)
        assert product is not None
        scores = keys.given(self.product, product).of(self.score)
        return keys.or_else(scores, self.key, expr.const(-math.inf, _FLOAT))

    def _weighed(self, emitter: Emitter, scores: Tile, shift: Tile) -> Tile:
        let = emitter.writer.let
        power = let("({} - {}) * {!r}", scores, shift, self.scale * math.log2(math.e))
        is_rounded_away = self.attend.precision is DType.float16
        return emitter.flushed_exp2(power) if is_rounded_away else let("tl.exp2({})", power)

    def _normalised(self, emitter: Emitter, weighted: Tile, total: Tile) -> Tile:
        """The total is 0 for a row of -inf or of no keys, and NaN for one with NaN or inf."""
        let = emitter.writer.let
        result = let("{} * {}", weighted, let("tl.div_rn(1.0, {})", total))
        if self.attend.zeroed is Zeroed.blind:
            return let("tl.where({} == 0, {}, {})", total, weighted, result)
        if self.attend.zeroed is Zeroed.every_nan:
            return let(
                "tl.where({0} > 0, {1}, tl.where({0} == 0, {2}, 0.0))", total, result, weighted
            )
        if dims.at_most(1, self.key.extent):
            return result
        return let("tl.where({} > 0, {}, 0.0)", emitter.dim(self.key.extent), result)
