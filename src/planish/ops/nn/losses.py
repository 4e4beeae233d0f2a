"""Losses."""

from __future__ import annotations

from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Fault
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, one_of, require_rank, same_shape
from planish.ops.core.creation import full
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.indexing import resolve
from planish.ops.core.reduction import reduce


def negative_log_likelihood(
    scores: Tensor, labels: Tensor, weights: Tensor | None, ignored: int | None, reduction: str
) -> Tensor:
    """`scores` is [batch, classes, *rest]. `reduction` is "none", "sum" or a weighted "mean"."""
    one_of("reduction", reduction, "none", "sum", "mean")
    require_rank(scores, 2)
    graph, dtype, (batch, classes, *rest) = scores.graph, float_dtype(scores), scores.shape
    same_shape(graph, labels.shape, (batch, *rest), "the shapes of labels and of scored items")
    shares = full(graph, [classes], dtype, 1) if weights is None else weights
    same_shape(graph, shares.shape, [classes], "the counts of weights and of classes")

    def at_label(index: tuple[Dim, ...], scored: bool) -> Expr:
        (label,), ok = resolve([labels[index]], (classes,), from_end=False)
        term = expr.cast(shares[label], dtype.compute)
        term = -scores[index[0], label, *index[1:]] * term if scored else term
        term = expr.check(ok, expr.only_if(ok, term), Fault.index_out_of_range)
        if ignored is None:
            return term
        return expr.branch(expr.equal(expr.cast(labels[index], DType.int64), ignored), 0, term)

    losses = graph.map(labels.shape, dtype.compute, lambda *index: at_label(index, True))
    if reduction != "none":
        losses = reduce(Op.add, losses, range(labels.rank), keep=False)
    if reduction == "mean":
        taken = graph.map(labels.shape, dtype.compute, lambda *index: at_label(index, False))
        total = reduce(Op.add, taken, range(labels.rank), keep=False)
        losses = pointwise(lambda a, b: a / b, losses, total)
    return cast(losses, dtype)
