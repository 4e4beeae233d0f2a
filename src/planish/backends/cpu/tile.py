"""The register tile of a matmul: passes pack operands for it, and schedules multiply with it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from planish.executable.cpu.matmul_units import FMA, MatmulUnit, Shape
from planish.executable.cpu.target import Target
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.dtypes import DType

MOST_ROWS = 8
"""Of a tile in vector registers. Each row takes a general register for its pointer."""
AMX_SIDE = 16
"""The rows, columns and steps of one AMX instruction."""


@dataclass(frozen=True)
class Tile:
    """The block of a matmul's sums that stays in registers. It is as wide as a packed panel."""

    rows: int
    vectors: int
    lanes: int
    packed: DType
    """The type of the right operand in memory."""
    sums: DType
    unit: MatmulUnit = FMA

    @property
    def group(self) -> int:
        return self.unit.group

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def step(self) -> int:
        """How many elements a panel holds for one step of depth."""
        return self.width * self.group

    @property
    def step_bytes(self) -> int:
        return self.step * self.packed.itemsize

    @property
    def table_stride(self) -> int:
        """From one tap's row pointers to the next tap's. A store of several may overrun."""
        return max(self.rows, MOST_ROWS) + MOST_ROWS

    @property
    def widened(self) -> Tile:
        """The tile that reads a panel once it has been copied in the type that is multiplied."""
        if self.unit == FMA:
            return replace(self, packed=self.packed.compute)
        is_narrower = self.packed.itemsize < self.unit.left.itemsize
        return replace(self, packed=self.unit.left) if is_narrower else self

    @staticmethod
    def for_unit(target: Target, columns: Dim, unit: MatmulUnit, sums: DType) -> Tile:
        return replace(Tile.choose(target, columns, unit.right, unit), sums=sums)

    @staticmethod
    def choose(target: Target, columns: Dim, packed: DType, unit: MatmulUnit = FMA) -> Tile:
        """Take the widest tile that wastes few lanes on the last panel."""
        sums = packed.compute if unit == FMA else DType.float32
        lanes, count = target.lanes(sums), dims.estimate(columns)
        if unit.shape is Shape.tile:
            return Tile(2 * AMX_SIDE, 2, lanes, packed, sums, unit)
        # A square's operands take twice the registers.
        widest = 2 if unit.shape is Shape.square else target.registers // 8

        def cost(vectors: int) -> float:
            covered = -(-count // (vectors * lanes)) * vectors
            return covered * (1.25 if vectors == 1 else 1 + 0.04 * (widest - vectors))

        vectors = min(range(widest, 0, -1), key=cost)
        rows = (target.registers - 1 - vectors) // vectors
        return Tile(min(rows, MOST_ROWS), vectors, lanes, packed, sums, unit)
