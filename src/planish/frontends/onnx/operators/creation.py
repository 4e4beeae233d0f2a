"""Decoders of constants, shapes, ranges and one-hot tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from planish.errors import ModelError
from planish.frontends.limits import check_rank
from planish.frontends.onnx.registry import Context, operator
from planish.frontends.onnx.tensors import dtype_of
from planish.ir import expr
from planish.ir.dtypes import Array, DType
from planish.ops.builder import Tensor
from planish.ops.checks import choice, only_element, only_size, require_rank
from planish.ops.core import creation
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.views import split

_CONSTANT_TYPES = {
    "value": None,
    "sparse_value": None,
    "value_float": DType.float32,
    "value_floats": DType.float32,
    "value_int": DType.int64,
    "value_ints": DType.int64,
    "value_string": DType.string,
    "value_strings": DType.string,
}


@operator("Constant")
def constant(*, node: Context, **attributes: Any) -> Tensor:
    if len(attributes) != 1:
        raise ModelError(f"a constant needs exactly one value, not {list(attributes)}")
    [(name, data)] = attributes.items()
    return node.graph.constant(data, choice("attribute", name, _CONSTANT_TYPES))


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    check_rank(shape.size)
    graph = shape.graph
    fill = graph.constant(np.float32(0) if value is None else value)
    return creation.full(graph, graph.sizes(shape), fill.dtype, only_element(fill))


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return creation.vector(x.graph, x.shape[start:end])


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return creation.full(x.graph, (), DType.int64, x.size)


@operator("Range")
def range_of(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    return creation.arange(start, limit, delta)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require_rank(x, 2, 2)
    rows, columns = x.shape
    return creation.eye(x.graph, rows, columns, dtype_of(dtype) if dtype else x.dtype, k)


@operator("OneHot")
def one_hot(
    indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, node: Context
) -> Tensor:
    size, indices = only_size(cast(depth, DType.int64)), cast(indices, DType.int64)
    if node.opset >= 11:
        indices = pointwise(lambda i: expr.select(i < 0, i + size, i), indices)
    off, on = split(values, 0, [1, 1])
    return creation.one_hot(indices, size, axis, off, on)
