"""Reading at indices that are data. Indices are usually floats, which are truncated."""

from __future__ import annotations

from planish.frontends.mxnet.registry import never_scalar, operator
from planish.ir import expr
from planish.ir.dims import Dim, with_item
from planish.ir.dtypes import DType
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, one_of, same_shape
from planish.ops.core import indexing, views
from planish.ops.core.elementwise import cast, floored_remainder, pointwise


def _positions(indices: Tensor, size: Dim, mode: str) -> Tensor:
    one_of("mode", mode, "clip", "wrap", "raise")
    whole = cast(indices, DType.int64)
    if mode == "clip":
        return pointwise(lambda i: expr.maximum(expr.minimum(i, size - 1), 0), whole)
    if mode == "wrap":
        return pointwise(lambda i: floored_remainder(i, expr.position(size)), whole)
    return whole


@operator("take")
def take(x: Tensor, indices: Tensor, *, axis: int = 0, mode: str = "clip") -> Tensor:
    positions = _positions(indices, x.shape[axis_of(axis, x.rank)], mode)
    return indexing.gather(x, positions, axis, from_end=mode != "raise")


@operator("Embedding")
def embedding(
    ids: Tensor, weight: Tensor, *, input_dim: int, output_dim: int, dtype: str = "float32"
) -> Tensor:
    same_shape(ids.graph, weight.shape, [input_dim, output_dim], "the stored and stated shapes")
    return take(weight, ids)


@operator("pick")
def pick(
    x: Tensor, indices: Tensor, *, axis: int = -1, keepdims: bool = False, mode: str = "clip"
) -> Tensor:
    axis = axis_of(axis, x.rank)
    indices = views.reshape(indices, with_item(x.shape, axis, 1))
    picked = indexing.gather_elements(x, _positions(indices, x.shape[axis], mode), axis)
    return picked if keepdims else never_scalar(views.squeeze(picked, [axis]))


@operator("gather_nd")
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    """The first axis of `indices` runs over the axes of `x`."""
    return never_scalar(indexing.gather_nd(x, views.move_axis(cast(indices, DType.int64), 0, -1)))
