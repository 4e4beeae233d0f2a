"""Normalisations and attention."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from planish.errors import ModelError
from planish.frontends.torch.registry import Call, reads
from planish.frontends.torch.tensors import declared_shape
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ops.builder import Tensor
from planish.ops.core import linear, reduction, views
from planish.ops.core.creation import full
from planish.ops.nn import attention, normalization


@reads("native_layer_norm")
def layer_norm(
    _: Call,
    x: Tensor,
    shape: Sequence[Dim],
    scale: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> Sequence[Tensor]:
    return normalization.layer_norm(x, range(-len(shape), 0), scale, bias, epsilon)


@reads("_fused_rms_norm")
def rms_norm(
    _: Call, x: Tensor, shape: Sequence[Dim], scale: Tensor | None, epsilon: float | None
) -> list[Tensor]:
    epsilon = float(np.finfo(x.dtype.compute.numpy).eps) if epsilon is None else epsilon
    return [normalization.rms_norm(x, range(-len(shape), 0), scale, epsilon)]


@reads("native_group_norm")
def group_norm(
    _: Call,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    batch: Dim,
    channels: Dim,
    area: Dim,
    groups: int,
    epsilon: float,
) -> list[Tensor]:
    grouped = views.reshape(x, [x.shape[0], groups, dims.product(x.shape[1:]) // groups])
    center, _centered, variance = reduction.moments(grouped, [2])
    statistics = center, reduction.inverse_deviation(variance, epsilon)
    result = normalization.group_norm(x, groups, scale, bias, epsilon)
    return [result, *(views.squeeze(each, [2]) for each in statistics)]


@reads("_native_batch_norm_legit_no_training")
def batch_norm(
    call: Call,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    center: Tensor,
    variance: Tensor,
    _momentum: float,
    epsilon: float,
) -> list[Tensor]:
    scale = scale or full(call.graph, center.shape, x.dtype, 1)
    bias = bias or full(call.graph, center.shape, x.dtype, 0)
    result = normalization.batch_norm(x, scale, bias, center, variance, epsilon)
    if declared_shape(call.node.meta["val"][1]) != [0]:  # Only the CPU's statistics are empty.
        return [result]
    return [result, *[full(call.graph, [0], x.dtype, 0)] * 2]


@reads("_native_batch_norm_legit.no_stats")
def batch_norm_by_own_statistics(
    _: Call,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    _training: bool,
    _momentum: float,
    epsilon: float,
) -> list[Tensor]:
    axes = [0, *range(2, x.rank)]
    scale, bias = (each and linear.per_channel(each, x) for each in (scale, bias))
    result, *statistics = normalization.layer_norm(x, axes, scale, bias, epsilon)
    return [result, *(views.squeeze(each, axes) for each in statistics)]


@reads(
    "_scaled_dot_product_flash_attention_for_cpu.default",
    "_scaled_dot_product_flash_attention.default",
    "_scaled_dot_product_efficient_attention.default",
    "_scaled_dot_product_cudnn_attention.default",
)
def attend(
    call: Call, query: Tensor, key: Tensor, value: Tensor, *rest: object, **keywords: object
) -> list[Tensor]:
    """PyTorch has chosen one of its kernels, which order their arguments differently."""
    names = [argument.name for argument in call.node.target._schema.arguments[3:]]
    given = dict(zip(names, rest, strict=False)) | keywords
    mask, scale = given.get("attn_mask") or given.get("attn_bias"), given.get("scale")
    if given.get("dropout_p"):
        raise ModelError("attention with dropout is not supported")
    if not isinstance(scale, float | int | None):
        raise ModelError("a scale that changes from call to call is not supported")
    masks = []
    if given.get("is_causal"):
        # CUDA's flash kernel alone ends the diagonal at the last key.
        at_end = call.node.target.__name__ == "_scaled_dot_product_flash_attention.default"
        masks.append(attention.window_mask((key.shape[2] - query.shape[2]) * at_end, None, 0))
    if isinstance(mask, Tensor):
        masks.append(attention.stored_mask(mask, attention.score_shape(query, key)))
    result = attention.attend(
        query, key, value, masks, scale=scale, zero_masked_rows=mask is not None
    )
    return [result.output]
