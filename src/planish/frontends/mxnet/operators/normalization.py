"""Normalisations."""

from __future__ import annotations

from typing import Any

from planish.frontends.mxnet.operators.views import repeat
from planish.frontends.mxnet.registry import operator
from planish.ir import dims
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, choice, one_of
from planish.ops.core import creation, reduction, views
from planish.ops.core.elementwise import pointwise
from planish.ops.nn import normalization


@operator("BatchNorm", "BatchNorm_v1")
def batch_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    eps: float = 1e-3,
    fix_gamma: bool = True,
    axis: int = 1,
    output_mean_var: bool = False,
) -> Tensor:
    one_of("output_mean_var", output_mean_var, False)
    if fix_gamma:
        gamma = creation.full(x.graph, gamma.shape, gamma.dtype, 1)
    y = normalization.batch_norm(views.move_axis(x, axis, 1), gamma, beta, mean, variance, eps)
    return views.move_axis(y, 1, axis)


@operator("_contrib_SyncBatchNorm")
def synchronised_batch_norm(
    *inputs: Tensor, key: object = "", ndev: int = 1, **rest: Any
) -> Tensor:
    return batch_norm(*inputs, **rest)


@operator("LayerNorm")
def layer_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> Tensor:
    one_of("output_mean_var", output_mean_var, False)
    later = range(1, x.rank - axis_of(axis, x.rank))
    scale, bias = views.unsqueeze(gamma, later), views.unsqueeze(beta, later)
    return normalization.layer_norm(x, [axis], scale, bias, eps)[0]


@operator("InstanceNorm")
def instance_norm(x: Tensor, gamma: Tensor, beta: Tensor, *, eps: float = 1e-3) -> Tensor:
    return normalization.instance_norm(x, gamma, beta, eps)


@operator("GroupNorm")
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    num_groups: int = 1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> Tensor:
    """Some versions have a scale and a bias for each group, and some for each channel."""
    one_of("output_mean_var", output_mean_var, False)
    times = x.graph.static(dims.floordiv(x.shape[1], gamma.size))
    scale, bias = repeat(gamma, repeats=times), repeat(beta, repeats=times)
    return normalization.group_norm(x, num_groups, scale, bias, eps)


@operator("L2Normalization")
def l2_normalization(x: Tensor, *, eps: float = 1e-10, mode: str = "instance") -> Tensor:
    modes = {"instance": range(1, x.rank), "channel": range(1, 2), "spatial": range(2, x.rank)}
    axes, wide = choice("mode", mode, modes), x.dtype.compute
    energy = reduction.reduce(Op.add, x, axes, before=lambda a: a * a, dtype=wide)
    return pointwise(lambda a, b: a * b, x, reduction.inverse_deviation(energy, eps), dtype=x.dtype)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, nsize: int, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2
) -> Tensor:
    return normalization.local_response_norm(x, nsize, alpha, beta, knorm)
