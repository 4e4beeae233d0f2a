"""Reductions, running totals and orderings."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from planish.frontends.dataflow.extremes import without_nan
from planish.frontends.tensorflow.operators.views import only_int
from planish.frontends.tensorflow.registry import family, operator
from planish.frontends.tensorflow.tensors import dtype_named
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, only_size
from planish.ops.core import indexing, ordering, reduction, scans
from planish.ops.core.elementwise import apply, cast, pointwise

_OPS = {"Sum": Op.add, "Prod": Op.mul, "Max": Op.max, "Min": Op.min, "Any": Op.max, "All": Op.min}


@family({name: partial(reduction.reduce, op) for name, op in _OPS.items()})
@family({"Mean": reduction.mean, "EuclideanNorm": partial(reduction.norm, p=2)})
def reduce(
    build: Callable[..., Tensor], x: Tensor, axes: Tensor, *, keep_dims: bool = False
) -> Tensor:
    return build(x, [axis_of(axis, x.rank) for axis in x.graph.ints(axes)], keep=keep_dims)


@operator("L2Loss")
def l2_loss(x: Tensor) -> Tensor:
    return reduction.reduce(
        Op.add, x, range(x.rank), keep=False, before=lambda a: a * a, after=lambda a: a / 2
    )


@family({"Softmax": False, "LogSoftmax": True})
def softmax(log: bool, x: Tensor) -> Tensor:
    return reduction.softmax(x, [-1], log=log)


@operator("SoftmaxCrossEntropyWithLogits", outputs=("loss", "backprop"))
def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    terms = pointwise(lambda a, b: -a * b, softmax(True, logits), labels)
    return reduction.reduce(Op.add, terms, [-1], keep=False)


@operator("SparseSoftmaxCrossEntropyWithLogits", outputs=("loss", "backprop"))
def sparse_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return apply(Op.neg, indexing.gather_batched(softmax(True, logits), labels, 1, 1))


@family({"ArgMax": Op.max, "ArgMin": Op.min})
def arg_extreme(op: Op, x: Tensor, axis: Tensor, *, output_type: str = "int64") -> Tensor:
    found = ordering.arg_extreme(op, without_nan(op, x), only_int(axis), keep=False)
    return cast(found, dtype_named(output_type))


@family({"Cumsum": Op.add, "Cumprod": Op.mul})
def cumulative(
    op: Op, x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    return scans.cumulative(op, x, only_int(axis), exclusive=exclusive, reverse=reverse)


@operator("TopKV2", outputs=("values", "indices"))
def top_k(
    x: Tensor, k: Tensor, *, sorted: bool = True, index_type: str = "int32"
) -> tuple[Tensor, Tensor]:
    values, indices = ordering.top_k(x, only_size(k), -1)
    return values, cast(indices, dtype_named(index_type))
