"""Element types."""

from __future__ import annotations

import enum
from functools import cached_property
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


class DType(enum.Enum):
    """How an element is stored. A type narrower than a byte takes a whole one."""

    bool = ("bool", "bool", 1)
    int2 = ("int2", "int", 2)
    int4 = ("int4", "int", 4)
    int8 = ("int8", "int", 8)
    int16 = ("int16", "int", 16)
    int32 = ("int32", "int", 32)
    int64 = ("int64", "int", 64)
    uint2 = ("uint2", "uint", 2)
    uint4 = ("uint4", "uint", 4)
    uint8 = ("uint8", "uint", 8)
    uint16 = ("uint16", "uint", 16)
    uint32 = ("uint32", "uint", 32)
    uint64 = ("uint64", "uint", 64)
    float4_e2m1fn = ("float4_e2m1fn", "float", 4)
    float6_e2m3fn = ("float6_e2m3fn", "float", 6)
    float6_e3m2fn = ("float6_e3m2fn", "float", 6)
    float8_e4m3fn = ("float8_e4m3fn", "float", 8)
    float8_e4m3fnuz = ("float8_e4m3fnuz", "float", 8)
    float8_e5m2 = ("float8_e5m2", "float", 8)
    float8_e5m2fnuz = ("float8_e5m2fnuz", "float", 8)
    float8_e8m0fnu = ("float8_e8m0fnu", "float", 8)
    bfloat16 = ("bfloat16", "float", 16)
    float16 = ("float16", "float", 16)
    float32 = ("float32", "float", 32)
    float64 = ("float64", "float", 64)
    string = ("object", "string", 64)

    def __init__(self, numpy_name: str, kind: str, bits: int) -> None:
        self.numpy_name = numpy_name
        self.kind = kind
        self.bits = bits
        self.itemsize = -(-bits // 8)
        self.is_float = kind == "float"
        self.is_integer = kind in ("int", "uint")

    # Enum's own hash is written in Python, and types are hashed with every expression.
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    @cached_property
    def compute(self) -> DType:
        """The type of an element once it is loaded: narrow types widen exactly."""
        if self.is_float and self.bits < 32:
            return DType.float32
        if self.is_integer and self.bits < 8:
            return DType[f"{self.kind}8"]
        return self

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.numpy_name in np.sctypeDict:
            return np.dtype(self.numpy_name)
        import ml_dtypes  # Slow to import, and most models never need it.

        scalar_type: type[np.generic] = getattr(ml_dtypes, self.numpy_name)
        return np.dtype(scalar_type)

    @cached_property
    def info(self) -> Any:
        """NumPy's `finfo` of a float type, or its `iinfo` of an integer one."""
        library: Any = np
        if self.numpy.type.__module__ != "numpy":
            import ml_dtypes as library
        return (library.finfo if self.is_float else library.iinfo)(self.numpy)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    @staticmethod
    def of(dtype: np.dtype[Any]) -> DType:
        """Return the type that matches NumPy's; raise KeyError if there is none."""
        return DType.string if dtype.kind in "OUST" else DType[dtype.name]


FLOAT8 = (DType.float8_e4m3fn, DType.float8_e4m3fnuz, DType.float8_e5m2, DType.float8_e5m2fnuz)
"""Those that values are quantised to. float16 holds each of them exactly."""


class Container(enum.StrEnum):
    """What may hold tensors: a list, something that may be None, or a dict."""

    sequence = enum.auto()
    optional = enum.auto()
    integer_map = enum.auto()
    string_map = enum.auto()
