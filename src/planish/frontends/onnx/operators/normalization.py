"""Decoders of normalisations."""

from __future__ import annotations

from collections.abc import Sequence

from planish.frontends.onnx.registry import Context, operator
from planish.frontends.onnx.tensors import dtype_of
from planish.ir import dims
from planish.ir.dtypes import DType
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, float_dtype
from planish.ops.core import elementwise, reduction, views
from planish.ops.nn import normalization


def stashed(x: Tensor, stash_type: int) -> Tensor:
    """Statistics are in float32 at least, so only a `stash_type` of double changes anything."""
    float_dtype(x)
    return elementwise.cast(x, DType.float64) if dtype_of(stash_type) is DType.float64 else x


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes = range(axis_of(axis, x.rank), x.rank)
    result, *statistics = normalization.layer_norm(
        stashed(x, stash_type), axes, scale, bias, epsilon
    )
    statistics = [elementwise.cast(each, dtype_of(stash_type)) for each in statistics]
    return [elementwise.cast(result, x.dtype), *statistics]


@operator("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return normalization.instance_norm(x, scale, bias, epsilon)


@operator("GroupNormalization", since=18)
def group_normalization_by_groups(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    def for_each_channel(values: Tensor) -> Tensor:
        shape = [num_groups, dims.floordiv(x.shape[1], num_groups)]
        return views.reshape(elementwise.broadcast_to(views.unsqueeze(values, [1]), shape), [-1])

    return normalization.group_norm(
        x, num_groups, for_each_channel(scale), for_each_channel(bias), epsilon
    )


@operator("GroupNormalization", since=21)
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    result = normalization.group_norm(stashed(x, stash_type), num_groups, scale, bias, epsilon)
    return elementwise.cast(result, x.dtype)


@operator("RMSNormalization")
@operator("SimplifiedLayerNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    axes = range(axis_of(axis, x.rank), x.rank)
    return normalization.rms_norm(stashed(x, stash_type), axes, scale, epsilon, scale.dtype)


@operator("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    node: Context,
) -> list[Tensor]:
    shape, parameter_shape = x.shape, mean.shape
    if not spatial or x.rank == 1:  # Each element of an item is a channel of its own.
        x = views.flatten(x, 1)
        scale, bias, mean, variance = (
            views.reshape(each, [each.size]) for each in (scale, bias, mean, variance)
        )
    if not training_mode and (node.opset >= 14 or not any(node.outputs[1:])):
        result = normalization.batch_norm(x, scale, bias, mean, variance, epsilon)
        return [views.reshape(result, shape)]
    result, *current = normalization.training_batch_norm(x, scale, bias, epsilon)
    running = map(normalization.running_average, (mean, variance), current, [momentum] * 2)
    statistics = [*running, *(elementwise.cast(each, mean.dtype) for each in current)]
    return [views.reshape(result, shape), *(views.reshape(s, parameter_shape) for s in statistics)]


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    return normalization.mean_variance_norm(x, axes or range(x.rank), epsilon)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return reduction.normalize(x, [axis], p)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    return normalization.local_response_norm(x, size, alpha, beta, bias)
