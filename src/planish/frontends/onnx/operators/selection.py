"""Decoders of ArgMax, ArgMin, TopK, NonZero, Compress and Unique."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from planish.frontends.onnx.registry import operator
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import only_size
from planish.ops.core import ordering, selection, views


def _arg_extreme(
    op: Op, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    return ordering.arg_extreme(op, x, axis, keep=bool(keepdims), last=bool(select_last_index))


operator("ArgMax")(partial(_arg_extreme, Op.max))
operator("ArgMin")(partial(_arg_extreme, Op.min))
operator("NonZero")(selection.nonzero)


@operator("TopK")
def top_k_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> Sequence[Tensor]:
    return ordering.top_k(x, k, axis)


@operator("TopK", since=10)
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Sequence[Tensor]:
    return ordering.top_k(x, only_size(k), axis, largest=bool(largest))


def _along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    return (views.reshape(x, [x.size]), 0) if axis is None else (x, axis)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = _along(x, axis)
    return selection.compress(x, condition, axis)


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Sequence[Tensor]:
    return selection.unique(*_along(x, axis), ascending=bool(sorted))
