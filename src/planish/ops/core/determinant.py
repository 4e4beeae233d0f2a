"""Determinants, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, require_rank, same_size
from planish.ops.core import control
from planish.ops.core.creation import full
from planish.ops.core.elementwise import cast
from planish.ops.core.ordering import arg_extreme


def determinant(x: Tensor) -> Tensor:
    """Of each matrix in the last two axes."""
    require_rank(x, 2)
    graph, wide, batch = x.graph, float_dtype(x).compute, x.shape[:-2]
    size = same_size(graph, x.shape[-2], x.shape[-1], "the sides of the matrix")
    if size == 0:
        return full(graph, batch, x.dtype, 1)

    def eliminate(step: Dim, matrix: Tensor, product: Tensor) -> control.Step:
        def candidate(*index: Dim) -> Expr:
            return expr.select(expr.less(index[-1], step), -1, abs(matrix[*index, step]))

        pivots = arg_extreme(Op.max, graph.map((*batch, size), wide, candidate), -1, keep=False)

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
            pivot = expr.cast(in_pivot_row(item, step), product.dtype)
            return product[item] * expr.select(expr.equal(pivots[item], step), pivot, -pivot)

        return control.Step(
            [graph.map(matrix.shape, wide, reduced), graph.map(batch, product.dtype, multiplied)]
        )

    (_, result), _ = control.loop(
        graph, size, [cast(x, wide), full(graph, batch, DType.float64, 1)], eliminate
    )
    return cast(result, x.dtype)
