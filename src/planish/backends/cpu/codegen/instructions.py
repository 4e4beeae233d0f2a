"""The multiply-add of each matmul unit that works on vectors, and a software model of each."""

from __future__ import annotations

from planish.backends.cpu.codegen import arithmetic
from planish.backends.cpu.codegen.llvm import Block, Reg
from planish.executable.cpu.matmul_units import FMA, MatmulUnit, Shape
from planish.ir.dtypes import DType


def multiply_add(unit: MatmulUnit, b: Block, left: Reg, right: Reg, total: Reg) -> Reg:
    """The operands are whole vectors of any element type, which hold the unit's types."""
    if unit == FMA:
        return b.fma(left, right, total)
    element = f"i{unit.left.bits}"
    if not unit.intrinsic:
        return _modelled(
            unit, b, b.reinterpret(left, element), b.reinterpret(right, element), total
        )
    operands = [
        b.reinterpret(x, "bfloat" if unit.left.is_float else element) for x in (left, right)
    ]
    if unit.left is DType.int16:
        return b.add(total, b.call(unit.intrinsic, total.type, *operands))
    return b.call(unit.intrinsic, total.type, total, *operands)


def _modelled(unit: MatmulUnit, b: Block, left: Reg, right: Reg, total: Reg) -> Reg:
    def widened(x: Reg, dtype: DType, groups: list[int], member: int) -> Reg:
        picked = b.shuffle(x, x, [group * unit.group + member for group in groups])
        if dtype.is_float:
            return arithmetic.widen(b, picked, dtype)
        return arithmetic.cast(b, picked, dtype, DType.int32)

    rows = columns = [*range(total.type.lanes)]
    if unit.shape is Shape.square:
        rows, columns = [0, 0, 1, 1], [0, 1, 0, 1]
    for member in reversed(range(unit.group)):
        x, y = widened(left, unit.left, rows, member), widened(right, unit.right, columns, member)
        total = b.fma(x, y, total) if total.type.is_float else b.add(total, b.mul(x, y))
    return total
