"""Linear models, support vector machines and probability calibration."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations

import numpy as np

from planish.errors import ModelError
from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Expr
from planish.ir.reductions import reduce
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice, require_rank, same_size
from planish.ops.core import control, elementwise, linear, reduction
from planish.ops.core.creation import full
from planish.ops.core.elementwise import pointwise
from planish.ops.core.views import transpose
from planish.ops.nn import activations

_TINY = 1e-7


def affine(x: Tensor, rows: Array, offsets: Sequence[float]) -> Tensor:
    """Return each row of `x` times each of `rows`, plus its offset if there are any."""
    scores = linear.matmul(x, x.graph.weight(np.ascontiguousarray(rows.T, x.dtype.numpy)))
    if not offsets:
        return scores
    return elementwise.apply(Op.add, scores, x.graph.constant(offsets, x.dtype))


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Between each row of `a` and each of `b`. A matmul does most of the work."""
    require_rank(a, 2, 2)
    first, second = (reduction.reduce(Op.add, x, [1], before=lambda y: y * y) for x in (a, b))
    dots, second = linear.matmul(a, transpose(b, [1, 0])), transpose(second, [1, 0])
    return pointwise(lambda x, y, dot: expr.maximum(x + y - 2 * dot, 0), first, second, dots)


def two_sided(score: Tensor, *, total: float) -> Tensor:
    """Expand a binary score into two columns: `total` minus the score, and the score."""
    return score.graph.map(
        (score.shape[0], 2),
        score.dtype,
        lambda n, side: expr.select(expr.equal(side, 0), total - score[n, 0], score[n, 0]),
    )


def softmax_of_nonzero(scores: Tensor) -> Tensor:
    """A score of zero takes no share."""
    weights = pointwise(
        lambda x, peak: expr.select(abs(x) > _TINY, expr.apply(Op.exp, x - peak), 0),
        scores,
        reduction.reduce(Op.max, scores, [-1]),
    )
    return elementwise.divide(weights, reduction.reduce(Op.add, weights, [-1]))


def probit(p: Expr) -> Expr:
    """By Winitzki's approximation of the inverse of erf, which exported models are tested with."""
    x, shape = 2 * p - 1, 0.147
    log = expr.apply(Op.log, (1 - x) * (1 + x))
    middle = 2 / (math.pi * shape) + log / 2
    size = expr.apply(Op.sqrt, expr.apply(Op.sqrt, middle * middle - log / shape) - middle)
    return expr.select(x < 0, -size, size) * math.sqrt(2)


@dataclass(frozen=True)
class SvmKernel:
    kind: str
    gamma: float = 0
    offset: float = 0
    degree: float = 0

    def between(self, x: Tensor, vectors: Array) -> Tensor:
        """Return the kernel of each row of `x` with each vector."""
        if self.kind == "rbf":
            return self._radial(x, x.graph.weight(np.ascontiguousarray(vectors.T)))
        functions: dict[str, Callable[[Expr], Expr]] = {
            "linear": lambda dot: dot,
            "poly": lambda dot: expr.apply(Op.pow, self.gamma * dot + self.offset, self.degree),
            "sigmoid": lambda dot: expr.apply(Op.tanh, self.gamma * dot + self.offset),
        }
        return pointwise(choice("kernel", self.kind, functions), affine(x, vectors, ()))

    def _radial(self, x: Tensor, columns: Tensor) -> Tensor:
        features = same_size(x.graph, x.shape[1], columns.shape[0], "the counts of features")

        def element(row: Dim, vector: Dim) -> Expr:
            def square(k: Dim) -> Expr:
                return (x[row, k] - columns[k, vector]) * (x[row, k] - columns[k, vector])

            return expr.apply(Op.exp, reduce(Op.add, [features], square) * -self.gamma)

        return x.graph.map((x.shape[0], columns.shape[1]), x.dtype, element)


def pairwise_scores(
    kernels: Tensor, coefficients: Array, counts: Sequence[int], offsets: Sequence[float]
) -> Tensor:
    """Score each pair of classes, as libsvm does. Each class has `counts` of the vectors."""
    ends = [*accumulate(counts)]
    own = [slice(end - count, end) for end, count in zip(ends, counts, strict=True)]
    pairs = [*combinations(range(len(counts)), 2)]
    if len(offsets) != len(pairs) or len(coefficients) != len(counts) - 1:
        raise ModelError(f"the offsets or the coefficients do not suit {len(counts)} classes")
    rows = np.zeros((len(pairs), ends[-1]), coefficients.dtype)
    for row, (i, j) in zip(rows, pairs, strict=True):
        row[own[i]], row[own[j]] = coefficients[j - 1, own[i]], coefficients[i, own[j]]
    return affine(kernels, rows, offsets)


def _against(first: Tensor, classes: int) -> Tensor:
    """Expand pairwise probabilities into a matrix [row, i, j] of i against j, 0 on the diagonal."""
    places = np.zeros((classes, classes), np.int64)
    places[np.triu_indices(classes, 1)] = range(classes * (classes - 1) // 2)
    pairs = first.graph.weight(places + places.T)

    def element(row: Dim, i: Dim, j: Dim) -> Expr:
        share = first[row, expr.computed(pairs[i, j], first.shape[1])]
        return expr.select(expr.equal(i, j), 0, expr.select(expr.less(i, j), share, 1 - share))

    return first.graph.map((first.shape[0], classes, classes), first.dtype, element)


def votes(scores: Tensor, classes: int) -> Tensor:
    won = pointwise(lambda score: expr.cast(score > 0, score.dtype), scores)
    return reduction.reduce(Op.add, _against(won, classes), [2], keep=False)


def coupled_probabilities(
    scores: Tensor, classes: int, slopes: Sequence[float], offsets: Sequence[float]
) -> Tensor:
    """Platt scaling of each pair, then the second coupling method of Wu, Lin and Weng (2004)."""
    graph, real, shape = scores.graph, scores.dtype, (scores.shape[0], classes)

    def chance(score: Expr, slope: Expr, offset: Expr) -> Expr:
        p = activations.sigmoid(-(score * slope + offset))
        return expr.clip(p, _TINY, 1 - _TINY)

    platt = (graph.constant(each, real) for each in (slopes, offsets))
    r = _against(pointwise(chance, scores, *platt), classes)

    def coupling(n: Dim, i: Dim, j: Dim) -> Expr:
        diagonal = reduce(Op.add, [classes], lambda k: r[n, k, i] * r[n, k, i])
        return expr.select(expr.equal(i, j), diagonal, -r[n, j, i] * r[n, i, j])

    q = graph.map(r.shape, real, coupling)

    def gaps(p: Tensor) -> Tensor:
        qp = graph.map(
            shape, real, lambda n, i: reduce(Op.add, [classes], lambda j: q[n, i, j] * p[n, j])
        )
        mean = reduction.reduce(Op.add, elementwise.apply(Op.mul, p, qp), [1])
        return elementwise.apply(Op.sub, mean, qp)

    def adjust(t: Dim, p: Tensor) -> control.LoopStep:
        gap = gaps(p)

        def element(n: Dim, i: Dim) -> Expr:
            change = gap[n, t] / q[n, t, t]
            return (p[n, i] + expr.select(expr.equal(i, t), change, 0)) / (1 + change)

        return control.LoopStep([graph.map(shape, real, element)])

    def sweep(_: Dim, p: Tensor) -> control.LoopStep:
        is_off = pointwise(lambda gap: abs(gap) >= 0.005 / classes, gaps(p), dtype=DType.bool)
        unsettled = reduction.reduce(Op.max, is_off, [1])
        [swept], _stacked = control.loop(graph, classes, [p], adjust)
        go_on = reduction.reduce(Op.max, unsettled, [0, 1])
        return control.LoopStep([elementwise.where(unsettled, swept, p)], go_on=go_on)

    even = full(graph, shape, real, 1 / classes)
    [settled], _ = control.loop(graph, max(100, classes), [even], sweep)
    return settled
