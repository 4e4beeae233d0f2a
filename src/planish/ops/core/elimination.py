"""Determinants and inverses, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, require_rank, same_size
from planish.ops.core import control
from planish.ops.core.creation import eye, full
from planish.ops.core.elementwise import broadcast_to, cast
from planish.ops.core.ordering import arg_extreme
from planish.ops.core.views import concat, strided

_LARGEST_IN_ONE_LOOP = 96


def determinant(x: Tensor) -> Tensor:
    """Return the determinant of each matrix in the last two axes."""
    require_rank(x, 2)
    graph, wide, batch = x.graph, float_dtype(x).compute, x.shape[:-2]
    size = same_size(graph, x.shape[-2], x.shape[-1], "the sides of the matrix")
    if size == 0:
        return full(graph, batch, x.dtype, 1)

    def eliminate(step: Dim, matrix: Tensor, so_far: Tensor) -> control.LoopStep:
        pivots, size = _pivots(matrix, step), matrix.shape[-1]

        def in_pivot_row(item: tuple[Dim, ...], column: Dim) -> Expr:
            return matrix[*item, expr.computed(pivots[item], size), column]

        def reduced(*index: Dim) -> Expr:
            """The pivot's row takes that of this step, which is never read again."""
            item, (row, column) = index[:-2], index[-2:]
            source = expr.computed(expr.select(expr.equal(pivots[item], row), step, row), size)
            pivot = in_pivot_row(item, step)
            factor = expr.select(expr.equal(pivot, 0), 0, matrix[*item, source, step] / pivot)
            return matrix[*item, source, column] - factor * in_pivot_row(item, column)

        def multiplied(*item: Dim) -> Expr:
            pivot = expr.cast(in_pivot_row(item, step), so_far.dtype)
            return so_far[item] * expr.select(expr.equal(pivots[item], step), pivot, -pivot)

        return control.LoopStep(
            [graph.map(matrix.shape, wide, reduced), graph.map(batch, so_far.dtype, multiplied)]
        )

    matrix, result = cast(x, wide), full(graph, batch, DType.float64, 1)
    while isinstance(size, int) and size > _LARGEST_IN_ONE_LOOP:  # Drop what has been eliminated.
        steps, size = size // 3, size - size // 3
        (matrix, result), _ = control.loop(graph, steps, [matrix, result], eliminate)
        matrix = strided(matrix, dict.fromkeys([x.rank - 2, x.rank - 1], (steps, size, 1)))
    (_, result), _ = control.loop(graph, size, [matrix, result], eliminate)
    return cast(result, x.dtype)


def inverse(x: Tensor) -> Tensor:
    """Invert each matrix in the last two axes. A singular one's inverse is not finite."""
    require_rank(x, 2)
    graph, wide, batch = x.graph, float_dtype(x).compute, x.shape[:-2]
    size = same_size(graph, x.shape[-2], x.shape[-1], "the sides of the matrix")
    if size == 0:
        return x

    def eliminate(step: Dim, matrix: Tensor) -> control.LoopStep:
        pivots = _pivots(matrix, step)

        def reduced(*index: Dim) -> Expr:
            item, (row, column) = index[:-2], index[-2:]
            top = expr.computed(pivots[item], size)
            source = expr.computed(expr.select(expr.equal(pivots[item], row), step, row), size)
            scaled = matrix[*item, top, column] / matrix[*item, top, step]
            rest = matrix[*item, source, column] - matrix[*item, source, step] * scaled
            return expr.select(expr.equal(row, step), scaled, rest)

        return control.LoopStep([graph.map(matrix.shape, wide, reduced)])

    ones = broadcast_to(eye(graph, size, size, wide), (*batch, size, size))
    [solved], _ = control.loop(graph, size, [concat([cast(x, wide), ones], -1)], eliminate)
    return cast(strided(solved, {x.rank - 1: (size, size, 1)}), x.dtype)


def _pivots(matrix: Tensor, step: Dim) -> Tensor:
    """Return the row, from `step` on, with the largest element in that column."""

    def candidate(*index: Dim) -> Expr:
        return expr.select(expr.less(index[-1], step), -1, abs(matrix[*index, step]))

    candidates = matrix.graph.map(matrix.shape[:-1], matrix.dtype, candidate)
    return arg_extreme(Op.max, candidates, -1, keep=False)
