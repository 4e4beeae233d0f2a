"""Looks up floats in a table of sixteen that stays in registers, as NF4 needs."""

from __future__ import annotations

from planish.backends.cpu.codegen.llvm import Block, Reg, Type
from planish.executable.cpu.target import Target

TABLE_SIZE = 16
_X86 = {16: ("avx512f", "avx512.permvar.sf.512"), 8: ("avx2", "avx2.permps")}


def can_permute(target: Target) -> bool:
    if target.lanes() in _X86:
        return target.has(_X86[target.lanes()][0])
    return not target.triple.startswith("x86_64")


def look_up(b: Block, table: list[Reg], codes: Reg) -> Reg:
    """`table` is cut into vectors. Only the low four bits of a code count."""
    floats = table[0].type
    if floats.lanes not in _X86:
        return _by_bytes(b, table, codes)
    found = [b.call(f"llvm.x86.{_X86[floats.lanes][1]}", floats, part, codes) for part in table]
    if len(found) == 1:
        return found[0]
    is_upper = b.compare("slt", b.binary("shl", codes, 28), 0)
    return b.select(is_upper, found[1], found[0])


def _by_bytes(b: Block, table: list[Reg], codes: Reg) -> Reg:
    """NEON picks bytes, so each lane asks for the four of its float."""
    octets = Type("i8", 16)
    picks = b.add(b.mul(b.binary("and", codes, TABLE_SIZE - 1), 0x04040404), 0x03020100)
    arguments = (b.reinterpret(x, "i8") for x in (*table, picks))
    found = b.call("llvm.aarch64.neon.tbl4.v16i8", octets, *arguments)
    return b.reinterpret(found, "float")
