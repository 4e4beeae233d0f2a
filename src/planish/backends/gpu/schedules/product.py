"""Matrix products and convolutions, as one tiled loop whose operands are any expressions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, partial

from planish.backends.gpu.emitter import Emitter, flattened
from planish.backends.gpu.writer import (
    COUNTERS,
    SPLITS,
    Job,
    Plan,
    Routine,
    Sizes,
    Tile,
    Writer,
    power_of_two,
)
from planish.backends.kernel import Kernel, by_falling_stride, offset_of
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.reductions import Dot, anchor_of
from planish.ir.terms import substitute


@dataclass(frozen=True)
class Tiling:
    height: int
    width: int
    depth: int
    warps: int
    stages: int


_HALF_TILINGS = (
    Tiling(64, 32, 128, warps=4, stages=4),
    Tiling(64, 64, 64, warps=4, stages=5),
    Tiling(128, 128, 64, warps=8, stages=3),
    Tiling(128, 64, 64, warps=4, stages=4),
    Tiling(128, 256, 64, warps=8, stages=3),
    Tiling(64, 128, 64, warps=4, stages=4),
    Tiling(256, 64, 64, warps=8, stages=4),
    Tiling(64, 16, 128, warps=4, stages=5),
)
_SINGLE_TILINGS = (
    Tiling(32, 32, 32, warps=4, stages=3),
    Tiling(64, 64, 16, warps=4, stages=3),
    Tiling(128, 64, 16, warps=4, stages=3),
)
_TILINGS_FOR_ANY_SIZE = 3
"""The first few, which are all that a kernel of unknown sizes gets."""
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_RACED = 4
_WORTH_RACING = 1 << 22
"""Multiplications."""
_MOST_PRELOADED = 128 * 64
"""A bigger tile has no registers to spare for its epilogue's operands."""
_LINE_BYTES = 128


def suits(kernel: Kernel, anchor: Dot) -> bool:
    roles = anchor.roles(kernel.indices)
    is_outermost = set(dims.indices_in(anchor.variables)) <= set(kernel.indices)
    return bool(roles.rows and roles.columns) and is_outermost and anchor.dtype is DType.float32


def plans(job: Job, anchor: Dot) -> list[Plan]:
    product = _Product(job, anchor)
    listed = _HALF_TILINGS if anchor.precision.bits <= 16 else _SINGLE_TILINGS
    is_static = not job.kernel.symbols
    tilings = dict.fromkeys(
        map(product.fitted, listed[: None if is_static else _TILINGS_FOR_ANY_SIZE])
    )
    options = [
        (tiling, splits)
        for tiling in tilings
        for splits in _SPLITS
        if splits == 1 or ((is_static or tiling.height <= 64) and product.can_split(tiling, splits))
    ]
    if is_static:
        options.sort(key=lambda option: product.cost(option[0], option[1], {}))
        work = dims.estimate(dims.extent_of([*job.kernel.indices, *anchor.over]))
        codes = list(dict.fromkeys((tiling, splits > 1) for tiling, splits in options))
        options = [(t, splits) for t, splits in options if (t, splits > 1) in codes[:_MOST_RACED]]
        options = options if work >= _WORTH_RACING else options[:1]
    routine = cache(product.routine)
    return [
        Plan(
            (routine(tiling, splits > 1),),
            partial(product.cost, tiling, splits),
            product.tiles(tiling) * tiling.height * tiling.width * 4 * splits * (splits > 1),
            splits,
        )
        for tiling, splits in options
    ]


class _Product:
    """A kernel with one index for each of batch, rows, columns and depth."""

    def __init__(self, job: Job, anchor: Dot) -> None:
        self.job = job
        roles = anchor.roles(job.kernel.indices)
        self.batch, terms = flattened(roles.batch, job.kernel.target, job.kernel.body)
        self.row, terms = flattened(roles.rows, *terms)
        self.column, (self.target, self.body) = flattened(roles.columns, *terms)
        dot = anchor_of(self.body)
        assert isinstance(dot, Dot)
        self.dot = dot
        order = by_falling_stride(anchor.over, anchor.left)
        self.run = order[-1].extent
        self.depth, self.factors = flattened(order, dot.left, dot.right)
        self.itemsize = 2 if dot.precision.bits <= 16 else 4

    def fitted(self, tiling: Tiling) -> Tiling:
        """Shrink a tiling to the product's sizes and the GPU's shared memory."""

        def at_most(side: int, extent: Dim) -> int:
            return min(side, max(16, power_of_two(extent))) if isinstance(extent, int) else side

        height = at_most(tiling.height, self.row.extent)
        width = at_most(tiling.width, self.column.extent)
        depth = at_most(tiling.depth, self.depth.extent)
        # A step that stays within one tap of a convolution finds its place with scalars.
        if isinstance(self.run, int) and self.run % 32 == 0:
            depth = math.gcd(depth, self.run)
        stages = min(
            tiling.stages,
            self.job.target.shared_bytes // ((height + width) * depth * self.itemsize),
        )
        if isinstance(self.depth.extent, int):
            stages = min(stages, 1 + -(-self.depth.extent // depth))
        warps = tiling.warps if height * width >= 128 * 128 else 4
        return Tiling(height, width, depth, warps, max(stages, 1))

    def counts(self, tiling: Tiling) -> tuple[Dim, Dim, Dim]:
        return (
            dims.ceildiv(self.row.extent, tiling.height),
            dims.ceildiv(self.column.extent, tiling.width),
            dims.ceildiv(self.depth.extent, tiling.depth),
        )

    def tiles(self, tiling: Tiling) -> Dim:
        return self.batch.extent * dims.product(self.counts(tiling)[:2])

    def can_split(self, tiling: Tiling, splits: int) -> bool:
        tiles, depth = self.tiles(tiling), self.depth.extent
        is_crowded = isinstance(tiles, int) and tiles * splits > 3 * self.job.target.processors
        return isinstance(depth, int) and depth >= 256 * splits and not is_crowded

    def cost(self, tiling: Tiling, splits: int, sizes: Sizes) -> float:
        """Return about how many nanoseconds the busiest processor of an H100 takes."""
        tiles = dims.evaluate(self.tiles(tiling), sizes)
        if splits > 1 and tiles > COUNTERS:
            return math.inf
        area = tiling.height * tiling.width
        steps = -(-dims.evaluate(self.counts(tiling)[2], sizes) // splits)
        multiplying = area / (2600 if self.itemsize == 2 else 120)
        loading = (tiling.height + tiling.width) * self.itemsize / 60
        program = steps * tiling.depth * max(multiplying, loading) + area / 20 + 200
        joining = 1000 + area * splits / 20 if splits > 1 else 0
        return -(-tiles * splits // self.job.target.processors) * program + joining

    def routine(self, tiling: Tiling, is_split: bool) -> Routine:
        writer = Writer(self.job)
        emitter = Emitter(writer)
        down, along, steps = self.counts(tiling)
        splits: Dim = SPLITS if is_split else 1
        # Neighbouring programs share the bigger operand's tile, so that it is read once.
        if dims.estimate(self.column.extent) * dims.estimate(self.depth.extent) > 1 << 23:
            item, x, y, part = emitter.program(self.batch.extent, along, down, splits)
        else:
            item, y, x, part = emitter.program(self.batch.extent, down, along, splits)
        emitter = emitter.given(self.batch, item)
        emitter = emitter.spanning(self.row, 0, tiling.height, y)
        emitter = emitter.spanning(self.column, 1, tiling.width, x)
        first, last = writer.literal(0), emitter.dim(steps)
        if is_split:
            share = "({} + {}) * {} // {}"
            first, last = (writer.let(share, part, n, last, writer.size(SPLITS)) for n in (0, 1))
        self._prefetch(emitter, tiling, first, last)
        if tiling.height * tiling.width <= _MOST_PRELOADED:
            emitter.preload(self.body)
        total = self._multiply(emitter, tiling, first, last)
        if is_split:
            self._join(emitter, total, part)
        else:
            self._finish(emitter, total)
        return writer.finish(self.tiles(tiling) * splits, tiling.warps, tiling.stages)

    def _prefetch(self, emitter: Emitter, tiling: Tiling, first: Tile, last: Tile) -> None:
        """Bring the right operand into the L2 cache while the previous kernel is still running."""
        loads, writer = expr.loads_in(self.factors[1]), emitter.writer
        if not self.job.target.overlaps_launches or tiling.height > 64 or len(loads) != 1:
            return
        [load] = loads
        if dims.stride_along(offset_of(load), self.depth) != 1 or load.mask is not expr.TRUE:
            return
        stride = _LINE_BYTES // load.value.dtype.itemsize
        lines = min(16, power_of_two(dims.estimate(self.depth.extent) // stride))
        at = writer.let("{} * {} + {} * {}", first, tiling.depth, writer.lanes(lines, 0), stride)
        end = writer.let(
            "tl.minimum({} * {}, {})", last, tiling.depth, emitter.dim(self.depth.extent)
        )
        ahead = emitter.given(self.depth, at, writer.let("{} < {}", at, end))
        writer.body.do("lanes.prefetch({}, {})", ahead.address(load), ahead.live(load))

    def _multiply(self, emitter: Emitter, tiling: Tiling, first: Tile, last: Tile) -> Tile:
        writer = emitter.writer
        step, lane = Index(-2, self.counts(tiling)[2]), Index(-3, tiling.depth)
        at = step * tiling.depth + lane
        is_whole = dims.mod(self.depth.extent, tiling.depth) == 0

        def operand(x: Expr, axis: int, shape: tuple[int, int], number: Tile) -> Tile:
            inner = emitter.given(step, number).spanning(lane, axis, tiling.depth)
            live = inner.live(where=expr.TRUE if is_whole else expr.less(at, self.depth.extent))
            inner = inner.given(lane, inner.dim(lane), live)
            return inner.factor(substitute(x, {self.depth: at}), self.dot.precision, lane, shape)

        total = writer.filled(writer.body, (tiling.height, tiling.width), 0, DType.float32)
        with writer.loop(writer.body, first, last) as number:
            left = operand(self.factors[0], 1, (tiling.height, tiling.depth), number)
            right = operand(self.factors[1], 0, (tiling.depth, tiling.width), number)
            added = emitter.multiply(left, right, total.inside(number.block))
            number.block.do("{} = {}", total, added)
        return total

    def _join(self, emitter: Emitter, part_total: Tile, part: Tile) -> None:
        """The last program to finish its share of a tile adds up all shares, in a fixed order."""
        writer, (height, width) = emitter.writer, part_total.shape
        let, splits = writer.let, writer.size(SPLITS)
        tile = let("tl.program_id(0) // {}", splits)
        within = let("{} * {} + {}", writer.lanes(height, 0), width, writer.lanes(width, 1))

        def share(number: Tile) -> Tile:
            return let(
                "scratch + ({} * {} + {}) * {} + {}", tile, splits, number, height * width, within
            )

        emitter.write(share(part), part_total, None)
        writer.body.do("tl.debug_barrier()")
        arrived = writer.variable(
            writer.body, f'tl.atomic_add(counters + {tile}, 1, sem="acq_rel")', ()
        )
        with writer.body.nested("if {} == {} - 1", arrived, splits) as last:
            last.do("tl.store(counters + {}, 0)", tile)
            total = writer.filled(last, part_total.shape, 0, DType.float32)
            with writer.loop(last, 0, splits) as number:
                number.block.do('{} += tl.load({}, cache_modifier=".cg")', total, share(number))
            self._finish(emitter, total)

    def _finish(self, emitter: Emitter, total: Tile) -> None:
        emitter = emitter.given(self.dot, total)
        emitter.store(self.target, emitter.of(self.body))
