"""Non-maximum suppression.

Boxes are judged in blocks, best first, so memory does not grow with the square of their count and
the work ends as soon as enough are kept. Within a block the greedy choice is found as a fixed
point: a box stays if no earlier box that stays overlaps it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.reductions import reduce
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, only_size, require_rank, same_shape
from planish.ops.core import control
from planish.ops.core.creation import full, pick
from planish.ops.core.ordering import argsort
from planish.ops.core.scans import cumulative
from planish.ops.core.scatter import scatter
from planish.ops.core.selection import nonzero

_BLOCK = 256
_FIELDS = 5
"""What is held of a box: its least corner, its greatest corner and its area."""

_COUNT = DType.int64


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
    groups, count = scores.shape[:2], scores.shape[2]
    same_shape(graph, boxes.shape, (groups[0], count, 4), "the shapes of boxes and scores")
    order = argsort(_ranking(scores, least_score), 2, descending=True)
    candidates = full(graph, groups, _COUNT, count)
    if least_score is not None:
        candidates, count = _above(scores, least_score)
    most = dims.maximum(dims.minimum(most, count), 0)
    ranked = _ranked(boxes, order, count, centered=centered)
    blocks = dims.ceildiv(count, _BLOCK)
    start = [full(graph, (*groups, most), _COUNT, 0), full(graph, groups, _COUNT, 0)]
    step = partial(_judge_block, ranked, candidates, overlap_limit)
    (kept, totals), _ = control.loop(graph, blocks, start, step)
    places = nonzero(graph.map(kept.shape, DType.bool, lambda b, c, k: totals[b, c] > k))

    def element(row: Dim, column: Dim) -> Expr:
        b, c, k = (expr.computed(places[axis, row], kept.shape[axis]) for axis in range(3))
        return pick([b, c, order[b, c, expr.computed(kept[b, c, k], count)]], column)

    return graph.map((places.shape[1], 3), _COUNT, element)


def _ranking(scores: Tensor, least: Expr | None) -> Tensor:
    """NaN sorts first, but is above no threshold."""
    if least is None:
        return scores
    return scores.graph.map(
        scores.shape,
        scores.dtype.compute,
        lambda *i: expr.select(scores[i] > least, scores[i], least),
    )


def _above(scores: Tensor, least: Expr) -> tuple[Tensor, Dim]:
    """Return how many scores of each class are above `least`, and the greatest such count."""
    graph, (*groups, count) = scores.graph, scores.shape
    counts = graph.map(
        groups,
        _COUNT,
        lambda b, c: reduce(Op.add, [count], lambda k: expr.cast(scores[b, c, k] > least, _COUNT)),
    )
    greatest = expr.maximum(reduce(Op.max, groups, lambda *i: counts[i]), 0)
    return counts, dims.maximum(only_size(full(graph, (), _COUNT, greatest)), 0)


def _ranked(boxes: Tensor, order: Tensor, count: Dim, *, centered: bool) -> Tensor:
    """Return the fields of the first `count` boxes of each class: [items, classes, field, box]."""

    def element(b: Dim, c: Dim, field: Dim, k: Dim) -> Expr:
        box = expr.computed(order[b, c, k], boxes.shape[1])
        p, q, r, s = (boxes[b, box, part] for part in range(4))
        if centered:
            corners = [p - r / 2, q - s / 2, p + r / 2, q + s / 2]
        else:
            corners = [f(*pair) for f in (expr.minimum, expr.maximum) for pair in ((p, r), (q, s))]
        area = (corners[2] - corners[0]) * (corners[3] - corners[1])
        return pick([*corners, area], field, area.dtype)

    return boxes.graph.map((*order.shape[:2], _FIELDS, count), boxes.dtype.compute, element)


def _overlaps(a: Sequence[Expr], b: Sequence[Expr], limit: Expr) -> Expr:
    height, width = (expr.minimum(a[k + 2], b[k + 2]) - expr.maximum(a[k], b[k]) for k in (0, 1))
    shared = expr.maximum(height, 0) * expr.maximum(width, 0)
    return (shared > 0) & (shared / (a[4] + b[4] - shared) > limit)


def _judge_block(
    ranked: Tensor, candidates: Tensor, limit: Expr, block: Dim, kept: Tensor, totals: Tensor
) -> control.Step:
    """`kept` has the ranks of the boxes kept so far in each class, and `totals` their count."""
    graph, count, most = ranked.graph, ranked.shape[3], kept.shape[2]
    first = block * _BLOCK
    shape = (*totals.shape, dims.maximum(dims.minimum(count - first, _BLOCK), 0))

    def box(b: Dim, c: Dim, rank: Dim) -> list[Expr]:
        return [ranked[b, c, field, rank] for field in range(_FIELDS)]

    def is_open(b: Dim, c: Dim, k: Dim) -> Expr:
        def suppresses(m: Dim) -> Expr:
            earlier = box(b, c, expr.computed(kept[b, c, m], count))
            return (totals[b, c] > m) & _overlaps(earlier, box(b, c, first + k), limit)

        suppressed = reduce(Op.max, [dims.minimum(most, first)], suppresses)
        return (candidates[b, c] > first + k) & ~suppressed

    def clashes(b: Dim, c: Dim, j: Dim, k: Dim) -> Expr:
        return expr.less(j, k) & _overlaps(box(b, c, first + j), box(b, c, first + k), limit)

    stays = _settle(
        graph.map(shape, DType.bool, is_open), graph.map((*shape, shape[2]), DType.bool, clashes)
    )
    running = cumulative(
        Op.add, graph.map(shape, _COUNT, lambda *i: expr.cast(stays[i], _COUNT)), 2
    )
    slots = graph.map(shape, _COUNT, lambda b, c, k: totals[b, c] + running[b, c, k] - 1)
    kept = scatter(
        kept,
        graph.map(shape, _COUNT, lambda b, c, k: first + k),
        lambda b, c, k: [b, c, slots[b, c, k]],
        only=lambda *i: stays[i] & (slots[i] < most),
        from_end=False,
    )
    after = graph.map(
        totals.shape, _COUNT, lambda b, c: expr.minimum(slots[b, c, shape[2] - 1] + 1, most)
    )
    unfinished = reduce(
        Op.max, after.shape, lambda *i: (after[i] < most) & (candidates[i] > first + _BLOCK)
    )
    return control.Step([kept, after], go_on=full(graph, (), DType.bool, unfinished))


def _settle(is_open: Tensor, clashes: Tensor) -> Tensor:
    """Each round settles at least one more box, and most often all that are left."""
    graph, shape = is_open.graph, is_open.shape

    def round_(_: Dim, before: Tensor) -> control.Step:
        def stays(b: Dim, c: Dim, k: Dim) -> Expr:
            beaten = reduce(Op.max, shape[2:], lambda j: before[b, c, j] & clashes[b, c, j, k])
            return is_open[b, c, k] & ~beaten

        after = graph.map(shape, DType.bool, stays)
        changed = reduce(Op.max, shape, lambda *i: after[i] ^ before[i])
        return control.Step([after], go_on=full(graph, (), DType.bool, changed))

    return control.loop(graph, shape[2], [is_open], round_)[0][0]
