"""MXNet's operators. Files spell attributes as text, which arrives parsed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from planish.frontends.dataflow.registry import Registry
from planish.ir.dtypes import DType
from planish.ops.builder import Tensor
from planish.ops.checks import choice
from planish.ops.core.views import reshape

REGISTRY = Registry("mxnet")
operator, family = REGISTRY.operator, REGISTRY.family

Ints: TypeAlias = int | Sequence[int] | None
"""Wherever MXNet takes a tuple, it takes a number too."""

_TYPE_NAMES = (
    "float32 float64 float16 uint8 int32 int8 int64 bool int16 uint16 uint32 uint64 bfloat16"
)
DTYPES = {number: DType[name] for number, name in enumerate(_TYPE_NAMES.split())}


def ints(values: Ints) -> list[int]:
    return [values] if isinstance(values, int) else list(values or ())


def dtype_named(name: str) -> DType:
    return choice("dtype", name, {dtype.name: dtype for dtype in DTYPES.values()})


def never_scalar(x: Tensor) -> Tensor:
    """MXNet's tensors have at least one axis."""
    return x if x.rank else reshape(x, [1])
