"""Matmuls, convolutions, pools and normalisations. The builders take channels first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from planish.errors import ModelError
from planish.frontends.dataflow.extremes import without_nan
from planish.frontends.tensorflow.registry import family, operator
from planish.frontends.tensorflow.tensors import dtype_named
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import as_shape, choice, one_of, require_rank, same_shape, same_size
from planish.ops.core import linear, views
from planish.ops.core.einsum import einsum
from planish.ops.core.elementwise import apply, cast, pointwise
from planish.ops.core.linear import Window
from planish.ops.nn import normalization, pooling
from planish.ops.nn.transposed_conv import conv_transpose

_CHANNEL_AXES = {"NHWC": -1, "NDHWC": -1, "NCHW": 1, "NCDHW": 1}


@dataclass(frozen=True)
class Layout:
    channels: int

    @staticmethod
    def named(data_format: str) -> Layout:
        return Layout(choice("data_format", data_format, _CHANNEL_AXES))

    def enter(self, x: Tensor) -> Tensor:
        return views.move_axis(x, self.channels, 1)

    def leave(self, x: Tensor) -> Tensor:
        return views.move_axis(x, 1, self.channels)

    def spatial(self, name: str, values: Sequence[int], rank: int, rest: int = 1) -> Sequence[int]:
        """Return the spatial part of an attribute that has a value for every axis."""
        if len(values) != rank or not values[0] == values[self.channels] == rest:
            raise ModelError(
                f"{name} {list(values)} is not supported: it must have {rank} values, "
                f"with {rest} for the batch and for the channels"
            )
        return values[2:] if self.channels == 1 else values[1:-1]

    def windows(
        self,
        lengths: Sequence[Dim],
        taps: Sequence[Dim],
        *,
        strides: Sequence[int],
        padding: str,
        dilations: Sequence[int] = (),
        explicit_paddings: Sequence[int] = (),
    ) -> list[Window]:
        rank = len(lengths) + 2
        one_of("padding", padding, "SAME", "VALID", "EXPLICIT")
        if any(isinstance(size, int) and size < 1 for size in taps):
            raise ModelError(f"a window of {list(taps)} is empty")
        steps = self.spatial("strides", strides, rank)
        gaps = self.spatial("dilations", dilations or [1] * rank, rank)
        windows = [Window(*each) for each in zip(taps, steps, gaps, strict=True)]
        if padding == "SAME":
            return [w.covering(n, odd_first=False) for w, n in zip(windows, lengths, strict=True)]
        if padding == "VALID":
            return windows
        if min(explicit_paddings, default=0) < 0:
            raise ModelError(f"explicit_paddings {list(explicit_paddings)} cannot be negative")
        ends = [self.spatial("explicit_paddings", explicit_paddings[k::2], rank, 0) for k in (0, 1)]
        return [replace(w, before=a, after=b) for w, a, b in zip(windows, *ends, strict=True)]


def _swapped(x: Tensor, swap: bool) -> Tensor:
    require_rank(x, 2)
    return views.move_axis(x, -1, -2) if swap else x


@operator("MatMul")
def matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return linear.matmul(_swapped(a, transpose_a), _swapped(b, transpose_b))


@operator("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    a: Tensor, b: Tensor, *, adj_x: bool = False, adj_y: bool = False, Tout: str | None = None
) -> Tensor:
    if Tout is not None:
        a, b = cast(a, dtype_named(Tout)), cast(b, dtype_named(Tout))
    return matmul(a, b, transpose_a=adj_x, transpose_b=adj_y)


@operator("Einsum")
def einsum_(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, operands)


@operator("BiasAdd", "BiasAddV1")
def bias_add(x: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Tensor:
    if Layout.named(data_format).channels == 1:
        return linear.add_bias(x, bias)
    same_shape(x.graph, bias.shape, x.shape[-1:], "the channels of a bias and of its data")
    return apply(Op.add, x, bias)


def _filters_first(weight: Tensor) -> Tensor:
    """From [*window, channels, filters] to [filters, channels, *window]."""
    require_rank(weight, 3)
    return views.transpose(weight, [-1, -2, *range(weight.rank - 2)])


def _groups(channels: Dim, weight: Tensor) -> int:
    graph, depth = weight.graph, weight.shape[1]
    if graph.decide(expr.equal(channels, depth), likely=True) is not False:
        return 1
    return graph.static(dims.floordiv(channels, depth))


@operator("Conv2D", "Conv3D")
def conv(x: Tensor, weight: Tensor, *, data_format: str = "NHWC", **sliding: Any) -> Tensor:
    layout = Layout.named(data_format)
    x, weight = layout.enter(x), _filters_first(weight)
    windows = layout.windows(x.shape[2:], weight.shape[2:], **sliding)
    return layout.leave(linear.conv(x, weight, windows, _groups(x.shape[1], weight)))


@operator("DepthwiseConv2dNative")
def depthwise_conv(
    x: Tensor, weight: Tensor, *, data_format: str = "NHWC", **sliding: Any
) -> Tensor:
    require_rank(weight, 4, 4)
    *taps, channels, multiplier = weight.shape
    layout = Layout.named(data_format)
    same_size(x.graph, x.shape[layout.channels], channels, "the channels of input and weights")
    weight = views.reshape(weight, [*taps, 1, channels * multiplier])
    x = layout.enter(x)
    windows = layout.windows(x.shape[2:], taps, **sliding)
    return layout.leave(linear.conv(x, _filters_first(weight), windows, x.graph.static(channels)))


@operator("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def transposed_conv(
    shape: Tensor, weight: Tensor, x: Tensor, *, data_format: str = "NHWC", **sliding: Any
) -> Tensor:
    """The attributes are those of the convolution that takes a tensor of `shape` to `x`."""
    graph, layout = x.graph, Layout.named(data_format)
    x, weight, sizes = layout.enter(x), _filters_first(weight), graph.sizes(shape)
    if len(sizes) == x.rank:
        channels = sizes.pop(layout.channels)
        same_size(graph, sizes.pop(0), x.shape[0], "the batch sizes")
    else:
        channels = weight.shape[1]
    lengths = as_shape(graph, sizes)
    windows = []
    forward = layout.windows(lengths, weight.shape[2:], **sliding)
    for window, length, count in zip(forward, lengths, x.shape[2:], strict=True):
        same_size(graph, window.count(graph, length), count, "the counts of windows and of inputs")
        windows.append(replace(window, after=window.after + window.spread(count) - length))
    return layout.leave(conv_transpose(x, weight, windows, _groups(channels, weight)))


def _max_pool(x: Tensor, windows: Sequence[Window]) -> Tensor:
    return pooling.pool(Op.max, without_nan(Op.max, x), windows)


@family({"MaxPool": _max_pool, "MaxPool3D": partial(pooling.pool, Op.max)})
@family(dict.fromkeys(["AvgPool", "AvgPool3D"], partial(pooling.average_pool, count_padding=False)))
def pool(
    build: Callable[[Tensor, Sequence[Window]], Tensor],
    x: Tensor,
    *,
    ksize: Sequence[int],
    data_format: str = "NHWC",
    **sliding: Any,
) -> Tensor:
    layout = Layout.named(data_format)
    x, taps = layout.enter(x), layout.spatial("ksize", ksize, x.rank)
    return layout.leave(build(x, layout.windows(x.shape[2:], taps, **sliding)))


@operator("MaxPoolV2")
def max_pool_by_inputs(
    x: Tensor, ksize: Tensor, strides: Tensor, *, padding: str, data_format: str = "NHWC"
) -> Tensor:
    taps, steps = x.graph.ints(ksize), x.graph.ints(strides)
    return pool(_max_pool, x, ksize=taps, strides=steps, padding=padding, data_format=data_format)


@operator(
    "FusedBatchNorm",
    "FusedBatchNormV2",
    "FusedBatchNormV3",
    outputs=("y", "batch_mean", "batch_variance", *(f"reserve_space_{k}" for k in (1, 2, 3))),
)
def fused_batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keras 2 spells layer normalisation as this, in training mode."""
    layout = Layout.named(data_format)
    x = layout.enter(x)
    if not is_training:
        y = normalization.batch_norm(x, scale, bias, mean, variance, epsilon)
        return layout.leave(y), mean, variance
    y, center, spread = normalization.training_batch_norm(x, scale, bias, epsilon)
    count = dims.product([x.shape[0], *x.shape[2:]])
    spread = pointwise(lambda v: v * count / dims.maximum(count - 1, 1), spread)
    if exponential_avg_factor != 1:
        center = normalization.running_average(mean, center, 1 - exponential_avg_factor)
        spread = normalization.running_average(variance, spread, 1 - exponential_avg_factor)
    return layout.leave(y), center, spread


@operator("LRN")
def local_response_norm(
    x: Tensor, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Tensor:
    layout, size = Layout(-1), 2 * depth_radius + 1
    y = normalization.local_response_norm(layout.enter(x), size, alpha * size, beta, bias)
    return layout.leave(y)
