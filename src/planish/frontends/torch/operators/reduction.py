"""Reductions, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from planish.frontends.torch.registry import Call, reads, scalar, with_axis
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Operand
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.core import ordering, reduction, scans, views
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.indexing import gather_elements

Axes = int | Sequence[int] | None


def _along(x: Tensor, axes: Axes) -> tuple[Tensor, Sequence[int]]:
    """No axes means all of them."""
    x = with_axis(x)
    return x, [axes] if isinstance(axes, int) else axes or range(x.rank)


def _reduce(
    op: Op, call: Call, x: Tensor, axes: Axes = None, keep: bool = False, dtype: object = None
) -> Tensor:
    if call.dtype is DType.bool:
        op = {Op.add: Op.max, Op.mul: Op.min}.get(op, op)
    return reduction.reduce(op, *_along(cast(x, call.dtype), axes), keep=keep)


reads("sum.default", "sum.dim_IntList")(partial(_reduce, Op.add))
reads("prod.default", "prod.dim_int")(partial(_reduce, Op.mul))
reads("amax", "max.default")(partial(_reduce, Op.max))
reads("amin", "min.default")(partial(_reduce, Op.min))


def _truth(op: Op, _: Call, x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
    x = cast(x, DType.bool)
    return x if axes == [] else reduction.reduce(op, *_along(x, axes), keep=keep)


reads("any.default", "any.dim", "any.dims")(partial(_truth, Op.max))
reads("all.default", "all.dim", "all.dims")(partial(_truth, Op.min))


@reads("mean.default", "mean.dim")
def mean(
    call: Call, x: Tensor, axes: Axes = None, keep: bool = False, dtype: object = None
) -> Tensor:
    return reduction.mean(*_along(cast(x, call.dtype), axes), keep=keep)


@reads("var_mean.correction")
def variance_and_mean(
    _: Call, x: Tensor, axes: Axes = None, correction: Operand | None = None, keepdim: bool = False
) -> list[Tensor]:
    x, axes = _along(x, axes)
    center, centered, _variance = reduction.moments(x, axes)
    count = scalar(dims.product(x.shape[axis] for axis in axes), center.dtype)
    freedom = expr.maximum(count - scalar(1 if correction is None else correction, count.dtype), 0)
    variance = reduction.reduce(
        Op.add, centered, axes, before=lambda a: a * a, after=lambda total: total / freedom
    )
    return [each if keepdim else views.squeeze(each, axes) for each in (variance, center)]


@reads("var.correction")
def variance(
    call: Call,
    x: Tensor,
    axes: Axes = None,
    correction: Operand | None = None,
    keepdim: bool = False,
) -> Tensor:
    return variance_and_mean(call, x, axes, correction, keepdim)[0]


@reads("linalg_vector_norm")
def norm(
    call: Call, x: Tensor, p: float = 2, axes: Axes = None, keep: bool = False, dtype: object = None
) -> Tensor:
    x, axes = _along(cast(x, call.dtype), axes)
    along = partial(reduction.reduce, x=x, axes=axes, keep=keep)
    if math.isinf(p):
        return along(Op.max if p > 0 else Op.min, before=abs)
    if p == 0:
        return along(Op.add, before=lambda a: expr.cast(~expr.equal(a, 0), a.dtype))
    if p > 0:
        return reduction.norm(x, axes, p=p, keep=keep)

    def root(total: Expr) -> Expr:
        return expr.apply(Op.pow, total, 1 / p)

    return along(Op.add, before=partial(reduction.magnitude_power, p=p), after=root)


@reads("_cdist_forward")
def distances(call: Call, a: Tensor, b: Tensor, p: float, _mode: object) -> Tensor:
    rows, columns = views.unsqueeze(a, [-2]), views.unsqueeze(b, [-3])
    return norm(call, pointwise(lambda x, y: x - y, rows, columns), p, -1)


@reads("_pdist_forward")
def distances_within(call: Call, x: Tensor, p: float = 2) -> Tensor:
    count = x.shape[0]

    def element(pair: Dim) -> Expr:
        later = dims.floordiv(count * (count - 1), 2) - 1 - pair
        # Counted from the end, the rows of the triangle have 1, 2, 3... pairs.
        side = expr.apply(Op.sqrt, scalar(8 * later + 1, DType.float64))
        back = expr.cast((side - 1) / 2, DType.int64)
        row, column = count - 2 - back, back * (back + 1) / 2 + (count - 1 - later)
        return table[expr.computed(row, count), expr.computed(column, count)]

    table = distances(call, x, x, p, None)
    return call.graph.map([dims.floordiv(count * (count - 1), 2)], x.dtype, element)


def _position(op: Op, _: Call, x: Tensor, axis: int | None = None, keep: bool = False) -> Tensor:
    if axis is not None:
        return ordering.arg_extreme(op, with_axis(x), axis, keep=keep)
    position = ordering.arg_extreme(op, views.reshape(x, [x.size]), 0)
    return views.reshape(position, [1] * x.rank * keep)


def _extreme(op: Op, call: Call, x: Tensor, axis: int, keep: bool = False) -> list[Tensor]:
    return [_reduce(op, call, x, axis, keep), _position(op, call, x, axis, keep)]


for _op in (Op.max, Op.min):
    reads(f"arg{_op}")(partial(_position, _op))
    reads(f"{_op}.dim")(partial(_extreme, _op))


def _softmax(log: bool, call: Call, x: Tensor, axis: int, _half_to_float: bool) -> Tensor:
    return reduction.softmax(cast(with_axis(x), call.dtype), [axis], log=log)


reads("_softmax")(partial(_softmax, False))
reads("_log_softmax")(partial(_softmax, True))


def _cumulative(op: Op, call: Call, x: Tensor, axis: int, dtype: object = None) -> Tensor:
    wide = DType.int64 if call.dtype is DType.bool else call.dtype
    return scans.cumulative(op, cast(cast(with_axis(x), call.dtype), wide), axis)


reads("cumsum.default")(partial(_cumulative, Op.add))
reads("cumprod.default")(partial(_cumulative, Op.mul))


@reads("logcumsumexp.default")
def cumulative_log_sum_exp(_: Call, x: Tensor, axis: int) -> Tensor:
    return scans.cumulative_log_sum_exp(with_axis(x), axis)


@reads("sort.default", "sort.stable")
def sort(
    _: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: object = None
) -> list[Tensor]:
    order = ordering.argsort(with_axis(x), dim, descending=descending)
    return [gather_elements(with_axis(x), order, dim), order]


@reads("topk")
def top_k(
    _: Call, x: Tensor, k: Dim, axis: int = -1, largest: bool = True, _sorted: bool = True
) -> Sequence[Tensor]:
    return ordering.top_k(with_axis(x), k, axis, largest=largest)
