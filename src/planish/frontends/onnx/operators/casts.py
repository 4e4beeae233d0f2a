"""Decoders of casts."""

from __future__ import annotations

from planish.frontends.onnx.registry import operator
from planish.frontends.onnx.tensors import dtype_of, element_type_of
from planish.ir.dtypes import DType
from planish.ops.builder import Tensor
from planish.ops.core import elementwise, strings
from planish.ops.quant import rounding


@operator("Cast", strings=True)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if DType.string in (x.dtype, dtype_of(to)):
        return strings.cast(x, dtype_of(to))
    return rounding.convert(x, dtype_of(to), saturate=bool(saturate), rounding=round_mode)


@operator("CastLike", strings=True)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, to=element_type_of(like.dtype), saturate=saturate, round_mode=round_mode)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return elementwise.bitcast(x, dtype_of(to))
