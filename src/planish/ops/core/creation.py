"""Constant tensors, ranges, identity matrices and one-hot tensors."""

from __future__ import annotations

from collections.abc import Sequence

from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Operand
from planish.ir.scalar import Op
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import as_shape, axis_of, common_dtype, only_element, only_size

_TOO_MANY_STEPS = 1 << 62


def full(graph: Builder, shape: Sequence[Dim], dtype: DType, element: Operand) -> Tensor:
    return graph.map(as_shape(graph, shape), dtype, lambda *_: element)


def finite_limits(dtype: DType) -> tuple[float, float]:
    if not dtype.is_float:
        return dtype.limits
    info = dtype.info
    return float(info.min), float(info.max)


def vector(graph: Builder, elements: Sequence[Operand], dtype: DType = DType.int64) -> Tensor:
    return graph.map([len(elements)], dtype, lambda at: pick(elements, at, dtype))


def pick(items: Sequence[Operand], at: Dim, dtype: DType = DType.int64) -> Expr:
    """Return `items[at]`."""
    result = expr.as_expr(items[-1] if items else 0, dtype)
    for position, item in enumerate(items[:-1]):
        result = expr.select(expr.equal(at, position), item, result)
    return result


def arange(start: Tensor, limit: Tensor, step: Tensor, *, divide_wide: bool = True) -> Tensor:
    """Count from `start` up to, but not including, `limit`. All three are scalars.

    From 0 to 0.3 by 0.1 in float32 is four steps if `divide_wide`, and else three.
    """
    graph, dtype = start.graph, common_dtype(start, limit, step)
    first, last, stride = map(only_element, (start, limit, step))
    if dtype.is_integer and all(map(graph.known_sizes, (start, limit, step))):
        distance, by = only_size(limit) - only_size(start), only_size(step)
        graph.require(~expr.equal(by, 0), "the step of a range cannot be 0")
        sign = dims.maximum(dims.minimum(by, 1), -1)
        count = graph.clamp_size(dims.ceildiv(distance * sign, dims.maximum(by, -by)))
    else:
        if dtype.is_float:
            real = DType.float64 if divide_wide else dtype.compute
            steps = expr.apply(Op.ceil, expr.cast(last - first, real) / expr.cast(stride, real))
        else:
            steps = _whole_steps(*(expr.cast(x, DType.int64) for x in (first, last, stride)))
        steps = expr.cast(expr.clip(steps, 0, _TOO_MANY_STEPS), DType.int64)
        [count] = graph.sizes(full(graph, (), DType.int64, steps), signed=False)
        graph.require(expr.less(count, _TOO_MANY_STEPS), "a range does not end")
    return graph.map([count], dtype, lambda i: first + stride * i)


def _whole_steps(first: Expr, last: Expr, stride: Expr) -> Expr:
    """The distance between two int64s may fit only a uint64."""
    low, high = expr.select(stride < 0, last, first), expr.select(stride < 0, first, last)
    distance, by = (expr.cast(x, DType.uint64) for x in (high - low, abs(stride)))
    steps = expr.select(low < high, (distance - 1) / by + 1, 0)
    return expr.select(expr.equal(stride, 0), _TOO_MANY_STEPS, steps)


def eye(graph: Builder, rows: Dim, columns: Dim, dtype: DType, diagonal: Dim = 0) -> Tensor:
    return graph.map(
        (rows, columns), dtype, lambda i, j: expr.cast(expr.equal(i + diagonal, j), dtype.compute)
    )


def one_hot(indices: Tensor, depth: Dim, axis: int, off: Tensor, on: Tensor) -> Tensor:
    """Add an axis that is the scalar `on` at each index. An index out of range marks nothing."""
    graph, axis = indices.graph, axis_of(axis, indices.rank + 1)

    def element(*index: Dim) -> Expr:
        marked = expr.cast(indices[*index[:axis], *index[axis + 1 :]], DType.int64)
        return expr.select(expr.equal(marked, index[axis]), only_element(on), only_element(off))

    shape = as_shape(graph, [*indices.shape[:axis], depth, *indices.shape[axis:]])
    return graph.map(shape, common_dtype(off, on), element)
