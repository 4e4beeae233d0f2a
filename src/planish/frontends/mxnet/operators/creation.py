"""Parameters, shapes, and tensors that are made from sizes."""

from __future__ import annotations

import math

from planish.errors import ModelError
from planish.frontends.dataflow.importer import Scope
from planish.frontends.mxnet.registry import Ints, dtype_named, family, ints, operator
from planish.frontends.mxnet.symbols import VARIABLE
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import Array, DType
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import as_shape, axis_of, one_of
from planish.ops.core import creation, views


@operator(VARIABLE)
def parameter(*, value: Array, scope: Scope) -> Tensor:
    return scope.graph.constant(value, name=scope.graph.origin)


@operator("_full")
def full(*, value: float, shape: Ints, dtype: str = "float32", scope: Scope) -> Tensor:
    if not all(sizes := ints(shape) or [0]):
        raise ModelError(f"shape {shape} leaves a size to be inferred, which is not supported")
    return creation.full(scope.graph, sizes, dtype_named(dtype), value)


@family({"_zeros": 0, "_ones": 1})
def zeros_or_ones(value: int, *, shape: Ints, dtype: str = "float32", scope: Scope) -> Tensor:
    return full(value=value, shape=shape, dtype=dtype, scope=scope)


@family({"zeros_like": 0, "ones_like": 1})
def full_like(value: int, x: Tensor) -> Tensor:
    return creation.full(x.graph, x.shape, x.dtype, value)


def _counting(
    graph: Builder, count: Dim, dtype: DType, start: float, step: float, repeat: int
) -> Tensor:
    if repeat < 1:
        raise ModelError(f"repeat must be positive, not {repeat}")
    return graph.map(
        as_shape(graph, [count]),
        dtype,
        lambda i: expr.as_expr(dims.floordiv(i, repeat), dtype) * step + start,
    )


@operator("_arange")
def arange(
    *,
    start: float,
    stop: float | None = None,
    step: float = 1,
    repeat: int = 1,
    infer_range: bool = False,
    dtype: str = "float32",
    scope: Scope,
) -> Tensor:
    if stop is None:
        one_of("infer_range", infer_range, False)
        start, stop = 0, start
    count = math.ceil((stop - start) / step) * repeat
    return _counting(scope.graph, count, dtype_named(dtype), start, step, repeat)


@operator("_contrib_arange_like")
def arange_like(
    x: Tensor, *, start: float = 0, step: float = 1, repeat: int = 1, axis: int | None = None
) -> Tensor:
    shape = x.shape if axis is None else [x.shape[axis_of(axis, x.rank)]]
    return views.reshape(
        _counting(x.graph, dims.product(shape), x.dtype, start, step, repeat), shape
    )


@operator("shape_array")
def shape_array(x: Tensor) -> Tensor:
    return creation.vector(x.graph, x.shape)


@operator("size_array")
def size_array(x: Tensor) -> Tensor:
    return creation.vector(x.graph, [x.size])


@operator("one_hot")
def one_hot(
    indices: Tensor,
    *,
    depth: int,
    on_value: float = 1,
    off_value: float = 0,
    dtype: str = "float32",
) -> Tensor:
    off, on = (indices.graph.constant(value, dtype_named(dtype)) for value in (off_value, on_value))
    return creation.one_hot(indices, depth, -1, off, on)
