"""Arithmetic on counts that reads the same for Python's ints and for values in generated code."""

from __future__ import annotations

from typing import TypeAlias

from planish.backends.cpu.codegen.llvm import I64, Block, Reg, constant


class Runtime:
    """A count that is not known until a call. A comparison gives 0 or 1."""

    def __init__(self, block: Block, reg: Reg) -> None:
        self.block, self.reg = block, reg

    def _new(self, reg: Reg) -> Runtime:
        return Runtime(self.block, self.block.convert("zext", reg, "i64"))

    def _binary(self, opcode: str, a: Int, b: Int) -> Runtime:
        if opcode in ("udiv", "urem"):
            b = most(b, 1)  # The result goes unused if a size is zero, but must not trap.
        return self._new(self.block.binary(opcode, reg_of(a), reg_of(b)))

    def __add__(self, other: Int) -> Runtime:
        return self._binary("add", self, other)

    def __sub__(self, other: Int) -> Runtime:
        return self._binary("sub", self, other)

    def __rsub__(self, other: Int) -> Runtime:
        return self._binary("sub", other, self)

    def __mul__(self, other: Int) -> Runtime:
        return self._binary("mul", self, other)

    def __floordiv__(self, other: Int) -> Runtime:
        return self._binary("udiv", self, other)

    def __rfloordiv__(self, other: Int) -> Runtime:
        return self._binary("udiv", other, self)

    def __mod__(self, other: Int) -> Runtime:
        return self._binary("urem", self, other)

    def __rmod__(self, other: Int) -> Runtime:
        return self._binary("urem", other, self)

    def __and__(self, other: Int) -> Runtime:
        return self._binary("and", self, other)

    def __or__(self, other: Int) -> Runtime:
        return self._binary("or", self, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __lt__(self, other: Int) -> Runtime:
        return self._new(self.block.compare("slt", self.reg, reg_of(other)))

    def __le__(self, other: Int) -> Runtime:
        return self._new(self.block.compare("sle", self.reg, reg_of(other)))

    def __gt__(self, other: Int) -> Runtime:
        return self._new(self.block.compare("sgt", self.reg, reg_of(other)))

    def __ge__(self, other: Int) -> Runtime:
        return self._new(self.block.compare("sge", self.reg, reg_of(other)))

    def __bool__(self) -> bool:
        raise TypeError("a count has no truth value until run time: use `where`")


Int: TypeAlias = int | Runtime


def reg_of(x: Int) -> Reg:
    return x.reg if isinstance(x, Runtime) else constant(x, I64)


def where(condition: Int, a: Int, b: Int) -> Int:
    if not isinstance(condition, Runtime):
        return a if condition else b
    block = condition.block
    return Runtime(block, block.select(block.compare("ne", condition.reg, 0), reg_of(a), reg_of(b)))


def least(a: Int, b: Int) -> Int:
    return where(a < b, a, b)


def most(a: Int, b: Int) -> Int:
    return where(a > b, a, b)


def ceil(a: Int, b: Int) -> Int:
    """Divide, rounding up."""
    return (a + b - 1) // most(b, 1) if isinstance(b, int) else (a + b - 1) // b


def round_up(a: Int, b: Int) -> Int:
    return ceil(a, b) * b
