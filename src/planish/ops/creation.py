"""Tensors that are made from sizes and scalars."""

from __future__ import annotations

from collections.abc import Sequence

from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Operand
from planish.ir.scalar import Op
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import as_shape, axis_of, common_dtype, only_element, only_size


def full(graph: Builder, shape: Sequence[Dim], dtype: DType, element: Operand) -> Tensor:
    return graph.map(as_shape(graph, shape), dtype, lambda *_: element)


def finite_limits(dtype: DType) -> tuple[float, float]:
    if not dtype.is_float:
        return dtype.limits
    import ml_dtypes  # Slow to import, and most models never need it.

    info = ml_dtypes.finfo(dtype.numpy)
    return float(info.min), float(info.max)


def vector(graph: Builder, elements: Sequence[Operand], dtype: DType = DType.int64) -> Tensor:
    return graph.map([len(elements)], dtype, lambda at: pick(elements, at, dtype))


def pick(items: Sequence[Operand], at: Dim, dtype: DType = DType.int64) -> Expr:
    """Return `items[at]`."""
    result = expr.as_expr(items[-1] if items else 0, dtype)
    for position, item in enumerate(items[:-1]):
        result = expr.select(expr.equal(at, position), item, result)
    return result


def arange(start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    """Count from `start` up to, but not including, `limit`. All three are scalars."""
    graph, dtype = start.graph, common_dtype(start, limit, step)
    first, last, stride = map(only_element, (start, limit, step))
    if dtype.is_float:
        steps = expr.apply(Op.ceil, _wide(last - first) / _wide(stride))
        count = only_size(full(graph, (), DType.int64, expr.cast(steps, DType.int64)))
        graph.require(expr.less(count, 1 << 62), "a range does not end")
    else:
        distance, by = only_size(limit) - only_size(start), only_size(step)
        graph.require(~expr.equal(by, 0), "the step of a range cannot be 0")
        sign = dims.maximum(dims.minimum(by, 1), -1)
        count = dims.ceildiv(distance * sign, dims.maximum(by, -by))
    return graph.map([graph.clamp_size(count)], dtype, lambda i: first + stride * i)


def _wide(x: Expr) -> Expr:
    return expr.cast(x, DType.float64)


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
