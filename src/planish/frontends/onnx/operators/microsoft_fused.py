"""Decoders of com.microsoft's fused activations, matmuls and norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from planish.errors import ModelError
from planish.frontends.onnx.named_activations import named_activation
from planish.frontends.onnx.operators.linear import conv, gemm
from planish.frontends.onnx.registry import operator
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice, one_of, require_rank
from planish.ops.core import linear, reduction
from planish.ops.core.creation import full
from planish.ops.core.elementwise import cast, combine, pointwise
from planish.ops.core.indexing import gather
from planish.ops.core.views import reshape, split_evenly, strided, transpose
from planish.ops.nn import activations, normalization
from planish.ops.nn.activations import activate

microsoft = partial(operator, domain="com.microsoft")


def add_given(*terms: Tensor | None) -> Tensor:
    return combine(Op.add, [term for term in terms if term is not None])


def refuse(**inputs: Tensor | None) -> None:
    for name, given in inputs.items():
        if given is not None:
            raise ModelError(f"input {name} is not supported")


def channels_first(x: Tensor) -> Tensor:
    return transpose(x, [0, -1, *range(1, x.rank - 1)])


def in_layout(channels_last: int, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of [batch, channels, *spatial] to a tensor whose channels may come last."""
    if not channels_last:
        return function(x)
    return transpose(function(channels_first(x)), [0, *range(2, x.rank), 1])


# Activations


@microsoft("Gelu")
@microsoft("BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activate(activations.gelu, add_given(x, bias))


@microsoft("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activate(activations.gelu_tanh, add_given(x, bias))


@microsoft("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activate(activations.swish, x, alpha=alpha)


@microsoft("BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    values, gate = split_evenly(add_given(x, bias), -1, 2)
    return activations.gated(activations.gelu, gate, values)


@microsoft("GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor, weight: Tensor | None = None) -> Tensor:
    if weight is not None:
        gate = activate(activations.sigmoid, linear.matmul(gate, weight))
    return pointwise(lambda a, b, share: a + expr.cast(b * share, x.dtype), x, y, gate)


@microsoft("BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return add_given(x, bias, skip)


# Matmuls and convolutions


@microsoft("GemmFastGelu")
def gemm_fast_gelu(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(linear.matmul(x, weight), bias)


@microsoft("FusedMatMul")
@microsoft("TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, swapped: int, rows_first: int) -> Tensor:
        if rows_first:
            x = transpose(x, [*range(1, x.rank - 1), 0, -1])
        return transpose(x, [*range(x.rank - 2), -1, -2]) if swapped and x.rank > 1 else x

    a, b = arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)
    return linear.gemm(a, b, None, alpha)


@microsoft("FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "Affine",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **plain: Any,
) -> Tensor:
    alphas, betas = (
        (value for value in values if value is not None)
        for values in ([activation_alpha], [activation_beta, activation_gamma])
    )
    return activate(named_activation(activation, alphas, betas), gemm(a, b, c, **plain))


@microsoft("FusedConv")
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "Affine",
    activation_params: Sequence[float] = (),
    **plain: Any,
) -> Tensor:
    parameters = iter(activation_params)
    function = named_activation(activation, parameters, parameters)
    return activate(function, add_given(conv(x, weight, bias, **plain), skip))


@microsoft("NhwcConv")
def channels_last_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, **plain: Any
) -> Tensor:
    return in_layout(True, lambda image: conv(image, channels_first(weight), bias, **plain), x)


# Norms


def _wide_sum(*terms: Tensor | None) -> Tensor:
    """A norm takes the sum before it is rounded, when it may not even fit a 16-bit type."""
    return add_given(*(term and cast(term, term.dtype.compute) for term in terms))


@microsoft("SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _wide_sum(x, skip, bias)
    result, center, inverse = normalization.layer_norm(total, [-1], scale, shift, epsilon)
    statistics = [cast(each, DType.float32) for each in (center, inverse)]
    return [cast(result, x.dtype), *statistics, cast(total, x.dtype)]


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = _wide_sum(x, skip, bias)
    power = reduction.mean(pointwise(lambda a: a * a, total), [-1])
    return [
        normalization.rms_norm(total, [-1], scale, epsilon, x.dtype),
        full(x.graph, power.shape, DType.float32, 0),
        cast(reduction.inverse_deviation(power, epsilon), DType.float32),
        cast(total, x.dtype),
    ]


@microsoft("GatedRMSNorm")
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """Each run of as many features as `scale` has is normalised alone."""
    gates = {"silu": activations.swish, "swish": activations.swish, "sigmoid": activations.sigmoid}
    function = choice("activation", activation, gates)
    groups = reshape(x, (*x.shape[:-1], x.shape[-1] // scale.size, scale.size))
    normed = reshape(normalization.rms_norm(groups, [-1], scale, epsilon, x.dtype.compute), x.shape)
    return pointwise(lambda a, b: a * function(b), normed, gate, dtype=x.dtype)


@microsoft("EmbedLayerNormalization")
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    require_rank(ids, 2, 2)
    graph, (batch, length), most = ids.graph, ids.shape, positions.shape[0]
    if position_ids is None:
        graph.require(expr.at_most(length, most), "{} tokens exceed {} positions", length, most)
        placed = strided(positions, {0: (0, length, 1)})
    else:
        placed = gather(positions, position_ids, 0)
    if (segments is None) != (segment_ids is None):
        raise ModelError("segment_ids and segment_embedding go together")
    segment = segments and segment_ids and gather(segments, segment_ids, 0)
    total = _wide_sum(gather(words, ids, 0), placed, segment)
    result, _, _ = normalization.layer_norm(total, [-1], scale, shift, epsilon)
    if mask is None:
        lengths = full(graph, [batch], DType.int32, 0)
    else:
        marked = pointwise(lambda a: expr.equal(a, 1), mask, dtype=DType.bool)
        lengths = reduction.reduce(Op.add, cast(marked, DType.int32), [1], keep=False)
    return [cast(result, words.dtype), lengths, cast(total, words.dtype)]


@microsoft("GroupNorm")
def group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    one_of("activation", activation, 0, 1)
    norm = partial(
        normalization.group_norm, groups=groups, scale=scale, bias=shift, epsilon=epsilon
    )
    result = in_layout(channels_last, norm, x)
    return activate(activations.swish, result) if activation else result


@microsoft("SkipGroupNorm")
def skip_group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 1,
    **plain: Any,
) -> list[Tensor]:
    one_of("channels_last", channels_last, 1)
    if skip.rank == 2:
        skip = reshape(skip, (skip.shape[0], 1, 1, skip.shape[1]))
    total = add_given(x, skip, bias)
    return [group_norm(total, scale, shift, **plain), total]
