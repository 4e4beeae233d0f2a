"""Matrix products and convolutions, as one tiled loop whose operands are any expressions.

A product with few tiles and long sums is split: programs store partial sums, and a second routine
adds them in a fixed order and applies the epilogue.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, cached_property, partial

from planish.backends.gpu.emitter import Emitter, bare_load, flattened
from planish.backends.gpu.schedules.tilings import Problem, Tiling, cost, options
from planish.backends.gpu.writer import (
    SPLITS,
    Job,
    Matrix,
    Plan,
    Routine,
    Tile,
    Writer,
    power_of_two,
)
from planish.backends.kernel import Kernel, by_falling_stride, offset_of
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.reductions import Dot, anchor_of
from planish.ir.terms import substitute

_MOST_PRELOADED = 128 * 64
"""A bigger tile has no registers to spare for its epilogue's operands."""
_JOINED_AT_ONCE = 4


def suits(kernel: Kernel, anchor: Dot) -> bool:
    roles = anchor.roles(kernel.indices)
    is_outermost = set(dims.indices_in(anchor.variables)) <= set(kernel.indices)
    return bool(roles.rows and roles.columns) and is_outermost and anchor.dtype is DType.float32


def plans(job: Job, anchor: Dot) -> list[Plan]:
    product = _Product(job, anchor)
    routine, problem = cache(product.routine), product.problem

    def plan(tiling: Tiling, splits: int) -> Plan:
        estimate = partial(cost, problem, tiling, splits)
        if splits == 1:
            return Plan((routine(tiling, False),), estimate)
        scratch_bytes = problem.outputs * splits * DType.float32.itemsize
        return Plan((routine(tiling, True), product.joining), estimate, scratch_bytes, splits)

    return [plan(*option) for option in options(problem)]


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
        self.depth, self.factors = flattened(order, dot.left, dot.right)
        self.matrices = [*map(self._as_matrix, self.factors, (self.row, self.column))]
        self.problem = Problem(
            job.target,
            self.batch.extent,
            self.row.extent,
            self.column.extent,
            self.depth.extent,
            run=order[-1].extent,
            itemsize=2 if dot.precision.bits <= 16 else 4,
            has_matrices=any(self.matrices),
        )

    def _as_matrix(self, x: expr.Expr, side: Index) -> Matrix | None:
        """Describe an operand to the bulk copy engine, if it is plain rows of aligned memory."""
        dtype, length = self.dot.precision, self.depth.extent
        load = bare_load(x, dtype) if dtype.bits == 16 and self.job.target.copies_in_bulk else None
        if load is None or load.mask is not expr.TRUE or self.job.wide:
            return None
        stride = dims.stride_along(offset_of(load), side)
        if not (isinstance(stride, int) and isinstance(length, int)):
            return None
        start = offset_of(load) - side * stride - self.depth
        if not isinstance(start, int) or stride < length or stride % 8 or start % 8:
            return None
        slot = self.job.kernel.buffers.index(load.value)
        return Matrix(slot, dtype, start, side.extent, length, stride)

    def routine(self, tiling: Tiling, is_split: bool) -> Routine:
        writer = Writer(self.job)
        emitter = Emitter(writer)
        down, along, steps = self.problem.counts(tiling)
        splits: Dim = SPLITS if is_split else 1
        # Neighbouring programs share the bigger operand's tile, so that it is read once.
        if dims.estimate(self.column.extent) * dims.estimate(self.depth.extent) > 1 << 23:
            item, part, x, y = emitter.program(self.batch.extent, splits, along, down)
        else:
            item, part, y, x = emitter.program(self.batch.extent, splits, down, along)
        emitter = emitter.given(self.batch, item)
        emitter = emitter.spanning(self.row, 0, tiling.height, y)
        emitter = emitter.spanning(self.column, 1, tiling.width, x)
        first, last = writer.literal(0), emitter.dim(steps)
        if is_split:
            share = "({} + {}) * {} // {}"
            first, last = (writer.let(share, part, n, last, writer.size(SPLITS)) for n in (0, 1))
        elif tiling.height * tiling.width <= _MOST_PRELOADED:
            emitter.preload(self.body)

        total = writer.filled(writer.body, (tiling.height, tiling.width), 0, DType.float32)
        with writer.loop(writer.body, first, last) as step:
            left = self._operand(emitter, tiling, 0, y, step)
            right = self._operand(emitter, tiling, 1, x, step)
            step.block.do("{} = {}", total, emitter.multiply(left, right, total.inside(step.block)))
        if is_split:
            emitter.write(self._share(emitter, part), total, emitter.live(self.row, self.column))
        else:
            self._finish(emitter, total)
        programs = self.problem.tiles(tiling) * splits
        return writer.finish(programs, tiling.warps, tiling.stages)

    def _operand(
        self, emitter: Emitter, tiling: Tiling, axis: int, chunk: Tile, step: Tile
    ) -> Tile:
        """Return a tile of the left operand (axis 0) or of the right (axis 1)."""
        side = (tiling.height, tiling.width)[axis]
        shape = (tiling.depth, side) if axis else (side, tiling.depth)
        matrix, writer = self.matrices[axis], emitter.writer
        if matrix is not None and tiling.bulk:
            name = writer.matrix(replace(matrix, block=(side, tiling.depth)))
            template = f"{name}.load([{{}} * {side}, {{}} * {tiling.depth}])" + ".T" * axis
            return writer.let(template, chunk, step, shape=shape)
        # With depth as a step and a lane, the divisions that find a tap are done on scalars.
        number, lane = Index(-2, self.problem.counts(tiling)[2]), Index(-3, tiling.depth)
        at = number * tiling.depth + lane
        inner = emitter.given(number, step).spanning(lane, 1 - axis, tiling.depth)
        if dims.mod(self.depth.extent, tiling.depth) != 0:
            inner = inner.given(lane, inner.dim(lane), inner.of(expr.less(at, self.depth.extent)))
        factor = substitute(self.factors[axis], {self.depth: at})
        return inner.factor(factor, self.dot.precision, lane, shape)

    def _share(self, emitter: Emitter, part: Tile) -> Tile:
        """Return where in scratch one part's sums are."""
        indices = self.batch, self.row, self.column
        place = emitter.dim(dims.flatten(indices, [index.extent for index in indices]))
        outputs = emitter.dim(self.problem.outputs)
        return emitter.writer.let("scratch + {} * {} + {}", part, outputs, place)

    @cached_property
    def joining(self) -> Routine:
        writer, columns = Writer(self.job), self.column.extent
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
        total = writer.filled(writer.body, (height, width), 0, DType.float32)
        with writer.loop(
            writer.body, 0, emitter.dim(dims.ceildiv(SPLITS, _JOINED_AT_ONCE))
        ) as group:
            for member in range(_JOINED_AT_ONCE):
                part = let("{} * {} + {}", group, _JOINED_AT_ONCE, member)
                live = let(
                    "{} & {}", inside, writer.condition("{} < {}", part, writer.size(SPLITS))
                )
                group.block.do("{} += {}", total, emitter.read(self._share(emitter, part), live))
        self._finish(emitter, total)
        return writer.finish(dims.product(counts), warps=4)

    def _finish(self, emitter: Emitter, total: Tile) -> None:
        emitter = emitter.given(self.dot, total)
        emitter.store(self.target, emitter.of(self.body))
