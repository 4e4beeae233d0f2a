"""Reductions, softmax and orderings. Indices come out as floats unless the model says not."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from planish.frontends.mxnet.registry import Ints, dtype_named, family, ints, never_scalar, operator
from planish.ir import expr
from planish.ir.dims import Dim, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import axes_of, axis_of, choice, one_of
from planish.ops.core import ordering, reduction, scans, views
from planish.ops.core.elementwise import cast, pointwise

_OPS = {"sum": Op.add, "prod": Op.mul, "max": Op.max, "min": Op.min}


@family({name: partial(reduction.reduce, op) for name, op in _OPS.items()})
@family({f"{name}_axis": partial(reduction.reduce, _OPS[name]) for name in ("sum", "max", "min")})
@family({"mean": reduction.mean})
def reduce(
    build: Callable[..., Tensor],
    x: Tensor,
    *,
    axis: Ints = None,
    keepdims: bool = False,
    exclude: bool = False,
) -> Tensor:
    named = axes_of(ints(axis), x.rank)
    axes = [each for each in range(x.rank) if not named or (each in named) != bool(exclude)]
    return never_scalar(build(x, axes, keep=bool(keepdims)))


def _as(x: Tensor, dtype: str | None) -> Tensor:
    return x if dtype is None else cast(x, dtype_named(dtype))


@operator("norm")
def norm(
    x: Tensor,
    *,
    ord: int = 2,
    axis: Ints = None,
    out_dtype: str | None = None,
    keepdims: bool = False,
) -> Tensor:
    one_of("ord", ord, 1, 2)
    build = partial(reduction.norm, p=ord, dtype=dtype_named(out_dtype) if out_dtype else None)
    return reduce(build, x, axis=axis, keepdims=keepdims)


def _along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """With no axis, an operator works on all the elements in a row."""
    return (views.reshape(x, [x.size]), 0) if axis is None else (x, axis)


@family({"argmax": Op.max, "argmin": Op.min})
def arg_extreme(op: Op, x: Tensor, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    found = ordering.arg_extreme(op, *_along(x, axis), keep=bool(keepdims))
    if keepdims and axis is None:
        found = views.reshape(found, [1] * x.rank)
    return never_scalar(cast(found, x.dtype))


@operator("cumsum", "_np_cumsum")
def cumsum(x: Tensor, *, axis: int | None = None, dtype: str | None = None) -> Tensor:
    return scans.cumulative(Op.add, *_along(_as(x, dtype), axis))


@operator("topk")
def top_k(
    x: Tensor,
    *,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: str = "indices",
    is_ascend: bool = False,
    dtype: str = "float32",
) -> list[Tensor]:
    x, axis = _along(x, axis)
    count = k if k > 0 else x.shape[axis_of(axis, x.rank)]
    values, indices = ordering.top_k(x, count, axis, largest=not is_ascend)
    indices = _as(indices, dtype)
    kinds = {"value": [values], "indices": [indices], "both": [values, indices]}
    return choice("ret_typ", ret_typ, kinds)


@family({"sort": "value", "argsort": "indices"})
def sort(
    kind: str, x: Tensor, *, axis: int | None = -1, is_ascend: bool = True, dtype: str = "float32"
) -> list[Tensor]:
    return top_k(x, axis=axis, k=0, ret_typ=kind, is_ascend=is_ascend, dtype=dtype)


@family({"softmax": False, "log_softmax": True})
def softmax(
    log: bool,
    x: Tensor,
    lengths: Tensor | None = None,
    *,
    axis: int = -1,
    temperature: float | None = None,
    dtype: str | None = None,
    use_length: bool | None = False,
) -> Tensor:
    """`lengths` has the shape of `x` but for the axis. Past them, results are 0."""
    x, axis = _as(x, dtype), axis_of(axis, x.rank)
    if temperature not in (None, 1):
        x = pointwise(lambda a: a / temperature, x)
    if lengths is None:
        return reduction.softmax(x, [axis], log=log)
    ends = views.reshape(cast(lengths, DType.int64), with_item(x.shape, axis, 1))

    def masked(y: Tensor, fill: float) -> Tensor:
        def element(*index: Dim) -> Expr:
            return expr.select(ends[with_item(index, axis, 0)] > index[axis], y[index], fill)

        return y.graph.map(y.shape, y.dtype, element)

    return masked(reduction.softmax(masked(x, -math.inf), [axis], log=log), 0)


@operator("softmin")
def softmin(
    x: Tensor, *, axis: int = -1, temperature: float | None = None, dtype: str | None = None
) -> Tensor:
    return softmax(
        False, pointwise(lambda a: -a, x), axis=axis, temperature=temperature, dtype=dtype
    )


@operator("SoftmaxOutput", "Softmax")
def softmax_output(
    x: Tensor, *, multi_output: bool = False, preserve_shape: bool = False
) -> Tensor:
    axes = [1] if multi_output else [-1] if preserve_shape else range(1, x.rank)
    return reduction.softmax(x, axes)


@operator("SoftmaxActivation")
def softmax_activation(x: Tensor, *, mode: str = "instance") -> Tensor:
    return reduction.softmax(x, [choice("mode", mode, {"instance": -1, "channel": 1})])
