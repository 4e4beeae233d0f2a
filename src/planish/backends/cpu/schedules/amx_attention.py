"""Flash attention with both matmuls on AMX, whose sums reach the softmax through scratch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from planish.backends.cpu.codegen import amx, tiles
from planish.backends.cpu.codegen.llvm import Reg
from planish.backends.cpu.codegen.scope import Scope, element
from planish.backends.cpu.schedules.attention import BLOCK_KEYS, Attention
from planish.backends.cpu.tile import AMX_SIDE
from planish.backends.kernel import Kernel
from planish.executable.cpu.matmul_units import MatmulUnit
from planish.executable.cpu.target import Target
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Value
from planish.ir.reductions import Attend

_ROWS, _KEY_STEPS = 2 * AMX_SIDE, BLOCK_KEYS // 2


class AmxAttention(Attention):
    def __init__(self, kernel: Kernel, attend: Attend, target: Target, unit: MatmulUnit) -> None:
        super().__init__(kernel, attend, target, unit)
        self.key_grain *= AMX_SIDE

    def _more_scratch(self, scratch: Callable[[int], Value]) -> None:
        rows = -(-self.width // _ROWS) * _ROWS
        self.v_columns, self.block_out = scratch(rows * _KEY_STEPS), scratch(rows * self.panel)

    def _stage_keys(self, block: Scope, start: Dim, keys: Dim) -> None:
        """Also transpose the values, since a tile's rows must be their columns."""
        super()._stage_keys(block, start, keys)
        with (
            block.loop(self._key_steps(keys) // AMX_SIDE) as (outer, down),
            outer.loop(self.width_stride // AMX_SIDE) as (scope, across),
        ):
            step, column, count = down * AMX_SIDE, across * AMX_SIDE, range(AMX_SIDE)
            starts = ((step + n) * self.width_stride + column for n in count)
            rows = [scope.load(element(self.v, first + scope.lane)) for first in starts]
            for n, vector in enumerate(tiles.transpose(scope.block, rows)):
                first = (column + n) * _KEY_STEPS + step
                scope.store(element(self.v_columns, first + scope.lane), vector)

    def _multiply(
        self, outer: Scope, left: Value, shape: tuple[Dim, Dim], stride: int, right: Reg, to: Value
    ) -> None:
        """Multiply `shape` of `left`, in rows and steps, by a panel."""
        rows, steps = shape
        with outer.loop(dims.ceildiv(rows, _ROWS)) as (scope, number):
            b, top = scope.block, number * _ROWS
            starts = (scope.address(left, (top + n) * stride) for n in (0, AMX_SIDE))
            halves = [(first, scope[stride * DType.float32.itemsize]) for first in starts]
            total = amx.Sums(b, self.unit)
            total.zero(b)
            with b.loop(0, scope[steps], AMX_SIDE) as (each, step):
                total.add(each, halves, right, step)
            total.store(b, scope.address(to, top * self.panel))

    def _tile_of(self, scope: Scope, sums: Value, top: Dim) -> list[list[Reg]]:
        rows = (self._panel_row(scope, sums, top + row) for row in range(self.tile_rows))
        return [[*map(scope.load, row)] for row in rows]

    def _score(self, outer: Scope, panel: Dim, start: Dim, keys: Dim) -> list[Reg]:
        stride = self.depth_stride
        queries = outer.address(self.q, panel * stride * self.panel)
        self._multiply(outer, self.k, (keys, stride), stride, queries, self.weights)
        return super()._score(outer, panel, start, keys)

    def _dots(self, scope: Scope, panel: Dim, top: Dim) -> list[list[Reg]]:
        return self._tile_of(scope, self.weights, top)

    def _multiply_values(
        self, outer: Scope, panel: Dim, block: Dim, keys: Dim, scales: Sequence[Reg]
    ) -> None:
        shape, weights = (self.width, self._key_steps(keys)), outer.address(self.weights, 0)
        self._multiply(outer, self.v_columns, shape, _KEY_STEPS, weights, self.block_out)
        super()._multiply_values(outer, panel, block, keys, scales)

    def _add_values(
        self, scope: Scope, sums: list[list[Reg]], top: Dim, keys: Dim
    ) -> list[list[Reg]]:
        pairs = zip(sums, self._tile_of(scope, self.block_out, top), strict=True)
        return [[*map(scope.block.add, *pair)] for pair in pairs]
