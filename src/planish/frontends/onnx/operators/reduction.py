"""Decoders of reductions, cumulative sums and the softmax family."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from planish.frontends.onnx.registry import operator
from planish.ir import dims, expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, only_element
from planish.ops.core import ordering, reduction, scans
from planish.ops.core.elementwise import pointwise

Reducer = Callable[..., Tensor]


def _mean(x: Tensor, axes: Sequence[int], *, keep: bool) -> Tensor:
    """ONNX leaves the mean of nothing undefined, and ONNX Runtime gives 0."""
    mean = reduction.mean(x, axes, keep=keep)
    is_empty = expr.equal(dims.product(x.shape[axis] for axis in axes), 0)
    if x.graph.decide(is_empty, likely=False) is False:
        return mean
    return pointwise(lambda a: expr.select(is_empty, 0, a), mean)


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": partial(reduction.reduce, Op.add),
    "ReduceProd": partial(reduction.reduce, Op.mul),
    "ReduceMin": partial(reduction.reduce, Op.min),
    "ReduceMax": partial(reduction.reduce, Op.max),
    "ReduceMean": _mean,
    "ReduceSumSquare": partial(reduction.reduce, Op.add, before=lambda a: a * a),
    "ReduceL1": partial(reduction.norm, p=1),
    "ReduceL2": partial(reduction.norm, p=2),
    "ReduceLogSum": reduction.log_sum,
    "ReduceLogSumExp": reduction.log_sum_exp,
}


def _reduce_by_attribute(
    reducer: Reducer, x: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1
) -> Tensor:
    return reducer(x, axes or range(x.rank), keep=bool(keepdims))


def _reduce(
    reducer: Reducer,
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    named = [] if axes is None or axes.size == 0 else x.graph.ints(axes)
    return reducer(
        x, named if named or noop_with_empty_axes else range(x.rank), keep=bool(keepdims)
    )


for _name, _reducer in _REDUCERS.items():
    operator(_name)(partial(_reduce_by_attribute, _reducer))
    operator(_name, since=13 if _name == "ReduceSum" else 18)(partial(_reduce, _reducer))


def _over_trailing_axes(function: Reducer, x: Tensor, *, axis: int = 1) -> Tensor:
    return function(x, range(axis_of(axis, x.rank), x.rank))


def _over_one_axis(function: Reducer, x: Tensor, *, axis: int = -1) -> Tensor:
    return function(x, [axis])


_SOFTMAXES: dict[str, Reducer] = {
    "Softmax": reduction.softmax,
    "LogSoftmax": partial(reduction.softmax, log=True),
    "Hardmax": ordering.hardmax,
}
for _name, _function in _SOFTMAXES.items():
    operator(_name)(partial(_over_trailing_axes, _function))
    operator(_name, since=13)(partial(_over_one_axis, _function))


def _cumulative(op: Op, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    only_element(axis)
    [along] = x.graph.ints(axis)
    return scans.cumulative(op, x, along, exclusive=bool(exclusive), reverse=bool(reverse))


operator("CumSum")(partial(_cumulative, Op.add))
operator("CumProd")(partial(_cumulative, Op.mul))


@operator("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return scans.cumulative_log_sum_exp(x, axis)
