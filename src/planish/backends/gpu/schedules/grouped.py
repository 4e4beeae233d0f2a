"""Convolutions with few channels to a group, as matmuls with block-diagonal weights.

Several groups share a tile, so that loads are contiguous and the tensor cores' tile is full.
"""

from __future__ import annotations

from dataclasses import replace

from planish.backends.gpu.codegen import float32
from planish.backends.gpu.codegen.emitter import Emitter, bare_load
from planish.backends.gpu.codegen.writer import Block, Tile
from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.passes.words import fields_in
from planish.backends.gpu.schedules.matmul import Matmul
from planish.backends.kernel import by_falling_stride, offset_of
from planish.ir import dims, expr, row_major
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.reductions import Dot, reductions_in
from planish.ir.terms import substitute, swapped

_CHANNELS_OF_A_TILE = 32


def merged_groups(job: KernelJob, dot: Dot) -> Matmul | None:
    """Return the matmul over several groups at once, if they are neighbours in memory."""
    kernel = job.kernel
    batch, rows, columns = dot.roles(kernel.indices)
    loads = expr.loads_in(dot.left)
    is_plain = reductions_in(kernel.body) == [dot] and fields_in(dot) == 1
    if not (is_plain and batch and rows and len(loads) == 1):
        return None
    group, channel = batch[-1], by_falling_stride(dot.over, dot.left)[-1]
    strides = [dims.stride_along(offset_of(loads[0]), index) for index in (group, channel)]
    if strides != [channel.extent, 1] or dot.precision.bits < 16 or dot.dtype is not DType.float32:
        return None
    width = dims.maximum(channel.extent, dims.extent_of(columns))
    most = _CHANNELS_OF_A_TILE // width if isinstance(width, int) else 1
    count = next((n for n in range(most, 1, -1) if dims.mod(group.extent, n) == 0), 1)
    return _BlockDiagonal(job, dot, group, channel, count) if count > 1 else None


class _BlockDiagonal(Matmul):
    def __init__(self, job: KernelJob, dot: Dot, group: Index, channel: Index, count: int) -> None:
        kernel, size = job.kernel, channel.extent
        outer, member = Index(group.number, group.extent // count), Index(-6, count)
        wide = Index(channel.number, count * size)
        own = {group: outer * count + member}
        left = substitute(dot.left, {group: outer * count + wide // size, channel: wide % size})
        right = substitute(dot.right, own | {channel: wide % size})
        is_own = expr.equal(wide // size, member)
        over = tuple(wide if index is channel else index for index in dot.over)
        dense = dot.rebind(over, [left, _or_zero(is_own, right, dot.precision)])
        assert isinstance(dense, Dot)
        exact = substitute(dot, own)
        kernel = kernel.split(group, outer, member)
        kernel = replace(kernel, body=swapped(kernel.body, exact, dense))
        super().__init__(replace(job, kernel=kernel), dense)
        for flat, role in zip(
            (self.batch, self.row, self.column), dense.roles(kernel.indices), strict=True
        ):
            exact = substitute(exact, row_major.spread(flat, role))
        self.exact = exact

    def result(self, emitter: Emitter, sums: list[Tile]) -> Tile:
        """A zero weight would spread another group's NaN or infinity, so such sums are redone."""
        writer, [total] = emitter.writer, sums

        def exact(branch: Block) -> list[Tile]:
            row = emitter.dim(self.row).inside(branch)
            return [emitter.given(self.row, row, emitter.live(self.row)).of(self.exact)]

        float32.redo_unless_finite(writer, total.block, sums, exact)
        return super().result(emitter, sums)


def _or_zero(condition: Expr, x: Expr, dtype: DType) -> Expr:
    """A masked load is zero already, also as the bits of a bfloat16."""
    masked = expr.only_if(condition, x)
    return masked if bare_load(x, dtype) is not None else expr.select(condition, masked, 0)
