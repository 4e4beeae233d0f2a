"""DLPack's types, as the C library's code and its header know them."""

from __future__ import annotations

import enum

from planish.ir.dtypes import DType

CPU, PINNED = 1, 3
VERSION = 1 | 1 << 32
IS_PADDED = 1 << 2
"""The flag of a tensor whose elements, though narrower than a byte, each take one."""

_KINDS = {"int": (0, "Int"), "uint": (1, "UInt"), "float": (2, "Float"), "bool": (6, "Bool")}
_FLOATS = {
    DType.bfloat16: 4,
    DType.float8_e4m3fn: 10,
    DType.float8_e4m3fnuz: 11,
    DType.float8_e5m2: 12,
    DType.float8_e5m2fnuz: 13,
    DType.float8_e8m0fnu: 14,
    DType.float6_e2m3fn: 15,
    DType.float6_e3m2fn: 16,
    DType.float4_e2m1fn: 17,
}
CODES = {f"kDL{name}": code for code, name in _KINDS.values()} | {
    f"kDL{dtype.name.capitalize().replace('Bfloat16', 'Bfloat')}": code
    for dtype, code in _FLOATS.items()
}


class Field(enum.IntEnum):
    """The words of a DLTensor."""

    data = 0
    device = 1
    rank_and_type = 2
    shape = 3
    strides = 4
    byte_offset = 5


MANAGED_WORDS = 4 + len(Field)
"""A DLManagedTensorVersioned is a version, a context, a deleter and flags, and then a DLTensor."""


def data_type(dtype: DType) -> int:
    """Return a DLDataType's 32 bits: its code, its bits, and one lane."""
    code = _FLOATS.get(dtype) or _KINDS[dtype.kind][0]
    return code | (8 if dtype is DType.bool else dtype.bits) << 8 | 1 << 16
