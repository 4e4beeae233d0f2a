"""Matmuls and convolutions (implicit GEMM), as one tiled loop whose operands are any expressions.

With few tiles and a long K it uses split-K: programs store partial sums, and a second routine adds
them in a fixed order and applies the epilogue. With many tiles, programs may be persistent: each
loops over tiles, so that one tile's store overlaps with the next one's loads.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import cache, cached_property

from planish.backends.gpu.codegen import float32
from planish.backends.gpu.codegen.arithmetic import type_name
from planish.backends.gpu.codegen.emitter import Emitter, bare_load, flattened
from planish.backends.gpu.codegen.writer import (
    Block,
    Tile,
    Writer,
    in_memory,
    power_of_two,
    powers_in,
)
from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.passes.words import fields_in
from planish.backends.gpu.schedules.tilings import Problem, Tiling, cost, options
from planish.backends.gpu.schedules.unpacking import Words
from planish.backends.kernel import Kernel, by_falling_stride, offset_of
from planish.executable.gpu.candidates import SPLITS, Candidate, Matrix, Routine
from planish.executable.gpu.target import Target
from planish.ir import dims, expr, row_major
from planish.ir.dims import Index
from planish.ir.dtypes import FLOAT8, DType
from planish.ir.expr import Expr, Load
from planish.ir.reductions import Dot, outer_loads, reductions_in
from planish.ir.terms import substitute

_MOST_PRELOADED = 128 * 64
_MOST_PRELOADED_COLUMNS = 256
_SUMMED_AT_ONCE = 4


def suits(kernel: Kernel, anchor: Dot) -> bool:
    roles = anchor.roles(kernel.indices)
    is_outermost = set(dims.indices_in(anchor.variables)) <= set(kernel.indices)
    has_sides = bool(roles.columns) and (bool(roles.rows) or fields_in(anchor) > 1)
    return has_sides and is_outermost and anchor.dtype in (DType.float32, DType.int32)


def candidates(matmul: Matmul) -> list[Candidate]:
    routine, problem = cache(matmul.routine), matmul.problem

    def candidate(tiling: Tiling, splits: int) -> Candidate:
        estimate = cost(problem, tiling, splits)
        if splits == 1:
            return Candidate((routine(tiling, False),), estimate)
        scratch_bytes = problem.outputs * splits * DType.float32.itemsize
        return Candidate(
            (routine(tiling, True), matmul.split_k_sum), estimate, scratch_bytes, splits
        )

    return [candidate(*option) for option in options(problem)]


def _precision(dot: Dot, target: Target) -> DType:
    """float16 holds a float8 that the matrix instructions do not take."""
    dtype = dot.precision
    is_native = dtype in target.float8 and None not in (bare_load(x, dtype) for x in dot.children)
    return DType.float16 if dtype.is_float and dtype.bits <= 8 and not is_native else dtype


def _starts(pieces: list[Emitter], side: Index, number: Tile) -> list[Tile]:
    """Return where along a side each piece of tile `number` begins."""
    *befores, size = itertools.accumulate((piece.count(side) for piece in pieces), initial=0)
    return [pieces[0].writer.let("{} * {} + {}", number, size, before) for before in befores]


class Matmul:
    """A kernel with one index for each of batch, rows, columns and depth."""

    def __init__(self, job: KernelJob, anchor: Dot) -> None:
        self.job = job
        roles = anchor.roles(job.kernel.indices)
        self.batch, terms = flattened(roles.batch, job.kernel.target, job.kernel.body)
        self.row, terms = flattened(roles.rows, *terms)
        self.column, (self.target, self.body) = flattened(roles.columns, *terms)
        self.dots = [r for r in reductions_in(self.body) if isinstance(r, Dot)]
        """More than one only in a gate. They share their left operand."""
        self.precision, self.sum_type = _precision(anchor, job.target), anchor.dtype
        self.fields = fields_in(anchor)
        order = by_falling_stride(anchor.over, anchor.left)
        factors = self.dots[0].left, *(dot.right for dot in self.dots)
        self.depth, (self.left, *self.rights) = flattened(order, *factors)
        self.matrices = [
            self._as_matrix(self.left, self.row),
            self._as_matrix(self.rights[0], self.column),
        ]
        self.problem = Problem(
            job.target,
            self.batch.extent,
            self.row.extent,
            self.column.extent,
            self.depth.extent,
            run=order[-1].extent,
            itemsize=self.precision.itemsize,
            has_matrices=any(self.matrices),
            sums=len(self.dots),
            fields=self.fields,
            method=float32.method_for(anchor, job.target),
        )

    def _as_matrix(self, x: Expr, side: Index) -> Matrix | None:
        """Return the TMA descriptor of an operand, if TMA can load it."""
        load = bare_load(x, self.precision)
        return None if load is None else self._matrix(load, self.precision, side, self.depth)

    def _matrix(self, load: Load, dtype: DType, down: Index, along: Index) -> Matrix | None:
        """TMA needs contiguous, aligned rows."""
        if not self.job.target.copies_in_bulk or self.job.wide or self.job.varies(down.extent):
            return None
        stride, length = dims.stride_along(offset_of(load), down), along.extent
        if not (isinstance(stride, int) and isinstance(length, int)) or load.mask is not expr.TRUE:
            return None
        start = offset_of(load) - down * stride - along
        unit = 16 // dtype.itemsize
        if not isinstance(start, int) or stride < length or stride % unit or start % unit:
            return None
        slot = self.job.kernel.buffers.index(load.value)
        return Matrix(slot, dtype, start, down.extent, length, stride) if dtype.bits <= 16 else None

    def routine(self, tiling: Tiling, is_split: bool) -> Routine:
        writer = Writer(self.job, self.sum_type)
        emitter = Emitter(writer)
        programs = tiles = self.problem.tiles(tiling) * (SPLITS if is_split else 1)
        if tiling.persistent:
            programs = dims.minimum(tiles, tiling.persistent * self.job.target.processors)
            counts = emitter.dim(tiles), emitter.dim(programs)
            with writer.persistent_loop(*counts, overlapped=self._overlaps_tiles(tiling)) as number:
                self._tile(emitter, tiling, is_split, number)
        else:
            self._tile(emitter, tiling, is_split, None)
        return writer.finish(programs, tiling.warps, tiling.stages)

    def _overlaps_tiles(self, tiling: Tiling) -> bool:
        """In any other merged loop, each matrix instruction would wait for the one before."""
        is_single = len(self.dots) == len(powers_in(tiling.width)) == self._bands(tiling) == 1
        return tiling.persistent > 0 and is_single and tiling.tma and all(self.matrices)

    def _bands(self, tiling: Tiling) -> int:
        """A float8 matmul's instructions overlap only if each warp has 16 of its rows."""
        return max(1, tiling.height // (16 * tiling.warps)) if self.precision in FLOAT8 else 1

    def _preloaded(self, tiling: Tiling) -> list[Load]:
        """Return those of the epilogue's operands for which there are registers to spare."""
        loads = outer_loads(self.body)
        if tiling.height * tiling.width * len(self.dots) <= _MOST_PRELOADED:
            return loads
        biases = [load for load in loads if self.row not in load.variables]
        return biases[: _MOST_PRELOADED_COLUMNS // tiling.width]

    def _tile(self, emitter: Emitter, tiling: Tiling, is_split: bool, number: Tile | None) -> None:
        writer, block = emitter.writer, emitter.writer.block_of(number)
        down, along, steps = self.problem.counts(tiling)
        outer = self.batch.extent, SPLITS if is_split else 1
        # Neighbouring programs share the bigger operand's tile, so that it is read once.
        if dims.estimate(self.column.extent) * dims.estimate(self.depth.extent) > 1 << 23:
            item, part, x, y = emitter.program(*outer, along, down, number=number)
        else:
            item, part, y, x = emitter.program(*outer, down, along, number=number)
        emitter = emitter.given(self.batch, item)
        bands = emitter.pieces(self.row, 0, tiling.height, y, self._bands(tiling))
        grid = [band.pieces(self.column, 1, tiling.width, x) for band in bands]
        pieces = [*itertools.chain(*grid)]
        tops, edges = _starts(bands, self.row, y), _starts(grid[0], self.column, x)
        first, last = writer.literal(0), emitter.dim(steps)
        if is_split:
            share = "({} + {}) * {} // {}"
            first, last = (writer.let(share, part, n, last, writer.size(SPLITS)) for n in (0, 1))
        elif not self._overlaps_tiles(tiling):
            for piece, load in itertools.product(pieces, self._preloaded(tiling)):
                piece.load(load)

        sides = (self.column, self.row) if self.problem.is_swapped else (self.row, self.column)
        shapes = [tuple(map(piece.count, sides)) for piece in pieces]

        def summed(method: float32.Method, outer: Block) -> list[Tile]:
            steps, span = tiling, (first, last)
            if outer is not block:  # The fallback takes a term at a time, which keeps it short.
                steps, end = replace(tiling, depth=1, tma=False), emitter.dim(self.depth.extent)
                begin = writer.let("{} * {}", first, tiling.depth)
                span = begin, writer.let("tl.minimum({} * {}, {})", last, tiling.depth, end)
            totals = [writer.filled(outer, s, 0, self.sum_type) for s in shapes for _ in self.dots]
            with writer.loop(outer, *span) as step:
                # Loads that come together share one barrier.
                lefts = [
                    self._operand(band, steps, self.left, self.row, top, step)
                    for band, top in zip(bands, tops, strict=True)
                ]
                rights = [
                    self._operand(piece, steps, factor, self.column, edge, step)
                    for piece, edge in zip(grid[0], edges, strict=True)
                    for factor in self.rights
                ]
                self._accumulate(replace(emitter, method=method), lefts, rights, totals, step.block)
            return totals

        totals = iter(float32.with_fallback(writer, block, self.problem.method, summed))
        for piece, corner in zip(pieces, itertools.product(tops, edges), strict=True):
            sums = [next(totals) for _ in self.dots]
            sums = [*map(writer.transposed, sums)] if self.problem.is_swapped else sums
            if is_split:
                piece.write(
                    self._partial_sums(piece, part), sums[0], piece.live(self.row, self.column)
                )
            else:
                self._store(piece, tiling, corner, sums)

    def _accumulate(
        self,
        emitter: Emitter,
        lefts: list[Tile],
        rights: list[Tile],
        totals: list[Tile],
        loop: Block,
    ) -> None:
        terms = zip(itertools.product(lefts, rights), totals, strict=True)
        # The widest goes last, so that it runs while the next loads are issued.
        for (left, right), total in reversed([*terms]):
            if self.problem.is_swapped:
                left, right = emitter.writer.transposed(right), emitter.writer.transposed(left)
            added = emitter.multiply(left, right, total.inside(loop), self.precision)
            loop.do("{} = {}", total, added)

    def _store(
        self, emitter: Emitter, tiling: Tiling, corner: tuple[Tile, Tile], sums: list[Tile]
    ) -> None:
        writer, stored = emitter.writer, in_memory(self.target.value.dtype)
        output = self._matrix(self.target, stored, self.row, self.column)
        if tiling.tma_store and output is not None:
            block = emitter.count(self.row), emitter.count(self.column)
            name = writer.matrix(replace(output, block=block))
            result = writer.let("{}.to({})", self.result(emitter, sums), type_name(stored))
            result.block.do("{}.store([{}, {}], {})", name, *corner, result)
        else:
            emitter.store(self.target, self.result(emitter, sums))

    def _operand(
        self, emitter: Emitter, tiling: Tiling, x: Expr, side: Index, start: Tile, step: Tile
    ) -> Tile:
        """Return a tile of an operand, whose `side` is rows or columns from `start` on."""
        writer, count, is_left = emitter.writer, emitter.count(side), side is self.row
        if tiling.tma and (matrix := self._as_matrix(x, side)) is not None:
            name = writer.matrix(replace(matrix, block=(count, tiling.depth)))
            block = writer.let(
                "{}.load([{}, {} * {}])",
                name,
                start,
                step,
                tiling.depth,
                shape=(count, tiling.depth),
            )
            return block if is_left else writer.transposed(block)
        # With depth as a step and a lane, the divisions that find a tap are done on scalars.
        number, lane = Index(-2, self.problem.counts(tiling)[2]), Index(-3, tiling.depth)
        if self.fields > 1 and not is_left and tiling.depth > 1:
            words = Words(self.depth, side, self.fields, self.precision)
            return words.decoded(emitter.given(number, step), x, number, tiling.depth)
        at = number * tiling.depth + lane
        inner = emitter.given(number, step).spanning(lane, int(is_left), tiling.depth)
        if dims.mod(self.depth.extent, tiling.depth) != 0:
            inner = inner.given(lane, inner.dim(lane), inner.of(expr.less(at, self.depth.extent)))
        row, column = (side, lane) if is_left else (lane, side)
        return inner.factor(substitute(x, {self.depth: at}), self.precision, row, column, lane)

    def _partial_sums(self, emitter: Emitter, part: Tile) -> Tile:
        """Return the address in scratch of one split's partial sums."""
        indices = self.batch, self.row, self.column
        place = emitter.dim(row_major.flatten(indices, [index.extent for index in indices]))
        outputs = emitter.dim(self.problem.outputs)
        return emitter.writer.let("scratch + {} * {} + {}", part, outputs, place)

    @cached_property
    def split_k_sum(self) -> Routine:
        writer, columns = Writer(self.job, self.sum_type), self.column.extent
        emitter, let = Emitter(writer), writer.let
        width = 64 if not isinstance(columns, int) else min(64, power_of_two(columns))
        height = 512 // width
        counts = (
            self.batch.extent,
            dims.ceildiv(self.row.extent, height),
            dims.ceildiv(columns, width),
        )
        item, y, x = emitter.program(*counts)
        emitter = emitter.given(self.batch, item).spanning(self.row, 0, height, y)
        emitter = emitter.spanning(self.column, 1, width, x)
        emitter.preload(self.body)
        inside = emitter.live(self.row, self.column) or emitter.of(expr.TRUE)
        total = writer.filled(writer.body, (height, width), 0, self.sum_type)
        with writer.loop(
            writer.body, 0, emitter.dim(dims.ceildiv(SPLITS, _SUMMED_AT_ONCE))
        ) as group:
            for member in range(_SUMMED_AT_ONCE):
                part = let("{} * {} + {}", group, _SUMMED_AT_ONCE, member)
                live = let(
                    "{} & {}", inside, writer.condition("{} < {}", part, writer.size(SPLITS))
                )
                group.block.do(
                    "{} += {}", total, emitter.read(self._partial_sums(emitter, part), live)
                )
        emitter.store(self.target, self.result(emitter, [total]))
        return writer.finish(dims.product(counts), warps=4)

    def result(self, emitter: Emitter, sums: list[Tile]) -> Tile:
        for dot, total in zip(self.dots, sums, strict=True):
            emitter = emitter.given(dot, total)
        return emitter.of(self.body)
