"""Non-maximum suppression."""

from __future__ import annotations

import math
from collections.abc import Sequence

from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, require_rank, same_shape
from planish.ops.core.creation import pick
from planish.ops.core.ordering import suppress
from planish.ops.core.selection import nonzero


def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Dim,
    overlap_limit: Expr,
    least_score: Expr | None,
    *,
    centered: bool = False,
) -> Tensor:
    """Return a row of [item, class, box] for each box that is kept, at most `most` of a class.

    `boxes` is [items, boxes, 4]: two opposite corners, or a centre and two sizes. `scores` is
    [items, classes, boxes]. A box must score above `least_score`.
    """
    graph = boxes.graph
    float_dtype(boxes, scores)
    require_rank(scores, 3, 3)
    items, _, count = scores.shape
    same_shape(graph, boxes.shape, (items, count, 4), "the shapes of boxes and scores")

    def rank(*index: Dim) -> Expr:
        score = scores[index]
        if least_score is None:
            return expr.select(expr.is_nan(score), math.inf, score)
        return expr.select(score > least_score, score, math.nan)

    def corners(item: Dim, box: Dim) -> list[Expr]:
        p, q, r, s = (boxes[item, box, part] for part in range(4))
        if centered:
            return [p - r / 2, q - s / 2, p + r / 2, q + s / 2]
        return [f(*pair) for f in (expr.minimum, expr.maximum) for pair in ((p, r), (q, s))]

    def excludes(earlier: Dim, item: Dim, _: Dim, box: Dim) -> Expr:
        return _overlaps(corners(item, earlier), corners(item, box), overlap_limit)

    most = dims.maximum(dims.minimum(most, count), 0)
    kept = suppress(graph, scores.shape, rank, excludes, most)
    places = nonzero(graph.map(kept.shape, DType.bool, lambda *index: kept[index] >= 0))

    def element(row: Dim, column: Dim) -> Expr:
        b, c, k = (expr.computed(places[axis, row], kept.shape[axis]) for axis in range(3))
        return pick([b, c, kept[b, c, k]], column)

    return graph.map((places.shape[1], 3), DType.int64, element)


def _overlaps(a: Sequence[Expr], b: Sequence[Expr], limit: Expr) -> Expr:
    """A box is its least corner and then its greatest."""
    height, width = (expr.minimum(a[k + 2], b[k + 2]) - expr.maximum(a[k], b[k]) for k in (0, 1))
    shared = expr.maximum(height, 0) * expr.maximum(width, 0)
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return (shared > 0) & (shared / (first + second - shared) > limit)
