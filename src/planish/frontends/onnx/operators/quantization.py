"""Decoders of quantisation, and of quantised matmuls and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from planish.errors import ModelError
from planish.frontends.onnx.registry import operator
from planish.frontends.onnx.tensors import FLOAT, dtype_of
from planish.frontends.onnx.windows import windows_of
from planish.ir.dtypes import DType
from planish.ops.builder import Tensor
from planish.ops.core import linear
from planish.ops.core.views import unsqueeze
from planish.ops.quant import gguf, integer_matmul, quantization
from planish.ops.quant.integer_matmul import Codes, requantize
from planish.ops.quant.quantization import spread

operator("DynamicQuantizeLinear", since=11)(quantization.quantize_dynamically)


@operator("QuantizeLinear", since=10)
@operator("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    return quantization.quantize(
        x,
        scale,
        zero,
        dtype_of(output_dtype) if output_dtype else zero.dtype if zero else DType.uint8,
        axis=axis,
        block_size=block_size,
        saturate=bool(saturate),
        precision=dtype_of(precision) if precision else None,
    )


@operator("DequantizeLinear", since=10)
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else None
    return quantization.dequantize(x, scale, zero, axis=axis, block_size=block_size, dtype=dtype)


@operator("DequantizePacked", since=29)
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = FLOAT
) -> Tensor:
    if not format.startswith("gguf:"):
        raise ModelError(f"format {format!r} is not supported")
    return gguf.dequantize(x, format.removeprefix("gguf:"), shape, dtype_of(output_dtype))


def _per_row(parameter: Tensor) -> Tensor:
    """A vector beside a left operand has an element for each row."""
    return unsqueeze(parameter, [1]) if parameter.rank == 1 and parameter.size != 1 else parameter


@operator("MatMulInteger", since=10)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return integer_matmul.matmul(Codes(a, a_zero and _per_row(a_zero)), Codes(b, b_zero))


@operator("QLinearMatMul", since=10)
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    if a.dtype.is_float or b.dtype.is_float:
        left = quantization.to_steps(a, _per_row(a_zero), DType.float32)
        sums = linear.matmul(left, quantization.to_steps(b, b_zero, DType.float32))
    else:
        sums = matmul_integer(a, b, a_zero, b_zero)
    return requantize(sums, [_per_row(a_scale), b_scale], _per_row(scale), _per_row(zero))


@operator("ConvInteger", since=10)
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    **window: Any,
) -> Tensor:
    image = Codes(x, x_zero and spread(x_zero, x.shape, 1))
    filters = Codes(weight, weight_zero and spread(weight_zero, weight.shape, 0))
    return integer_matmul.conv(image, filters, windows_of(x, weight, **window), group)


@operator("QLinearConv", since=10)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    sums = linear.add_bias(conv_integer(x, weight, x_zero, weight_zero, **window), bias)
    return requantize(sums, [x_scale, spread(weight_scale, sums.shape, 1)], scale, zero)
