"""The grouped GEMM of a mixture of experts: each run of rows has a matrix of its own."""

from __future__ import annotations

from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, require_rank, same_shape, same_size
from planish.ops.core.scans import cumulative

_TILE_HEIGHTS = (64, 16)


def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply the rows of `x` from `ends[g - 1]` to `ends[g]` by `weights[g]`.

    Rows past the last end give zeros. Each group is padded to whole tiles of rows, so that one
    batched matmul does the work, with a shape that does not depend on the routing.
    """
    require_rank(x, 2, 2)
    require_rank(weights, 3, 3)
    graph, rows, (groups, _, width) = x.graph, x.shape[0], weights.shape
    same_shape(graph, ends.shape, [groups], "the counts of groups")
    depth = same_size(graph, x.shape[1], weights.shape[1], "the inner sizes of a matmul")
    dtype = float_dtype(x, weights)
    enough = (
        n for n in _TILE_HEIGHTS if graph.decide(expr.at_most(n * groups, 2 * rows), likely=False)
    )
    height = next(enough, 1)

    def multiplied(tiles: Tensor, owners: Tensor) -> Tensor:
        def element(tile: Dim, row: Dim, column: Dim) -> Expr:
            group = expr.computed(owners[tile], groups)
            return reductions.dot(
                [depth], lambda k: (tiles[tile, row, k], weights[group, k, column]), dtype
            )

        return graph.map((*tiles.shape[:2], width), dtype, element)

    # Ends that are out of order or out of range must not lead outside a tensor.
    ends = graph.map(
        [groups], DType.int64, lambda g: expr.clip(expr.cast(ends[g], DType.int64), 0, rows)
    )
    ends = cumulative(Op.max, ends, 0)
    owners = _owners(ends, rows)
    if height == 1:
        results = multiplied(graph.map((rows, 1, depth), dtype, lambda r, _, k: x[r, k]), owners)
        return graph.map(
            (rows, width),
            dtype,
            lambda r, c: expr.select(ends[groups - 1] > r, results[r, 0, c], 0),
        )

    count = dims.floordiv(rows, height) + groups
    sizes = graph.map(
        [groups], DType.int64, lambda g: (ends[g] - ends.padded([g - 1]) + height - 1) / height
    )
    tile_ends = cumulative(Op.add, sizes, 0)
    tile_owners = _owners(tile_ends, count)
    padding = graph.map(
        [groups], DType.int64, lambda g: tile_ends.padded([g - 1]) * height - ends.padded([g - 1])
    )

    def gathered(tile: Dim, row: Dim, k: Dim) -> Expr:
        source = tile * height + row - padding[expr.computed(tile_owners[tile], groups)]
        return x[expr.computed(expr.minimum(source, rows - 1), rows), k]

    results = multiplied(graph.map((count, height, depth), dtype, gathered), tile_owners)

    def scattered(row: Dim, column: Dim) -> Expr:
        place = padding[expr.computed(owners[row], groups)] + row
        at = expr.computed(place, count * height)
        found = results[dims.floordiv(at, height), dims.mod(at, height), column]
        return expr.select(ends[groups - 1] > row, found, 0)

    return graph.map((rows, width), dtype, scattered)


def _owners(ends: Tensor, count: Dim) -> Tensor:
    """Return the group of each item. The last group takes all that are past its end."""

    def owner(item: Dim) -> Expr:
        return reductions.reduce(
            Op.add, [ends.size - 1], lambda g: expr.cast(ends[g] <= item, DType.int64)
        )

    return ends.graph.map([count], DType.int64, owner)
