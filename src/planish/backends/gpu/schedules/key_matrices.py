"""Attention's keys or values as one matrix for all heads, whose blocks TMA loads."""

from __future__ import annotations

from dataclasses import dataclass, replace

from planish.backends.gpu.codegen.emitter import Emitter, bare_load
from planish.backends.gpu.codegen.writer import Tile
from planish.backends.gpu.job import KernelJob
from planish.backends.kernel import offset_of
from planish.executable.gpu.candidates import Matrix
from planish.ir import dims
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Expr
from planish.ir.terms import substitute, variables_of

_WIDTHS = (64, 128, 256)
_MOST_HEADS = 4096


@dataclass(frozen=True)
class KeyMatrix:
    matrix: Matrix
    start: Dim
    """The offset of a head's first key."""
    width: int
    count: int
    is_last: bool
    """Whether each head's keys end where the matrix does, past which TMA loads zeros."""

    @staticmethod
    def of(job: KernelJob, x: Expr, dtype: DType, indices: tuple[Index, ...]) -> KeyMatrix | None:
        """`indices` count the heads of all items, their keys, and a key's elements."""
        load, (head, key, element) = bare_load(x, dtype), indices
        if load is None or load.mask is not TRUE or job.kernel.symbols or job.wide:
            return None
        stride = dims.stride_along(offset_of(load), key)
        if (
            not isinstance(stride, int)
            or element.extent not in _WIDTHS
            or stride <= 0
            or stride % 8
        ):
            return None
        start, heads = offset_of(load) - key * stride - element, dims.estimate(head.extent)
        is_plain = isinstance(start, int) or not start.reads_memory
        if not is_plain or not variables_of(start) <= {head} or heads > _MOST_HEADS:
            return None
        width, count = dims.estimate(element.extent), dims.estimate(key.extent)
        starts = (dims.estimate(substitute(start, {head: n})) for n in range(heads))
        rows, columns = zip(*(divmod(at, stride) for at in starts), strict=True)
        if any(column % 8 or column + width > stride for column in columns):
            return None
        slot = job.kernel.buffers.index(load.value)
        matrix = Matrix(slot, dtype, 0, max(rows) + count, max(columns) + width, stride)
        return KeyMatrix(matrix, start, width, count, min(rows) == max(rows))

    def suits(self, size: int) -> bool:
        """A last block must not run into another item, whose NaN a weight of zero would keep."""
        return self.is_last or self.count % size == 0

    def block(self, emitter: Emitter, number: Tile, size: int) -> Tile:
        writer, shape = emitter.writer, (size, self.width)
        name, stride = writer.matrix(replace(self.matrix, block=shape)), self.matrix.stride
        row, column = emitter.dim(self.start // stride), emitter.dim(self.start % stride)
        return writer.let(
            "{}.load([{} + {} * {}, {}])", name, row, number, size, column, shape=shape
        )
