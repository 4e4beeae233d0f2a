"""Scaled dot-product attention. Tensors are [batch, heads, positions, features]."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from planish.errors import ModelError
from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim, Shape, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, require_rank, same_shape, same_size
from planish.ops.core.creation import full
from planish.ops.core.elementwise import broadcast_index, broadcast_to, cast, pointwise, where
from planish.ops.core.reduction import softmax
from planish.ops.core.views import reshape, strided, transpose

Mask: TypeAlias = Callable[[Dim, Dim, Dim, Dim], Expr]
"""From item, head, query and key to whether the key is seen, or to a number to add to its score."""


@dataclass(frozen=True)
class Attention:
    """The output and the intermediate scores. Unused ones are never computed."""

    scores: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor
    output: Tensor


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Sequence[Mask] = (),
    *,
    scale: float | None = None,
    softcap: float = 0,
    sinks: Tensor | None = None,
    precision: DType | None = None,
    zero_masked_rows: bool = False,
) -> Attention:
    """Each head of `key` and `value` serves a run of the query's heads.

    `sinks` gives each head the score of one more key, whose value is zero. A query from which the
    masks hide every key gives NaN, or with `zero_masked_rows` zeros. The softmax is computed in
    `precision` if that is wider than the compute type.
    """
    graph, dtype, shape = query.graph, query.dtype, score_shape(query, key)
    wide = DType.float64 if precision is DType.float64 else dtype.compute
    keys = shape[3]
    if sinks is not None:
        key, value = (_with_zero_row(x) for x in (key, value))
    capped = scores = score(query, key, scale)
    if softcap:
        capped = pointwise(lambda x: expr.apply(Op.tanh, x / softcap) * softcap, scores)

    def masked_score(*index: Dim) -> Expr:
        element = _apply_masks(expr.cast(capped[index], wide), masks, index)
        if sinks is None:
            return element
        sink = expr.cast(broadcast_to(sinks, [shape[1]])[index[1]], wide)
        return expr.branch(expr.less(index[3], keys), element, sink)

    masked = graph.map(scores.shape, wide, masked_score)
    weights = softmax(masked, [3])
    stages = [strided(x, {3: (0, keys, 1)}) for x in (scores, capped, masked, weights)]
    stages.append(mix(weights, value, dtype))
    if zero_masked_rows and masks:
        # Decided on the masks alone, so that a NaN in the data still shows.
        fully_masked = _fully_masked_rows(query, masks, shape)
        stages[3:] = [where(fully_masked, full(graph, (), x.dtype, 0), x) for x in stages[3:]]
    return Attention(*(cast(stage, dtype) for stage in stages))


def score(query: Tensor, key: Tensor, scale: float | None = None) -> Tensor:
    """Return the scaled dot product of each query with each key, in the compute type."""
    graph, dtype, shape = query.graph, float_dtype(query, key), score_shape(query, key)
    depth = same_size(graph, query.shape[3], key.shape[3], "the head sizes of queries and keys")
    group = _group_size(query, key)

    def dot_product(item: Dim, head: Dim, row: Dim, column: Dim) -> Expr:
        shared = dims.floordiv(head, group)
        return reductions.dot(
            [depth], lambda i: (query[item, head, row, i], key[item, shared, column, i]), dtype
        )

    root = expr.apply(Op.sqrt, expr.as_expr(depth, DType.float64))
    factor = expr.cast(1 / root, dtype.compute) if scale is None else scale
    return pointwise(lambda x: x * factor, graph.map(shape, dtype.compute, dot_product))


def mix(weights: Tensor, value: Tensor, dtype: DType) -> Tensor:
    """Return each query's weighted sum of the values."""
    require_rank(value, 4, 4)
    graph, (batch, heads, queries, keys) = weights.graph, weights.shape
    same_shape(graph, (batch, keys), value.shape[::2], "the counts of keys and of values")
    group = _group_size(weights, value)
    weights, value = cast(weights, dtype.compute), cast(value, dtype)

    def element(item: Dim, head: Dim, row: Dim, i: Dim) -> Expr:
        shared = dims.floordiv(head, group)
        return reductions.dot(
            [keys], lambda at: (weights[item, head, row, at], value[item, shared, at, i]), dtype
        )

    return graph.map((batch, heads, queries, value.shape[3]), dtype, element)


def _group_size(x: Tensor, shared: Tensor) -> Dim:
    heads, fewer = x.shape[1], shared.shape[1]
    group = dims.floordiv(heads, fewer)
    x.graph.require(expr.equal(group * fewer, heads), "{} heads cannot share {}", heads, fewer)
    return group


def _with_zero_row(x: Tensor) -> Tensor:
    return x.graph.map(with_item(x.shape, 2, x.shape[2] + 1), x.dtype, lambda *i: x.padded(i))


def score_shape(query: Tensor, key: Tensor) -> Shape:
    require_rank(query, 4, 4)
    require_rank(key, 4, 4)
    batch = same_size(query.graph, query.shape[0], key.shape[0], "the batch sizes")
    return batch, query.shape[1], query.shape[2], key.shape[2]


def _apply_masks(total: Expr, masks: Sequence[Mask], index: Shape) -> Expr:
    terms = [mask(*index) for mask in masks]
    for term in terms:
        if term.dtype is not DType.bool:
            total += expr.cast(term, total.dtype)
    seen = expr.all_of([term for term in terms if term.dtype is DType.bool])
    return expr.select(seen, total, -math.inf)


def _fully_masked_rows(query: Tensor, masks: Sequence[Mask], shape: Shape) -> Tensor:
    """Tell which queries see no key, once for all the items and heads that the masks share."""
    zero = expr.const(0, query.dtype)
    axes = dims.axes(shape)
    used = _apply_masks(zero, masks, axes).variables
    rows = [size if axis in used else 1 for axis, size in zip(axes[:3], shape, strict=False)]

    def is_fully_masked(item: Dim, head: Dim, row: Dim, _: Dim) -> Expr:
        best = reductions.reduce(
            Op.max, shape[3:], lambda column: _apply_masks(zero, masks, (item, head, row, column))
        )
        return expr.equal(best, -math.inf)

    return query.graph.map((*rows, 1), DType.bool, is_fully_masked)


# Masks


def stored_mask(mask: Tensor, shape: Shape) -> Mask:
    """Use a tensor that broadcasts to the scores' shape."""
    broadcast_to(mask, shape)  # Only to check that it does.
    return lambda *index: mask[broadcast_index(mask.graph, mask.shape, index, shape)]


def window_mask(first: Dim | Tensor, before: int | None, after: int | None) -> Mask:
    """Show the keys within so many positions of a query; `after=0` alone is the causal mask.

    `first` is the position of the first query among the keys, for all items or for each.
    """

    def seen(item: Dim, _: Dim, row: Dim, column: Dim) -> Expr:
        here = expr.position(row) + (first[item] if isinstance(first, Tensor) else first)
        recent = expr.TRUE if before is None else here - before <= column
        return recent & (expr.TRUE if after is None else here + after >= column)

    return seen


def length_mask(lengths: Tensor, batch: Dim) -> Mask:
    """Show each item its first so many keys."""
    lengths = per_item(lengths, batch)
    return lambda item, _head, _row, column: lengths[item] > column


def per_item(numbers: Tensor, batch: Dim) -> Tensor:
    """Return one int64 for each item of the batch."""
    if not numbers.dtype.is_integer:
        raise ModelError(f"lengths must be integers, not {numbers.dtype}")
    return cast(reshape(numbers, [batch]), DType.int64)


# Heads


def split_heads(x: Tensor, heads: Dim | None) -> Tensor:
    """From [batch, positions, heads * features]."""
    require_rank(x, 3, 3)
    if heads is None or dims.at_most(heads, 0):
        raise ModelError(f"the count of heads must be positive, but is {heads}")
    batch, length, width = x.shape
    return transpose(reshape(x, (batch, length, heads, width // heads)), [0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return reshape(transpose(x, [0, 2, 1, 3]), (batch, length, heads * width))


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Apply a rotary embedding; `cos` and `sin` broadcast to [batch, positions, pairs].

    A pair is two neighbouring features if `interleaved`, and else two that lie `pairs` apart.
    Features after the last pair are kept.
    """
    require_rank(x, 4, 4)
    graph, dtype = x.graph, float_dtype(x, cos, sin)
    batch, _, length, width = x.shape
    pairs = cos.shape[-1] if cos.rank else 1
    cos, sin = (broadcast_to(table, (batch, length, pairs)) for table in (cos, sin))
    graph.require(expr.at_most(2 * pairs, width), "{} pairs exceed a head of {}", pairs, width)

    def element(item: Dim, head: Dim, position: Dim, feature: Dim) -> Expr:
        if interleaved:
            pair, half = dims.floordiv(feature, 2), dims.mod(feature, 2)
            partner = 2 * pair + 1 - half
        else:
            pair, half = dims.mod(feature, pairs), dims.floordiv(feature, pairs)
            partner = pair + (1 - half) * pairs
        own, other = x[item, head, position, feature], x[item, head, position, partner]
        turn = expr.select(expr.equal(half, 0), -other, other) * sin[item, position, pair]
        turned = own * cos[item, position, pair] + turn
        return expr.branch(expr.less(feature, 2 * pairs), turned, own)

    return graph.map(x.shape, dtype, element)
