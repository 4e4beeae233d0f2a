"""Decoders of the com.microsoft attentions that keep a KV cache for groups of query heads."""

from __future__ import annotations

import math

from planish.errors import ModelError
from planish.frontends.onnx.operators.microsoft_attention import counting_from
from planish.frontends.onnx.operators.microsoft_fused import microsoft, refuse
from planish.ir import dims, expr
from planish.ir.dims import Dim, Shape, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Expr, Fault
from planish.ir.reductions import reduce
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice, one_of, only_size, require_rank, same_shape, same_size
from planish.ops.core.creation import finite_limits, full
from planish.ops.core.elementwise import apply, broadcast_to, pointwise
from planish.ops.core.indexing import gather, load_or_zero
from planish.ops.core.scatter import append, scatter
from planish.ops.core.views import (
    split,
    strided,
)
from planish.ops.nn import attention
from planish.ops.nn.attention import Mask, merge_heads, split_heads
from planish.ops.nn.normalization import rms_norm


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, length: Dim) -> Tensor:
    """Return a cache of this length: each item's rows up to its start, `new`, and then zeros."""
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


def _evicted(lengths: Tensor, capacity: Dim, window: int) -> Tensor:
    """Return how many tokens a sliding cache has dropped. It drops all that it can at once."""
    fits = expr.less(0, window) & expr.at_most(window, capacity)
    lengths.graph.require(fits, "a cache of {} cannot hold a window of {}", capacity, window)
    step = capacity - window + 1
    return pointwise(lambda n: (expr.maximum(n - capacity, 0) + step - 1) / step * step, lengths)


def _from(x: Tensor, axis: int, starts: Tensor, count: Dim) -> Tensor:
    """Take `count` elements along an axis from each item's own start, and zeros past the end."""

    def element(*index: Dim) -> Expr:
        place = with_item(index, axis, starts[index[0]] + index[axis])
        return load_or_zero(x, place, from_end=False)

    return x.graph.map(with_item(x.shape, axis, count), x.dtype, element)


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
    one_of("k_quant_type", k_quant_type, "NONE")
    one_of("v_quant_type", v_quant_type, "NONE")
    refuse(k_scale=key_scale, v_scale=value_scale)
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
        is_cached = last < cached if shares_cache else first <= cached
        ok = (last >= 0) & (last < total) & (TRUE if sliding_window_cache else is_cached)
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
        places = counting_from(starts, queries)
        if positions is not None:
            is_prompt = expr.equal(queries, total) & (query_lengths is None)
            places = _given_positions(positions, places.shape, is_prompt)
        cos, sin = (gather(table, places, 0) for table in (cos, sin))
        query = attention.rotate(query, cos, sin, interleaved=bool(rotary_interleaved))
        if not shares_cache:
            key = attention.rotate(key, cos, sin, interleaved=bool(rotary_interleaved))

    filled, length, used = ends if shares_cache else starts, dims.maximum(total, cached), total
    if sliding_window_cache:  # From here on, positions count from the first that is still cached.
        evicted, dropped = (_evicted(x, cached, local_window_size) for x in (filled, ends))
        starts, ends, filled, dropped = (
            apply(Op.sub, x, evicted) for x in (starts, ends, filled, dropped)
        )
        length = used = cached + key.shape[2]
        if bias is not None:
            bias = _from(broadcast_to(bias, (batch, *bias.shape[1:])), 3, evicted, used)
    present = [
        _appended(past, new, filled, length) for past, new in ((past_key, key), (past_value, value))
    ]
    key, value = (strided(x, {2: (0, used, 1)}) for x in present)
    if sliding_window_cache:
        one_of("qk_output with sliding_window_cache", qk_output, 0)
        present = [_from(x, 2, dropped, cached) for x in present]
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
        zero_masked_rows=before is not None or bias is not None,
    )
    shown = choice("qk_output", qk_output, {0: [], 1: [result.masked], 2: [result.weights]})
    return [merge_heads(result.output), *present, *shown]


@microsoft("SparseAttention")
def sparse_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor,
    past_value: Tensor,
    row_starts: Tensor,
    columns: Tensor,
    total_length: Tensor,
    lengths: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> list[Tensor]:
    """The heads take turns among layouts of blocks, which are in compressed sparse rows."""
    graph, (batch, queries, _) = query.graph, query.shape
    layouts, blocks = row_starts.shape[0], row_starts.shape[1] - 1
    same_size(graph, columns.shape[0], layouts, "the counts of layouts")
    total, lengths = dims.maximum(only_size(total_length), 0), attention.per_item(lengths, batch)
    graph.require(expr.at_most(total, blocks * sparse_block_size), "no layout for {} keys", total)

    def row_of(layout: Dim, entry: Dim) -> Expr:
        return reduce(
            Op.add,
            [blocks],
            lambda row: expr.cast(row_starts[layout, row + 1] <= entry, DType.int64),
        )

    rows = graph.map(columns.shape, DType.int64, row_of)
    is_set = scatter(
        full(graph, (layouts, blocks, blocks), DType.bool, False),
        full(graph, columns.shape, DType.bool, True),
        lambda *i: [i[0], rows[i], columns[i]],
        only=lambda *i: rows[i] < blocks,
        from_end=False,
    )

    def is_seen(item: Dim, head: Dim, at: Dim, column: Dim) -> Expr:
        row = (expr.maximum(lengths[item] - queries, 0) + at) / sparse_block_size
        return load_or_zero(is_set, [dims.mod(head, layouts), row, column // sparse_block_size])

    return group_query_attention(
        *(query, key, value, past_key, past_value),
        *(pointwise(lambda length: length - 1, lengths), total_length, cos, sin),
        bias=graph.map((batch, num_heads, queries, total), DType.bool, is_seen),
        num_heads=num_heads,
        kv_num_heads=kv_num_heads,
        scale=scale,
        do_rotary=do_rotary,
        rotary_interleaved=rotary_interleaved,
    )
