"""Triangular solves, made of matmuls and the inverses of small diagonal blocks."""

from __future__ import annotations

from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, require_rank, same_size
from planish.ops.core import views
from planish.ops.core.elementwise import apply, cast
from planish.ops.core.linear import matmul

_LARGEST_BLOCK = 64


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, unit_diagonal: bool) -> Tensor:
    """Return the `x` of `a @ x == b`. The other triangle of `a` is never read."""
    require_rank(a, 2)
    require_rank(b, 2)
    graph, dtype = a.graph, float_dtype(a, b)
    for side in (a.shape[-1], b.shape[-2]):
        same_size(graph, a.shape[-2], side, "the sides of a triangular system")
    if upper:
        a, b = views.flip(views.flip(a, -1), -2), views.flip(b, -2)
    size = graph.static(a.shape[-1])
    x = _solve_lower(cast(a, dtype.compute), cast(b, dtype.compute), size, unit_diagonal)
    return cast(views.flip(x, -2) if upper else x, dtype)


def _solve_lower(a: Tensor, b: Tensor, size: int, unit_diagonal: bool) -> Tensor:
    if size <= _LARGEST_BLOCK:
        return matmul(_inverse(a, size, unit_diagonal), b)
    half = _LARGEST_BLOCK * ((size - 1) // _LARGEST_BLOCK + 1 >> 1)
    sizes = [half, size - half]
    (top, bottom), (b_top, b_bottom) = (views.split(each, -2, sizes) for each in (a, b))
    left, right = views.split(bottom, -1, sizes)
    first = _solve_lower(views.split(top, -1, sizes)[0], b_top, half, unit_diagonal)
    rest = apply(Op.sub, b_bottom, matmul(left, first))
    return views.concat([first, _solve_lower(right, rest, size - half, unit_diagonal)], -2)


def _inverse(a: Tensor, size: int, unit_diagonal: bool) -> Tensor:
    """Start from the diagonal's own inverse, and double the inverted blocks until one is left."""
    graph, batch, padded = a.graph, a.shape[:-2], 1 << (size - 1).bit_length()

    def reciprocal(*index: Dim) -> Expr | int:
        *item, at, _, _ = index
        return 1 if unit_diagonal else 1 / a.padded([*item, at, at], 1)

    blocks = graph.map((*batch, padded, 1, 1), a.dtype, reciprocal)
    while blocks.shape[-3] != 1:
        blocks = _doubled(a, blocks)
    return graph.map((*batch, size, size), a.dtype, lambda *i: blocks[*i[:-2], 0, *i[-2:]])


def _doubled(a: Tensor, blocks: Tensor) -> Tensor:
    """The inverse of [[P, 0], [C, Q]] has inv(P) and inv(Q), and -inv(Q) C inv(P) below."""
    *batch, count, side, _ = blocks.shape
    graph, shape = a.graph, (*batch, dims.floordiv(count, 2), side, side)

    def right_half(*index: Dim) -> Expr:
        *item, pair, row, column = index

        def term(k: Dim) -> Expr:
            below = a.padded([*item, (2 * pair + 1) * side + row, 2 * pair * side + k])
            return below * blocks[*item, 2 * pair, k, column]

        return reductions.reduce(Op.add, [side], term)

    def corner(*index: Dim) -> Expr:
        *item, pair, row, column = index
        return -reductions.reduce(
            Op.add,
            [side],
            lambda k: blocks[*item, 2 * pair + 1, row, k] * half[*item, pair, k, column],
        )

    def joined(*index: Dim) -> Expr:
        *item, pair, row, column = index
        down, across = (dims.floordiv(i, side) for i in (row, column))
        inner = dims.mod(row, side), dims.mod(column, side)
        off_diagonal = expr.select(expr.less(across, down), corners[*item, pair, *inner], 0)
        diagonal = blocks[*item, 2 * pair + down, *inner]
        return expr.select(expr.equal(down, across), diagonal, off_diagonal)

    half = graph.map(shape, a.dtype, right_half)
    corners = graph.map(shape, a.dtype, corner)
    return graph.map((*shape[:-2], 2 * side, 2 * side), a.dtype, joined)
