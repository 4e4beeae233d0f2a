"""Attention as exporters spell it."""

import math

from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.reductions import Zeroed
from planish.ir.scalar import Op
from planish.ops.core import elementwise, linear, reduction, views
from planish.ops.core.elementwise import pointwise


def softmax(scores, zeroed):
    weights = reduction.softmax(scores, [-1])
    if zeroed is Zeroed.none:
        return weights
    if zeroed is Zeroed.every_nan:
        return pointwise(lambda p: expr.select(expr.is_nan(p), 0, p), weights)
    is_hidden = pointwise(lambda x: expr.equal(x, -math.inf), scores, dtype=DType.bool)
    is_masked = reduction.reduce(Op.min, is_hidden, [-1], keep=True)
    return pointwise(lambda b, p: expr.select(b, 0, p), is_masked, weights, dtype=weights.dtype)


def attention_weights(q, k, mask=None, *, zeroed=Zeroed.none):
    """`q` and `k` are [batch, length, heads, depth]; `mask` is added to the scores."""
    scores = linear.matmul(views.transpose(q, [0, 2, 1, 3]), views.transpose(k, [0, 2, 3, 1]))
    scores = pointwise(lambda score: score * 0.125, scores)
    if mask is not None:
        scores = elementwise.apply(Op.add, scores, mask)
    return softmax(scores, zeroed)


def attention(q, k, v, mask=None, *, zeroed=Zeroed.none):
    weights = attention_weights(q, k, mask, zeroed=zeroed)
    return linear.matmul(weights, views.transpose(v, [0, 2, 1, 3]))
