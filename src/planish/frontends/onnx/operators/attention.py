"""Decoders of attention and rotary embeddings."""

from __future__ import annotations

import math

from planish.errors import ModelError
from planish.frontends.onnx.importer import Subgraph
from planish.frontends.onnx.registry import operator
from planish.frontends.onnx.tensors import dtype_of
from planish.ir import expr
from planish.ir.dims import Dim, Shape
from planish.ir.dtypes import DType
from planish.ops.builder import Tensor
from planish.ops.checks import one_of, same_shape
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.indexing import gather
from planish.ops.core.reduction import softmax
from planish.ops.core.views import concat
from planish.ops.nn import attention
from planish.ops.nn.attention import Mask


@operator("Attention", since=23)
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int | None = None,
) -> list[Tensor]:
    one_of("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    if min(left_window_size, right_window_size) < -1:
        raise ModelError("left_window_size and right_window_size must be -1 or more")
    if past_key is not None and lengths is not None:
        raise ModelError("nonpad_kv_seqlen does not go with past_key")
    merged = query.rank == 3
    if merged:
        query = attention.split_heads(query, q_num_heads)
        key, value = (attention.split_heads(x, kv_num_heads) for x in (key, value))
    new_keys = attention.score_shape(query, key)[3]
    key, value = with_kv_cache(past_key, past_value, key, value)
    shape = batch, _, queries, keys = attention.score_shape(query, key)

    masks = [] if mask is None else [_padded_mask(mask, shape)]
    first: Dim | Tensor = keys - new_keys
    if lengths is not None:
        masks.append(attention.length_mask(lengths, batch))
        first = pointwise(lambda end: end - queries, attention.per_item(lengths, batch))
    may_mask_all = bool(masks) or left_window_size >= 0
    before, after = (None if size < 0 else size for size in (left_window_size, right_window_size))
    masks.append(attention.window_mask(first, before, 0 if is_causal else after))

    result = attention.attend(
        query,
        key,
        value,
        masks,
        scale=scale,
        softcap=max(softcap, 0),
        precision=dtype_of(softmax_precision) if softmax_precision else None,
        zero_masked_rows=may_mask_all,
    )
    output = attention.merge_heads(result.output) if merged else result.output
    stages = [result.scores, result.capped, result.masked, result.weights]
    return [output, key, value, stages[qk_matmul_output_mode]]


def with_kv_cache(
    past_key: Tensor | None, past_value: Tensor | None, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    if past_key is None and past_value is None:
        return key, value
    if past_key is None or past_value is None:
        raise ModelError("past_key and past_value go together")
    return concat([past_key, key], 2), concat([past_value, value], 2)


def _padded_mask(mask: Tensor, shape: Shape) -> Mask:
    """A mask that is too short hides the keys that it leaves out."""
    graph, keys = mask.graph, shape[3]
    width = mask.shape[-1] if mask.rank else keys
    if graph.decide(expr.equal(width, keys), likely=True):
        return attention.stored_mask(mask, shape)
    graph.require(expr.at_most(width, keys), "a mask of {} for {} keys", width, keys)
    stored = attention.stored_mask(mask, (*shape[:3], width))
    hidden = False if mask.dtype is DType.bool else -math.inf
    if mask.dtype.is_integer:
        raise ModelError("a mask of integers must cover every key")
    return lambda *index: expr.branch(expr.less(index[3], width), stored(*index), hidden)


@operator("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    softmax_precision: int | None = None,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
) -> Tensor:
    def modified(modifier: Subgraph | None, x: Tensor) -> Tensor:
        [result] = [x] if modifier is None else modifier(x)
        same_shape(x.graph, x.shape, result.shape, "the shapes before and after a modifier")
        return result

    scores = attention.score(query, key, scale)
    if softmax_precision:
        scores = cast(scores, dtype_of(softmax_precision))
    weights = modified(prob_mod, softmax(modified(score_mod, scores), [3]))
    return attention.mix(weights, value, query.dtype)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.rank == 4 else attention.split_heads(x, num_heads)
    if positions is not None:
        cos, sin = (gather(table, positions, 0) for table in (cos, sin))
    width = rotary_embedding_dim or heads.shape[3]
    pairs = cos.shape[-1] if cos.rank else 0
    x.graph.require(expr.equal(2 * pairs, width), "{} angles for {} features", pairs, width)
    turned = attention.rotate(heads, cos, sin, interleaved=bool(interleaved))
    return turned if x.rank == 4 else attention.merge_heads(turned)
