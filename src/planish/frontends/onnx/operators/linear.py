"""Decoders of matmuls and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from planish.frontends.onnx.registry import operator
from planish.frontends.onnx.windows import per_axis, windows_of
from planish.ir import dims
from planish.ops.builder import Tensor
from planish.ops.checks import one_of, require_rank
from planish.ops.core import linear, views
from planish.ops.core.einsum import einsum
from planish.ops.core.elimination import determinant
from planish.ops.nn.activations import activate, swish
from planish.ops.nn.transposed_conv import conv_transpose

operator("MatMul")(linear.matmul)
operator("Det", since=11)(determinant)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require_rank(b, 2, 2)
    if transA and a.rank > 1:
        a = views.transpose(a, [*range(a.rank - 2), -1, -2])
    return linear.gemm(a, views.transpose(b, [1, 0]) if transB else b, c, alpha, beta)


@operator("Conv")
def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any
) -> Tensor:
    return linear.add_bias(linear.conv(x, weight, windows_of(x, weight, **window), group), bias)


@operator("CausalConvWithState", since=27)
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Tensor]:
    one_of("activation", activation, "none", "silu", "swish")
    result, present = linear.causal_conv(x, weight, past, dilation)
    result = linear.add_bias(result, bias)
    return [result if activation == "none" else activate(swish, result), present]


@operator("ConvTranspose")
def transposed_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **window: Any,
) -> Tensor:
    same = auto_pad in ("SAME_UPPER", "SAME_LOWER")
    windows = windows_of(x, weight, auto_pad="VALID" if same else auto_pad, **window)
    rank = len(windows)
    extra = per_axis("output_padding", output_padding, rank, 0)
    wanted = per_axis("output_shape", output_shape[-rank:], rank, 0)
    for axis, (each, count) in enumerate(zip(windows, x.shape[2:], strict=True)):
        if same or output_shape:
            size = wanted[axis] if output_shape else count * each.stride
            surplus = replace(each, before=0, after=-extra[axis]).spread(count) - size
            each = each.padded_by(dims.maximum(surplus, 0), odd_first=auto_pad != "SAME_UPPER")
            if output_shape:  # What the windows do not reach is added at the end.
                each = replace(each, after=surplus - each.before)
        windows[axis] = replace(each, after=each.after - extra[axis])
    return linear.add_bias(conv_transpose(x, weight, windows, group), bias)


@operator("Einsum")
def einstein_sum(first: Tensor, *others: Tensor, equation: str) -> Tensor:
    return einsum(equation, [first, *others])
