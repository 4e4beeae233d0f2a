"""Matmuls, convolutions, pools and resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from planish.errors import ModelError
from planish.frontends.dataflow.extremes import without_nan
from planish.frontends.mxnet.registry import Ints, ints, never_scalar, operator
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice, one_of, require_rank, same_shape, same_size
from planish.ops.core import creation, elementwise, linear, padding, reduction, views
from planish.ops.core.linear import Window
from planish.ops.nn import pooling, resize
from planish.ops.nn.resize import Alignment
from planish.ops.nn.transposed_conv import conv_transpose

_CHANNEL_AXES = {None: 1, "NCW": 1, "NCHW": 1, "NCDHW": 1, "NWC": -1, "NHWC": -1, "NDHWC": -1}


@operator("FullyConnected")
def fully_connected(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    num_hidden: int,
    no_bias: bool = False,
    flatten: bool = True,
) -> Tensor:
    same_size(x.graph, weight.shape[0], num_hidden, "the count of the weight's rows and num_hidden")
    x = views.flatten(x, 1) if flatten and x.rank != 2 else x
    return linear.gemm(x, views.transpose(weight, [1, 0]), None if no_bias else bias)


@operator("dot")
def dot(
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: str | None = None,
) -> Tensor:
    """Sums over the last axis of `a` and the first of `b`, or if transposed over the other end."""
    one_of("forward_stype", forward_stype, None, "default")
    a, b = views.move_axis(a, 0 if transpose_a else -1, -1), views.move_axis(b, -transpose_b, 0)
    result = linear.matmul(a, views.flatten(b, 1))
    return never_scalar(views.reshape(result, a.shape[:-1] + b.shape[1:]))


@operator("batch_dot")
def batch_dot(
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: str | None = None,
) -> Tensor:
    one_of("forward_stype", forward_stype, None, "default")
    a, b = views.move_axis(a, -1 - transpose_a, -1), views.move_axis(b, -1 - transpose_b, -1)
    return linear.matmul(a, b)


@operator("_linalg_gemm2", "linalg_gemm2")
def gemm2(
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1,
    axis: int = -2,
) -> Tensor:
    one_of("axis", axis, -2, a.rank - 2)
    result = batch_dot(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    return result if alpha == 1 else elementwise.pointwise(lambda x: x * alpha, result)


def _windows(
    x: Tensor, *, kernel: Ints, stride: Ints = None, dilate: Ints = None, pad: Ints = None
) -> list[Window]:
    require_rank(x, 3)
    rank = x.rank - 2
    given = [
        ints(kernel),
        ints(stride) or [1] * rank,
        ints(dilate) or [1] * rank,
        ints(pad) or [0] * rank,
    ]
    if any(len(each) != rank for each in given) or min(given[0]) < 1 or min(given[-1]) < 0:
        raise ModelError(f"the kernel, stride, dilate and pad {given} do not suit {list(x.shape)}")
    return [
        Window(size, step, gap, edge, edge) for size, step, gap, edge in zip(*given, strict=True)
    ]


@operator("Convolution", "Convolution_v1")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    num_filter: int,
    num_group: int = 1,
    no_bias: bool = False,
    layout: str | None = None,
    **sliding: Ints,
) -> Tensor:
    channels = choice("layout", layout, _CHANNEL_AXES)
    x, weight = views.move_axis(x, channels, 1), views.move_axis(weight, channels, 1)
    windows = _windows(x, **sliding)
    stated = [num_filter, *weight.shape[1:2], *(window.size for window in windows)]
    same_shape(x.graph, weight.shape, stated, "the stored and stated shapes of the weight")
    y = linear.conv(x, weight, windows, num_group)
    return views.move_axis(linear.add_bias(y, None if no_bias else bias), 1, channels)


@operator("Deconvolution")
def deconvolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    num_filter: int,
    num_group: int = 1,
    no_bias: bool = True,
    layout: str | None = None,
    adj: Ints = None,
    target_shape: Ints = None,
    **sliding: Ints,
) -> Tensor:
    one_of("layout", layout, None, "NCW", "NCHW", "NCDHW")
    windows = _windows(x, **sliding)
    stated = [dims.floordiv(num_filter, num_group), *(window.size for window in windows)]
    same_shape(x.graph, weight.shape[1:], stated, "the stored and stated shapes of the weight")
    if any(targets := ints(target_shape)):
        windows = [
            w.padded_by(w.spread(count) + w.before + w.after - target, odd_first=True)
            for w, count, target in zip(windows, x.shape[2:], targets, strict=True)
        ]
    elif extras := ints(adj):
        windows = [replace(w, after=w.after - n) for w, n in zip(windows, extras, strict=True)]
    return linear.add_bias(conv_transpose(x, weight, windows, num_group), None if no_bias else bias)


@operator("Pooling")
def pool(
    x: Tensor,
    *,
    kernel: Ints = None,
    stride: Ints = None,
    pad: Ints = None,
    pool_type: str = "max",
    global_pool: bool = False,
    pooling_convention: str = "valid",
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: str | None = None,
) -> Tensor:
    one_of("pool_type", pool_type, "max", "avg", "sum", "lp")
    channels = choice("layout", layout, _CHANNEL_AXES)
    x, op = views.move_axis(x, channels, 1), Op.max if pool_type == "max" else Op.add
    x = without_nan(op, x) if op is Op.max else x
    if global_pool and pool_type != "lp":
        axes = range(2, x.rank)
        y = reduction.mean(x, axes) if pool_type == "avg" else reduction.reduce(op, x, axes)
        return views.move_axis(y, 1, channels)
    if global_pool:
        windows = [*map(Window, x.shape[2:])]
    else:
        one_of("pooling_convention", pooling_convention, "valid", "full")
        windows = _windows(x, kernel=kernel, stride=stride, pad=pad)
        windows = [replace(w, overhang=pooling_convention == "full") for w in windows]
    counts_padding = count_include_pad is None or bool(count_include_pad)
    empty: float = 0
    if pool_type == "avg":
        y = pooling.average_pool(x, windows, count_padding=counts_padding)
        empty = 0 if counts_padding else math.nan
    elif pool_type == "lp":
        y = _lp_pool(x, windows, p_value)
    else:
        y = pooling.pool(op, x, windows)
        empty = creation.finite_limits(x.dtype)[0] if op is Op.max else 0
    return views.move_axis(_with_last_window(y, x, windows, empty), 1, channels)


def _lp_pool(x: Tensor, windows: Sequence[Window], p: int | None) -> Tensor:
    """Unlike a norm, it keeps the signs of odd powers."""
    one_of("p_value", p, 1, 2, 3)
    if p == 2:
        return pooling.lp_pool(x, windows, p)
    if p == 1:
        return pooling.pool(Op.add, x, windows)
    total = pooling.pool(Op.add, x, windows, before=lambda a: a * a * a, dtype=x.dtype.compute)

    def cube_root(a: expr.Expr) -> expr.Expr:
        root = expr.apply(Op.pow, abs(a), 1 / 3)
        return expr.select(a < 0, -root, root)

    return elementwise.pointwise(cube_root, total, dtype=x.dtype)


def _with_last_window(y: Tensor, x: Tensor, windows: Sequence[Window], empty: float) -> Tensor:
    """The "full" convention keeps even a last window that starts past the data."""
    missing: dict[int, tuple[Dim, Dim]] = {}
    for axis, w in enumerate(windows, 2):
        if w.overhang and not dims.at_most(w.after + w.stride, w.size):
            every = replace(w, after=w.after + w.stride - 1, overhang=False)
            missing[axis] = 0, every.count(x.graph, x.shape[axis]) - y.shape[axis]
    return padding.pad(y, missing, fill=empty) if missing else y


@operator("_contrib_AdaptiveAvgPooling2D")
def adaptive_pool(x: Tensor, *, output_size: Ints = None) -> Tensor:
    sizes = ints(output_size) or [1]
    return pooling.adaptive_average_pool(x, sizes * 2 if len(sizes) == 1 else sizes)


@operator("UpSampling")
def upsample(
    *inputs: Tensor,
    scale: int,
    sample_type: str,
    num_filter: int = 0,
    multi_input_mode: str = "concat",
) -> Tensor:
    one_of("sample_type", sample_type, "nearest", "bilinear")
    one_of("multi_input_mode", multi_input_mode, "concat", "sum")
    if sample_type == "bilinear":
        x, weight = inputs
        window = Window(2 * scale - scale % 2, scale, before=scale // 2, after=scale // 2)
        return conv_transpose(x, weight, [window] * 2, x.graph.static(weight.shape[0]))
    sizes = [size * scale for size in inputs[0].shape[2:]]
    parts = [
        resize.nearest(x, _scalings(x, sizes, Alignment.asymmetric), resize.Rounding.floor)
        for x in inputs
    ]
    return (
        views.concat(parts, 1)
        if multi_input_mode == "concat"
        else elementwise.combine(Op.add, parts)
    )


def _scalings(x: Tensor, sizes: Sequence[Dim], alignment: Alignment) -> dict[int, resize.Scaling]:
    require_rank(x, 4, 4)
    return {
        axis: replace(resize.to_size(x.graph, x.shape[axis], size), alignment=alignment)
        for axis, size in enumerate(sizes, 2)
    }


@operator("_contrib_BilinearResize2D")
def bilinear_resize(
    x: Tensor,
    like: Tensor | None = None,
    *,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: str = "size",
    align_corners: bool = True,
) -> Tensor:
    one_of("mode", mode, "size", "like")
    if (scale_height is None) != (scale_width is None):
        raise ModelError("scale_height and scale_width must be given together")
    given = zip(x.shape[2:], (height, width), (scale_height, scale_width), strict=True)
    sizes = [
        size
        if scale is None
        else resize.by_scale(x.graph, old, expr.const(scale, DType.float32)).new
        for old, size, scale in given
    ]
    alignment = Alignment.align_corners if align_corners else Alignment.half_pixel
    scalings = _scalings(x, sizes if like is None else like.shape[2:], alignment)
    return resize.interpolate(x, scalings, resize.LINEAR)
