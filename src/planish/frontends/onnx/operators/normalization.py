"""Normalisations. Statistics are never narrower than float32, whatever `stash_type` allows."""

from __future__ import annotations

from planish.frontends.onnx.registry import operator
from planish.frontends.onnx.tensors import dtype_of
from planish.ops import elementwise, normalization
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of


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
    result, *statistics = normalization.layer_norm(x, axes, scale, bias, epsilon)
    return [result, *(elementwise.cast(each, dtype_of(stash_type)) for each in statistics)]


@operator("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return normalization.instance_norm(x, scale, bias, epsilon)
