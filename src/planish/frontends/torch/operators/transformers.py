"""The fused kernels that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call."""

from __future__ import annotations

from planish.frontends.torch.registry import Call, reads
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.core import linear, reduction, views
from planish.ops.core.elementwise import apply, pointwise
from planish.ops.nn import activations, attention
from planish.ops.nn.normalization import layer_norm

_PADDING_MASK = 1


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear.gemm(x, views.transpose(weight, [1, 0]), bias)


@reads("_native_multi_head_attention")
def multi_head_attention(
    _: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> list[Tensor]:
    weights, biases = (views.split_evenly(each, 0, 3) for each in (in_weight, in_bias))
    projected = map(_linear, (query, key, value), weights, biases)
    query, key, value = (attention.split_heads(each, heads) for each in projected)
    masks = []
    if mask is not None:
        # Any number but zero hides a key.
        seen = pointwise(lambda x: ~expr.cast(x, DType.bool), mask, dtype=DType.bool)
        if mask_type == _PADDING_MASK and seen.rank == 2:
            seen = views.unsqueeze(seen, [1, 2])
        masks.append(attention.stored_mask(seen, attention.score_shape(query, key)))
    mixed = attention.attend(query, key, value, masks)
    result = _linear(attention.merge_heads(mixed.output), out_weight, out_bias)
    if not need_weights:
        return [result]
    return [
        result,
        reduction.mean(mixed.weights, [1], keep=False) if average_weights else mixed.weights,
    ]


@reads("_transformer_encoder_layer_fwd")
def encoder_layer(
    call: Call,
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return multi_head_attention(
            call, x, x, x, width, heads, *weights, mask, mask_type=mask_type
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = activations.gelu if use_gelu else activations.relu
        hidden = activations.activate(activation, _linear(x, up_weight, up_bias))
        return _linear(hidden, down_weight, down_bias)

    steps = (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)
    for step, scale, shift in steps:
        if norm_first:
            x = apply(Op.add, x, step(layer_norm(x, [-1], scale, shift, epsilon)[0]))
        else:
            x = layer_norm(apply(Op.add, x, step(x)), [-1], scale, shift, epsilon)[0]
    return x
