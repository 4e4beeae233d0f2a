"""The attention operators that ONNX Runtime's optimiser and its generative-model builder write."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from planish.errors import ModelError
from planish.frontends.onnx.operators.attention import rotary_embedding, with_past
from planish.frontends.onnx.operators.microsoft_fused import add_given, microsoft
from planish.frontends.onnx.operators.microsoft_quantized import matmul_to_float
from planish.frontends.onnx.registry import Context
from planish.ir import dims, expr
from planish.ir.dims import Dim, Shape
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Fault
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import choice, one_of, only_size, require_rank, same_shape, same_size
from planish.ops.core import linear
from planish.ops.core.creation import finite_limits, full
from planish.ops.core.elementwise import pointwise
from planish.ops.core.indexing import gather
from planish.ops.core.scatter import append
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
from planish.ops.nn.normalization import rms_norm


def _refuse(**inputs: Tensor | None) -> None:
    for name, given in inputs.items():
        if given is not None:
            raise ModelError(f"input {name} is not supported")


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
    may_be_blind = bias is not None or (mask is not None and mask_filter_value == -math.inf)
    if unidirectional:
        masks.append(_unidirectional_mask(query.graph, shape, past_length))
    zero_blind = may_be_blind and bool(unidirectional)
    return attention.attend(query, key, value, masks, scale=scale or None, zero_blind=zero_blind)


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
        key, value = with_past(past_key, past_value, key, value)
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
    _refuse(past_sequence_length=past_length)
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
    _refuse(past_sequence_length=past_length, cache_indirection=cache_indirection)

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
    key, value = with_past(past_key, past_value, key, value)
    result = _attend(query, key, value, mask, attention_bias, key.shape[2] - new_keys, **plain)
    return [merge_heads(result.output), key, value, result.masked]


def _counting_from(first: Tensor, length: Dim) -> Tensor:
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
        positions = _counting_from(attention.per_item(positions, 1), x.shape[-2])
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


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, length: Dim) -> Tensor:
    """Return a cache of this length: each item's past up to its start, `new`, and then zeros."""
    graph, (batch, heads, _, width) = new.graph, new.shape
    past = past or full(graph, (batch, heads, 0, width), new.dtype, 0)
    same_shape(graph, (*past.shape[:2], *past.shape[3:]), (batch, heads, width), "a cache's sizes")
    if past.dtype is not new.dtype:
        raise ModelError(f"a cache of {past.dtype} for keys of {new.dtype} is not supported")
    return append(past, new, starts, length, axis=2)


def _first_rows(cache: Tensor, ends: Tensor) -> Tensor:
    """Return a cache with zeros from each item's end on."""
    return cache.graph.map(
        cache.shape, cache.dtype, lambda *i: expr.branch(ends[i[0]] > i[2], cache[i], 0)
    )


def _given_positions(positions: Tensor, shape: Shape, is_prompt: Expr) -> Tensor:
    """For a first prompt, only the first position is read, and the others count on from it."""
    require_rank(positions, 2, 2)
    covers = expr.all_of([*map(expr.at_most, shape, positions.shape)])
    fits = covers | (is_prompt & expr.less(0, positions.size))
    positions.graph.require(
        fits, "position_ids of shape {} do not cover {}", positions.shape, shape
    )
    return positions.graph.map(
        shape,
        positions.dtype,
        lambda item, at: expr.branch(is_prompt, positions[0, 0] + at, positions[item, at]),
    )


def _hiding_bias(bias: Tensor, shape: Shape) -> Mask:
    """To GroupQueryAttention, a bias of the lowest float32 hides a key as -inf does."""
    stored, (lowest, _) = attention.stored_mask(bias, shape), finite_limits(DType.float32)
    if bias.dtype is not DType.float32:
        return stored
    return lambda *index: expr.select(stored(*index) <= lowest, -math.inf, stored(*index))


@microsoft("GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_keys: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    local_window_size: int = -1,
    scale: float = 0,
    softcap: float = 0,
    smooth_softmax: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Tensor]:
    one_of("sliding_window_cache", sliding_window_cache, 0)
    one_of("k_quant_type", k_quant_type, "NONE")
    one_of("v_quant_type", v_quant_type, "NONE")
    _refuse(k_scale=key_scale, v_scale=value_scale)
    if key is None or value is None:
        heads = split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = split(heads, 1, [num_heads, kv_num_heads, kv_num_heads])
    else:
        query = split_heads(query, num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    graph, (batch, _, queries, _) = query.graph, query.shape
    total = dims.maximum(only_size(total_length), 0)
    # With no new keys, it attends to the KV cache that an earlier layer has filled.
    shares_cache = graph.decide(expr.equal(key.shape[2], 0), likely=False)
    if not shares_cache:
        same_size(graph, key.shape[2], queries, "the counts of new keys and of queries")
    cached = 0 if past_key is None else past_key.shape[2]

    def start(last: Expr, count: Expr | Dim = queries) -> Expr:
        first = expr.maximum(last + 1 - count, 0)
        ok = (last >= 0) & (last < total) & (last < cached if shares_cache else first <= cached)
        return expr.check(ok, first, Fault.index_out_of_range)

    counts = [attention.per_item(x, batch) for x in (last_keys, query_lengths) if x is not None]
    starts = pointwise(start, *counts)
    ends = pointwise(lambda last: last + 1, counts[0])
    if (query_norm is None) != (key_norm is None):
        raise ModelError("q_norm_weight and k_norm_weight go together")
    if query_norm is not None and key_norm is not None:
        query = rms_norm(query, [3], query_norm, q_norm_epsilon or qk_norm_epsilon)
        key = rms_norm(key, [3], key_norm, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        places = _counting_from(starts, queries)
        if positions is not None:
            is_prompt = expr.equal(queries, total) & (query_lengths is None)
            places = _given_positions(positions, places.shape, is_prompt)
        cos, sin = (gather(table, places, 0) for table in (cos, sin))
        query = attention.rotate(query, cos, sin, interleaved=bool(rotary_interleaved))
        if not shares_cache:
            key = attention.rotate(key, cos, sin, interleaved=bool(rotary_interleaved))

    present = [
        _appended(past, new, ends if shares_cache else starts, dims.maximum(total, cached))
        for past, new in ((past_key, key), (past_value, value))
    ]
    key, value = (strided(x, {2: (0, total, 1)}) for x in present)
    # A weight of zero would not hide a NaN in the unused rows of a shorter item.
    value = _first_rows(value, ends)
    before = local_window_size - 1 if local_window_size > 0 else None
    masks = [
        attention.window_mask(starts, before, 0 if causal else None),
        attention.length_mask(ends, batch),
    ]
    if bias is not None:
        masks.append(_hiding_bias(bias, attention.score_shape(query, key)))
    if sinks is None and smooth_softmax == 1:
        sinks = full(graph, (), query.dtype, 0)
    result = attention.attend(
        query,
        key,
        value,
        masks,
        scale=scale or None,
        softcap=softcap,
        sinks=sinks,
        zero_blind=before is not None or bias is not None,
    )
    shown = choice("qk_output", qk_output, {0: [], 1: [result.masked], 2: [result.weights]})
    return [merge_heads(result.output), *present, *shown]
