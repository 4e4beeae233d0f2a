"""Dot products of int8 activations with 4-bit or 8-bit weights, four bytes to a lane."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from planish.backends.cpu.codegen.llvm import Block, Reg, Type, constant
from planish.executable.cpu.matmul_units import MatmulUnit, Shape
from planish.executable.cpu.target import Target
from planish.ir.dtypes import DType

_PMADDUBSW = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}


class ByteUnit(NamedTuple):
    """Sums of at most 32 products, which are exact."""

    unit: MatmulUnit
    bits: int

    @staticmethod
    def of(target: Target, weights: DType) -> ByteUnit | None:
        """Without VNNI, x86 sums in 16 bits, which only 4-bit weights cannot overflow."""
        unit = target.without(Shape.tile).without(Shape.square).integers
        widths = {DType.uint8: (4, 8), DType.int8: (4, 8), DType.int16: (4,)}.get(unit.left, ())
        return (
            ByteUnit(unit, weights.bits) if weights.is_integer and weights.bits in widths else None
        )

    @property
    def least(self) -> int:
        """The lowest weight that it takes: x86's are unsigned, and ARM's signed."""
        return -128 if self.unit.left is DType.int8 and self.bits == 8 else 0

    @staticmethod
    def vectors(target: Target) -> int:
        return target.registers // 16

    @staticmethod
    def rows(target: Target) -> int:
        """Each vector of a tile takes a register for integer sums and another for floats."""
        return 6 if target.registers == 32 else 4

    def unpacked(self, b: Block, word: Reg) -> Sequence[Reg]:
        """Return the words of bytes that a packed one holds, in the order of their depth."""
        if self.bits == 8:
            return [word]
        return [b.binary("and", x, 0x0F0F0F0F) for x in (word, b.binary("lshr", word, 4))]

    def start(self, lanes: int) -> Reg:
        is_paired = self.unit.intrinsic and self.unit.left is DType.int16
        return constant(0, Type("i16", 2 * lanes) if is_paired else Type("i32", lanes))

    def add(self, b: Block, total: Reg, weights: Reg, activations: Reg) -> Reg:
        w, x = b.reinterpret(weights, "i8"), b.reinterpret(activations, "i8")
        if total.type.element == "i16":
            return b.add(total, b.call(f"llvm.x86.{_PMADDUBSW[w.type.lanes]}", total.type, w, x))
        if self.unit.intrinsic:
            return b.call(self.unit.intrinsic, total.type, total, w, x)
        w = b.convert("sext" if self.least else "zext", w, "i32")
        products = b.mul(w, b.convert("sext", x, "i32"))
        for member in range(4):
            total = b.add(total, b.shuffle(products, products, range(member, w.type.lanes, 4)))
        return total

    def finished(self, b: Block, total: Reg) -> Reg:
        """Return the sums as floats."""
        if total.type.element == "i16":
            pairs = Type("i32", total.type.lanes // 2)
            total = b.call(self.unit.intrinsic, pairs, total, constant(1, total.type))
        return b.convert("sitofp", total, "float")
