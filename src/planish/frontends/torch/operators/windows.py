"""Convolutions, pools and resampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from planish.errors import ModelError
from planish.frontends.torch.registry import Call, reads
from planish.ir.dims import Dim
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice
from planish.ops.core import linear, views
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.linear import Window
from planish.ops.nn import grid_sampling, pooling, resize
from planish.ops.nn.transposed_conv import conv_transpose


def _each(rank: int, values: Any) -> list[Any]:
    """One value may stand for all the axes."""
    given = list(values) if isinstance(values, Sequence) else [values]
    return given * rank if len(given) == 1 else given


def windows_of(
    call: Call, rank: int, sizes: Any, strides: Any, pads: Any, dilations: Any, overhang: bool
) -> list[Window]:
    settings = (_each(rank, each) for each in (sizes, strides or sizes, dilations, pads))
    return [
        Window(size, call.graph.static(stride), call.graph.static(dilation), pad, pad, overhang)
        for size, stride, dilation, pad in zip(*settings, strict=True)
    ]


@reads("convolution")
def convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[Dim],
    pads: Sequence[Dim],
    dilations: Sequence[Dim],
    transposed: bool,
    output_pads: Sequence[Dim],
    groups: Dim,
) -> Tensor:
    rank, groups = weight.rank - 2, call.graph.static(groups)
    windows = windows_of(call, rank, weight.shape[2:], strides, pads, dilations, overhang=False)
    if transposed:
        pairs = zip(windows, _each(rank, output_pads), strict=True)
        windows = [replace(window, after=window.after - extra) for window, extra in pairs]
    result = (conv_transpose if transposed else linear.conv)(x, weight, windows, groups)
    return linear.add_bias(result, bias and cast(bias, result.dtype))


def _max_pool(
    call: Call,
    rank: int,
    x: Tensor,
    sizes: Sequence[int],
    strides: Sequence[int] = (),
    pads: Any = 0,
    dilations: Any = 1,
    ceil_mode: bool = False,
) -> list[Tensor]:
    windows = windows_of(call, rank, sizes, strides, pads, dilations, ceil_mode)
    largest = pooling.pool(Op.max, x, windows)
    return [largest, pooling.max_pool_indices(x, largest, windows)]


def _average_pool(
    call: Call,
    rank: int,
    x: Tensor,
    sizes: Sequence[int],
    strides: Sequence[int] = (),
    pads: Any = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    windows = windows_of(call, rank, sizes, strides, pads, 1, ceil_mode)
    if divisor is None:
        return pooling.average_pool(x, windows, count_padding=count_padding)
    total = pooling.pool(Op.add, x, windows, dtype=x.dtype.compute)
    return pointwise(lambda a: a / divisor, total, dtype=x.dtype)


def _adaptive_average_pool(_: Call, rank: int, x: Tensor, sizes: Sequence[Dim]) -> Tensor:
    return pooling.adaptive_average_pool(x, _each(rank, sizes))


def _adaptive_max_pool(_: Call, rank: int, x: Tensor, sizes: Sequence[Dim]) -> Sequence[Tensor]:
    return pooling.adaptive_max_pool(x, _each(rank, sizes))


def _batched(pool: Callable[..., Any], rank: int, call: Call, x: Tensor, *rest: Any) -> Any:
    """A pool's input may lack the axis of the batch."""
    if x.rank == rank + 2:
        return pool(call, rank, x, *rest)
    result = pool(call, rank, views.unsqueeze(x, [0]), *rest)
    if isinstance(result, Tensor):
        return views.squeeze(result, [0])
    return [views.squeeze(each, [0]) for each in result]


for _rank in (2, 3):
    reads(f"max_pool{_rank}d_with_indices")(partial(_batched, _max_pool, _rank))
    reads(f"avg_pool{_rank}d")(partial(_batched, _average_pool, _rank))
    reads(f"_adaptive_avg_pool{_rank}d")(partial(_batched, _adaptive_average_pool, _rank))
    reads(f"adaptive_max_pool{_rank}d")(partial(_batched, _adaptive_max_pool, _rank))


def _antialiased(
    kernel: resize.Filter,
    call: Call,
    x: Tensor,
    sizes: Sequence[Dim],
    align_corners: bool,
    *scales: float | None,
) -> Tensor:
    if align_corners or not x.dtype.is_float:
        raise ModelError("align_corners and integers are not supported")
    pairs = enumerate(sizes, 2)
    scalings = {axis: resize.to_size(call.graph, x.shape[axis], size) for axis, size in pairs}
    for axis, scale in enumerate(scales, 2):
        if scale:
            up, down = Fraction(scale).limit_denominator(resize.FIXED_POINT_ONE).as_integer_ratio()
            scalings[axis] = replace(scalings[axis], up=up, down=down)
    return resize.interpolate(x, scalings, kernel, antialias=True, exclude_outside=True)


reads("_upsample_bilinear2d_aa.default")(partial(_antialiased, resize.LINEAR))
reads("_upsample_bicubic2d_aa.default")(partial(_antialiased, resize.cubic(-0.5)))


@reads("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(
    _: Call, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    kernels = {0: resize.LINEAR, 1: None, 2: resize.cubic(-0.75)}
    outside = choice("padding_mode", padding, dict(enumerate(grid_sampling.Outside)))
    kernel = choice("interpolation_mode", mode, kernels)
    return grid_sampling.grid_sample(x, grid, kernel, outside, align_corners=align_corners)
