"""Attention under each spelling of causal, sliding and padding masks."""

import math

import ml_dtypes
import numpy as np
from support.built import Built

from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ops.core.elementwise import pointwise
from planish.ops.nn import attention


def by_positions(q, k, seen, fill):
    """A stored mask, made of ranges as transformers makes it."""
    graph, past = q.graph, k.shape[2] - q.shape[2]
    keys = graph.map([k.shape[2]], DType.int64, expr.position)
    queries = graph.map([q.shape[2]], DType.int64, lambda i: expr.position(i + past))
    shape = [q.shape[2], k.shape[2]]
    mask = graph.map(shape, DType.bool, lambda i, j: seen(queries[i], keys[j]))
    fill = float(ml_dtypes.finfo(q.dtype.numpy).min) if fill is None else fill
    added = pointwise(lambda x: expr.select(x, expr.const(0, q.dtype), fill), mask, dtype=q.dtype)
    return _fed(q, k, added)


def _fed(q, k, mask):
    return attention.stored_mask(mask, attention.score_shape(q, k))


def _causal(q, k):
    return attention.window_mask(k.shape[2] - q.shape[2], None, 0)


def _alibi(item, head, row, column):
    return expr.as_expr(column * (head + 1), DType.float32) / 64


MASKS = {
    "causal": lambda q, k: [_causal(q, k)],
    "window": lambda q, k: [attention.window_mask(0, 100, 20)],
    "alibi": lambda q, k: [_causal(q, k), _alibi],
    "positions": lambda q, k: [by_positions(q, k, lambda i, j: (j <= i) & (i - j < 150), None)],
    "strict": lambda q, k: [by_positions(q, k, lambda i, j: ~(j >= i - 40), -math.inf)],
    "strict finite": lambda q, k: [by_positions(q, k, lambda i, j: j < i - 40, None)],
    "chunks": lambda q, k: [by_positions(q, k, lambda i, j: expr.equal(i / 96, j / 96), None)],
    "lengths": lambda q, k, lengths: [attention.length_mask(lengths, q.shape[0])],
    "fed": lambda q, k, mask: [_fed(q, k, mask)],
    "causal fed": lambda q, k, mask: [_causal(q, k), _fed(q, k, mask)],
}


def masked(name, dtype="float16", *, queries, keys, heads=(1, 1), head=16, batch=1, **others):
    def function(q, k, v, **fed):
        return attention.attend(q, k, v, MASKS[name](q, k, **fed)).output

    cached = (dtype, [batch, heads[1], keys, head])
    return Built(
        function, q=(dtype, [batch, heads[0], queries, head]), k=cached, v=cached, **others
    )


def awkward_mask(queries, keys, dtype):
    """A sliding window, in which some rows have holes, biases or no key at all."""
    lowest = ml_dtypes.finfo(dtype).min
    distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    mask = np.where((distance >= 0) & (distance < 200), 0, lowest).astype(dtype)
    mask[1], mask[2], mask[3, -1], mask[4, -1] = -np.inf, lowest, np.nan, np.inf
    mask[5, 0], mask[-1, -70], mask[-2, -80] = 2, lowest, -1.5
    return mask
