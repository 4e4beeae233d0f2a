"""Attention as exporters spell it."""

from planish.ir import expr
from planish.ir.scalar import Op
from planish.ops import elementwise, linear, reduction, views


def attention_weights(q, k, mask=None, *, zero_nan=False):
    """`q` and `k` are [batch, length, heads, depth]; `mask` is added to the scores."""
    scores = linear.matmul(views.transpose(q, [0, 2, 1, 3]), views.transpose(k, [0, 2, 3, 1]))
    scores = elementwise.pointwise(lambda score: score * 0.125, scores)
    if mask is not None:
        scores = elementwise.apply(Op.add, scores, mask)
    weights = reduction.softmax(scores, [-1])
    if zero_nan:
        weights = elementwise.pointwise(lambda p: expr.select(expr.is_nan(p), 0, p), weights)
    return weights


def attention(q, k, v, mask=None, *, zero_nan=False):
    weights = attention_weights(q, k, mask, zero_nan=zero_nan)
    return linear.matmul(weights, views.transpose(v, [0, 2, 1, 3]))
