"""Sorting, and finding the greatest and the least. Of equal elements, the first comes first."""

from __future__ import annotations

from collections.abc import Sequence

from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Value
from planish.ir.graph import Sort
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of
from planish.ops.core.elementwise import same_value
from planish.ops.core.indexing import gather_elements
from planish.ops.core.reduction import reduce
from planish.ops.core.views import reshape, squeeze, strided, with_item


def argsort(x: Tensor, axis: int, *, descending: bool = False, needed: int | None = None) -> Tensor:
    """NaN is the greatest. With `needed`, indices after so many are undefined."""
    body = x[dims.axes(x.shape)]
    node = Sort(Value(DType.int64, x.shape), body, axis_of(axis, x.rank), descending, needed)
    return x.graph.emit(node)[0]


def top_k(x: Tensor, k: Dim, axis: int, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Return the values, in order, and their indices."""
    graph, axis = x.graph, axis_of(axis, x.rank)
    size = x.shape[axis]
    graph.require(expr.in_range([k], [size + 1]), "cannot take {} of {} elements", k, size)
    if k == 1 and largest:
        indices = arg_extreme(Op.max, x, axis)
    else:
        order = argsort(x, axis, descending=largest, needed=_upper_bound(k))
        indices = strided(order, {axis: (0, dims.maximum(k, 0), 1)})
    return gather_elements(x, indices, axis), indices


def _upper_bound(k: Dim) -> int | None:
    """Exporters spell "at most 1000" as `min(1000, size)`."""
    sides = k.children if isinstance(k, dims.Min) else (k,)
    return next((max(side, 1) for side in sides if isinstance(side, int)), None)


def arg_extreme(op: Op, x: Tensor, axis: int, *, keep: bool = True, last: bool = False) -> Tensor:
    """Return where the `min` or the `max` is, or as in NumPy where a NaN is."""
    axis = axis_of(axis, x.rank)
    positions = _position_of_extreme(op, x, axis, last=last)
    possible = expr.less(0, x.shape[axis]) | expr.equal(positions.size, 0)
    x.graph.require(possible, f"axis {axis} of {{}} is empty, so it has no {op}", x.shape)
    return positions if keep else squeeze(positions, [axis])


def _position_of_extreme(op: Op, x: Tensor, axis: int, *, last: bool) -> Tensor:
    size, extreme = x.shape[axis], reduce(op, x, [axis])

    def element(*index: Dim) -> Expr:
        def candidate(at: Dim) -> Expr:
            found = same_value(x[with_item(index, axis, at)], extreme[index])
            return expr.select(found, at, -1 if last else size)

        return reductions.reduce(Op.max if last else Op.min, [size], candidate)

    return x.graph.map(extreme.shape, DType.int64, element)


def hardmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Put 1 at the first maximum over some adjacent axes, and 0 elsewhere."""
    first, last = axis_of(axes[0], x.rank), axis_of(axes[-1], x.rank)
    groups = x.shape[:first], x.shape[first : last + 1], x.shape[last + 1 :]
    rows = reshape(x, [*map(dims.product, groups)])
    peaks = _position_of_extreme(Op.max, rows, 1, last=False)
    marked = x.graph.map(
        rows.shape,
        x.dtype,
        lambda a, i, b: expr.cast(expr.equal(peaks[a, 0, b], i), x.dtype.compute),
    )
    return reshape(marked, x.shape)
