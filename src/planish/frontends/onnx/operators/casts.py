"""Conversions between element types."""

from __future__ import annotations

from planish.frontends.onnx.registry import operator
from planish.frontends.onnx.tensors import dtype_of
from planish.ops import elementwise
from planish.ops.builder import Tensor


@operator("Cast", since=6)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return elementwise.cast(x, dtype_of(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return elementwise.cast(x, like.dtype)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return elementwise.bitcast(x, dtype_of(to))
