"""Decoders of com.microsoft's multi-head attentions and rotary embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from planish.errors import ModelError
from planish.frontends.onnx.operators.attention import rotary_embedding, with_kv_cache
from planish.frontends.onnx.operators.microsoft_fused import add_given, microsoft, refuse
from planish.frontends.onnx.operators.microsoft_quantized import matmul_to_float
from planish.frontends.onnx.registry import Context
from planish.ir import dims, expr
from planish.ir.dims import Dim, Shape
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import one_of, require_rank, same_shape, same_size
from planish.ops.core import linear
from planish.ops.core.elementwise import pointwise
from planish.ops.core.indexing import checked_load
from planish.ops.core.views import (
    reshape,
    sliced,
    split,
    split_evenly,
    squeeze,
    stack,
    strided,
    unsqueeze,
)
from planish.ops.nn import attention
from planish.ops.nn.attention import Mask, merge_heads, split_heads


def _unstacked(x: Tensor, axis: int, count: int) -> list[Tensor]:
    return [squeeze(part, [axis]) for part in split(x, axis, [1] * count)]


def _padding_mask(mask: Tensor, shape: Shape, penalty: float, dtype: DType) -> Mask:
    seen = _bounded(mask, shape[0]) if mask.rank == 1 else _flagged(mask, shape)
    return lambda *index: expr.select(seen(*index), expr.const(0, dtype), penalty)


def _bounded(mask: Tensor, batch: Dim) -> Mask:
    """The mask holds where each item ends, and then perhaps where each starts."""
    if not mask.graph.decide(expr.equal(mask.size, 2 * batch), likely=False):
        return attention.length_mask(mask, batch)
    ends, starts = (attention.length_mask(half, batch) for half in split_evenly(mask, 0, 2))
    return lambda *index: ends(*index) & ~starts(*index)


def _flagged(mask: Tensor, shape: Shape) -> Mask:
    queries, keys = shape[2:]
    if mask.rank == 4:  # One square that suits the longest sequence.
        mask = sliced(mask, {2: (keys - queries, keys, 1), 3: (0, keys, 1)})
    flags = pointwise(lambda a: a > 0, mask, dtype=DType.bool)
    return attention.stored_mask(unsqueeze(flags, range(1, 5 - mask.rank)), shape)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past_length: Dim,
    *,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
) -> attention.Attention:
    shape = attention.score_shape(query, key)
    masks = [] if bias is None else [attention.stored_mask(bias, shape)]
    if mask is not None:
        masks.append(_padding_mask(mask, shape, mask_filter_value, query.dtype))
    may_mask_all = bias is not None or (mask is not None and mask_filter_value == -math.inf)
    if unidirectional:
        masks.append(_unidirectional_mask(query.graph, shape, past_length))
    zero_masked_rows = may_mask_all and bool(unidirectional)
    return attention.attend(
        query, key, value, masks, scale=scale or None, zero_masked_rows=zero_masked_rows
    )


def _unidirectional_mask(graph: Builder, shape: Shape, past_length: Dim) -> Mask:
    """In ONNX Runtime the last query sees every key, even if new keys outnumber queries."""
    causal, (queries, keys) = attention.window_mask(past_length, None, 0), shape[2:]
    if graph.decide(expr.at_most(keys, past_length + queries), likely=True):
        return causal
    return lambda *index: causal(*index) | expr.equal(index[2], queries - 1)


def _attend_projected(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    node: Context,
    **plain: Any,
) -> list[Tensor]:
    one_of("do_rotary", do_rotary, 0)
    one_of("past_present_share_buffer", past_present_share_buffer, 0)
    if qkv_hidden_sizes:
        parts = split(projected, -1, qkv_hidden_sizes)
    else:
        parts = split_evenly(projected, -1, 3)
    query, key, value = (split_heads(x, num_heads) for x in parts)
    if past is not None:
        past_key, past_value = _unstacked(past, 0, 2)
        key, value = with_kv_cache(past_key, past_value, key, value)
    past_length = key.shape[2] - query.shape[2]
    results = [merge_heads(_attend(query, key, value, mask, bias, past_length, **plain).output)]
    if any(node.outputs[1:]):
        results.append(stack([key, value], 0))
    return results


@microsoft("Attention")
def projected_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    node: Context,
    **plain: Any,
) -> list[Tensor]:
    refuse(past_sequence_length=past_length)
    projected = linear.gemm(x, weight, bias)
    return _attend_projected(projected, mask, past, attention_bias, node=node, **plain)


@microsoft("QAttention")
def quantized_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    node: Context,
    **plain: Any,
) -> list[Tensor]:
    projected = matmul_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend_projected(projected, mask, past, None, node=node, **plain)


@microsoft("MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    **plain: Any,
) -> list[Tensor]:
    refuse(past_sequence_length=past_length, cache_indirection=cache_indirection)

    def unpacked(x: Tensor, count: int) -> list[Tensor]:
        require_rank(x, 5, 5)
        batch, length, heads, _, width = x.shape
        return [reshape(part, (batch, length, heads * width)) for part in _unstacked(x, 3, count)]

    if key is None:
        parts = unpacked(query, 3)
    else:
        parts = [query, *(unpacked(key, 2) if value is None else (key, value))]
    widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in parts]
    biases: Sequence[Tensor | None] = [None] * 3 if bias is None else split(bias, 0, widths)
    # Keys and values that come as heads are a cache, which has had its bias.
    query, key, value = (
        x if x.rank == 4 else split_heads(add_given(x, shift), num_heads)
        for x, shift in zip(parts, biases, strict=True)
    )
    new_keys = key.shape[2]
    key, value = with_kv_cache(past_key, past_value, key, value)
    result = _attend(query, key, value, mask, attention_bias, key.shape[2] - new_keys, **plain)
    return [merge_heads(result.output), key, value, result.masked]


def counting_from(first: Tensor, length: Dim) -> Tensor:
    """Return [items, length] positions that count on from each item's first."""
    return first.graph.map((first.size, length), DType.int64, lambda item, i: first[item] + i)


@microsoft("RotaryEmbedding")
def rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Tensor:
    one_of("is_packed_batching", is_packed_batching, 0)
    one_of("scale", scale, 1)
    require_rank(x, 3, 4)
    require_rank(cos, 2, 2)
    if positions.rank < 2:
        positions = counting_from(attention.per_item(positions, 1), x.shape[-2])
    if x.rank == 3 and not num_heads:
        num_heads = x.graph.static(dims.floordiv(x.shape[2], 2 * cos.shape[1]))
    if rotary_embedding_dim:  # The tables may be as wide as a whole head needs.
        pairs = dims.minimum(rotary_embedding_dim // 2, cos.shape[1])
        cos, sin = (strided(table, {1: (0, pairs, 1)}) for table in (cos, sin))
    return rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@microsoft("MRotaryEmbedding")
def multimodal_rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Tensor:
    """Each pair of features turns by one of three positions: in time, in height or in width."""
    one_of("is_packed_batching", is_packed_batching, 0)
    one_of("mrope_layout", mrope_layout, 0, 1)
    require_rank(positions, 3, 3)
    require_rank(cos, 2, 2)
    same_size(x.graph, positions.shape[0], 3, "the count of streams of positions and 3")
    same_shape(x.graph, cos.shape, sin.shape, "the shapes of the tables")
    time, height, width = mrope_section
    pairs = time + height + width
    if min(mrope_section) < 0 or pairs > x.graph.static(cos.shape[1]):
        raise ModelError(f"mrope_section {mrope_section} does not fit the tables")
    if mrope_layout:
        streams = [k % 3 * (k < 3 * mrope_section[k % 3]) for k in range(pairs)]
    else:
        streams = [0] * time + [1] * height + [2] * width
    chosen = x.graph.constant(streams, DType.int64)

    def angles(table: Tensor) -> Tensor:
        def element(item: Dim, at: Dim, pair: Dim) -> Expr:
            position = positions[expr.computed(chosen[pair], 3), item, at]
            return checked_load(table, [position, pair], from_end=False) * scale

        return x.graph.map((*positions.shape[1:], pairs), table.dtype, element)

    heads = num_heads or (x.graph.static(x.shape[2] // (2 * pairs)) if x.rank == 3 else None)
    return rotary_embedding(
        x,
        angles(cos),
        angles(sin),
        num_heads=heads,
        interleaved=interleaved,
        rotary_embedding_dim=rotary_embedding_dim,
    )
