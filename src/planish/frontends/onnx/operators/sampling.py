"""Decoders of GridSample, AffineGrid, DeformConv and Col2Im."""

from __future__ import annotations

from typing import Any

from planish.frontends.onnx.registry import operator
from planish.frontends.onnx.windows import windows_of
from planish.ir.dtypes import DType
from planish.ops.builder import Tensor
from planish.ops.checks import choice
from planish.ops.core import linear
from planish.ops.core.creation import full
from planish.ops.nn import grid_sampling, resize
from planish.ops.nn.transposed_conv import fold_columns

_KERNELS = {"nearest": None, "linear": resize.LINEAR, "cubic": resize.cubic(-0.75)}


@operator("GridSample", since=16)
@operator("GridSample", domain="com.microsoft")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    kernel = choice("mode", mode.removeprefix("bi"), _KERNELS)
    outside = choice("padding_mode", padding_mode, grid_sampling.Outside.__members__)
    return grid_sampling.grid_sample(x, grid, kernel, outside, align_corners=bool(align_corners))


@operator("AffineGrid", since=20)
def affine_grid(theta: Tensor, shape: Tensor, *, align_corners: int = 0) -> Tensor:
    return grid_sampling.affine_grid(
        theta, theta.graph.sizes(shape), align_corners=bool(align_corners)
    )


@operator("DeformConv", since=19)
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **window: Any,
) -> Tensor:
    windows = windows_of(x, weight, **window)
    result = grid_sampling.deform_conv(x, weight, offsets, mask, windows, group, offset_group)
    return linear.add_bias(result, bias)


@operator("Col2Im", since=18)
def col2im(x: Tensor, shape: Tensor, block: Tensor, **window: Any) -> Tensor:
    sizes = x.graph.sizes(shape)
    image = full(x.graph, (1, 1, *sizes), DType.bool, False)
    windows = windows_of(image, kernel_shape=x.graph.ints(block), **window)
    return fold_columns(x, image.shape[2:], windows)
