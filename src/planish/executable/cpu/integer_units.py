"""The ways in which processors multiply 8-bit codes exactly.

x86's `pmaddubsw` is not among them: it saturates.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from planish.ir.dtypes import DType


class IntegerUnits(NamedTuple):
    """An instruction that adds to each 32-bit lane the products of a few neighbouring codes."""

    left: DType
    right: DType
    """The types that the operands are stored in."""
    intrinsic: str = ""
    """If none is named, plain arithmetic does the same."""

    @property
    def group(self) -> int:
        """How many codes a lane takes at once."""
        return 4 // self.left.itemsize


FLOATS = IntegerUnits(DType.float32, DType.float32)
"""Where nothing beats the float units. They are exact for as long as a sum stays under 2**24."""
LONGEST_FLOAT_SUM = 256


def best_units(features: Collection[str], vector_bytes: int) -> IntegerUnits:
    if "dotprod" in features:
        return IntegerUnits(DType.int8, DType.int8, "llvm.aarch64.neon.sdot.v4i32.v16i8")
    if ("avx512vnni" if vector_bytes == 64 else "avxvnni") in features:
        return IntegerUnits(DType.uint8, DType.int8, f"llvm.x86.avx512.vpdpbusd.{vector_bytes * 8}")
    feature, name = _PAIRS[vector_bytes]
    return IntegerUnits(DType.int16, DType.int8, name) if feature in features else FLOATS


_PAIRS = {
    16: ("sse4.1", "llvm.x86.sse2.pmadd.wd"),
    32: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    64: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}
"""SSE2 has the instruction too, but is slow to widen the right operand."""
