"""The instructions that CPUs multiply matrices with, as data.

x86's `pmaddubsw` is not among them: it saturates.
"""

from __future__ import annotations

import enum
from collections.abc import Collection
from typing import NamedTuple

from planish.ir.dtypes import DType


class Shape(enum.Enum):
    """What one instruction adds to."""

    vector = enum.auto()
    """A vector of sums. Each lane takes the dot product of 32 bits of each operand."""
    square = enum.auto()
    """2x2 sums in one vector. Each takes the dot product of 64 bits of each operand."""
    tile = enum.auto()
    """An AMX tile of 16x16 sums. Each takes 16 steps, laid out as for `vector`."""


class MatmulUnit(NamedTuple):
    name: str
    left: DType
    right: DType
    """The types that the operands are stored in."""
    shape: Shape = Shape.vector
    intrinsic: str = ""
    """LLVM's name for it. Without one, a software model does the same in plain arithmetic."""

    @property
    def group(self) -> int:
        """How many elements of a row or a column make one step of depth."""
        return (8 if self.shape is Shape.square else 4) // self.left.itemsize

    @property
    def modelled(self) -> MatmulUnit:
        return self._replace(intrinsic="")


FMA = MatmulUnit("FMA", DType.float32, DType.float32)
"""It serves integers where nothing is faster, and is exact while a sum stays under 2**24."""
LONGEST_FLOAT_SUM = 256

_BF16, _S8 = (DType.bfloat16, DType.bfloat16), (DType.int8, DType.int8)
_U8, _S16 = (DType.uint8, DType.int8), (DType.int16, DType.int8)
_UNITS = [
    # The feature, the bytes of a vector, and the unit. The faster ones come first.
    ("amx-bf16", 64, "AMX-BF16", _BF16, Shape.tile, "x86.tdpbf16ps"),
    ("amx-int8", 64, "AMX-INT8", _U8, Shape.tile, "x86.tdpbusd"),
    ("avx512bf16", 64, "AVX512-BF16", _BF16, Shape.vector, "x86.avx512bf16.dpbf16ps.512"),
    ("avx512vnni", 64, "AVX512-VNNI", _U8, Shape.vector, "x86.avx512.vpdpbusd.512"),
    ("avx512bw", 64, "PMADDWD", _S16, Shape.vector, "x86.avx512.pmaddw.d.512"),
    ("avxvnni", 32, "AVX-VNNI", _U8, Shape.vector, "x86.avx512.vpdpbusd.256"),
    ("avx2", 32, "PMADDWD", _S16, Shape.vector, "x86.avx2.pmadd.wd"),
    # SSE2 has the instruction too, but is slow to widen the right operand.
    ("sse4.1", 16, "PMADDWD", _S16, Shape.vector, "x86.sse2.pmadd.wd"),
    ("bf16", 16, "BFMMLA", _BF16, Shape.square, "aarch64.neon.bfmmla"),
    ("bf16", 16, "BFDOT", _BF16, Shape.vector, "aarch64.neon.bfdot.v4f32.v8bf16"),
    ("i8mm", 16, "SMMLA", _S8, Shape.square, "aarch64.neon.smmla.v4i32.v16i8"),
    ("dotprod", 16, "SDOT", _S8, Shape.vector, "aarch64.neon.sdot.v4i32.v16i8"),
]


def units_of(features: Collection[str], vector_bytes: int) -> tuple[MatmulUnit, ...]:
    """Return what a processor has besides FMA, the fastest first."""
    return tuple(
        MatmulUnit(name, *types, shape, f"llvm.{intrinsic}")
        for feature, width, name, types, shape, intrinsic in _UNITS
        if feature in features and width == vector_bytes
    )
