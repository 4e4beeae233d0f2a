"""The shape of a product's register tile, which passes pack for and schedules multiply by."""

from __future__ import annotations

from dataclasses import dataclass, replace

from planish.executable.cpu.integer_units import IntegerUnits
from planish.executable.cpu.target import Target
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.dtypes import DType

MOST_ROWS = 8
"""Each row takes a general register for its pointer."""


@dataclass(frozen=True)
class Tile:
    """Its width is that of a packed panel."""

    rows: int
    vectors: int
    lanes: int
    packed: DType
    """The type of the right operand in memory."""
    units: IntegerUnits | None = None
    """What multiplies, if the operands are codes."""

    @property
    def group(self) -> int:
        """How many elements of a row or a column make one step of depth."""
        return 1 if self.units is None else self.units.group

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
    def widened(self) -> Tile:
        """The tile that reads a panel once it has been copied in the type that is multiplied."""
        return replace(self, packed=DType.int16 if self.group == 2 else self.packed.compute)

    @staticmethod
    def for_integers(target: Target, columns: Dim) -> Tile:
        units = target.integers
        tile = Tile.choose(target, columns, DType.float32)
        return replace(tile, packed=units.right, units=units)

    @staticmethod
    def choose(target: Target, columns: Dim, packed: DType) -> Tile:
        """Take the widest tile that wastes few lanes on the last panel."""
        lanes, count = target.lanes(packed.compute), dims.estimate(columns)
        widest = target.registers // 8

        def cost(vectors: int) -> float:
            covered = -(-count // (vectors * lanes)) * vectors
            return covered * (1.25 if vectors == 1 else 1 + 0.04 * (widest - vectors))

        vectors = min(range(widest, 0, -1), key=cost)
        rows = (target.registers - 1 - vectors) // vectors
        return Tile(min(rows, MOST_ROWS), vectors, lanes, packed)
