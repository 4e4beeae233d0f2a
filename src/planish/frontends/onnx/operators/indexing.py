"""Decoders of gathers and scatters."""

from __future__ import annotations

from planish.frontends.onnx.registry import operator
from planish.ir.dims import Shape
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice, same_shape
from planish.ops.core import indexing, scatter
from planish.ops.core.indexing import Locate


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.gather(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.gather_elements(x, indices, axis)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return indexing.gather_nd(x, indices, batch_dims)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    return indexing.reverse_sequences(x, lengths, batch_axis, time_axis)


def _scatter(x: Tensor, updates: Tensor, shape: Shape, locate: Locate, reduction: str) -> Tensor:
    same_shape(x.graph, updates.shape, shape, "the shapes of updates and of what indices select")
    if reduction == "mean":
        return scatter.scatter_mean(x, updates, locate)
    ops = {"none": None, "add": Op.add, "mul": Op.mul, "max": Op.max, "min": Op.min}
    return scatter.scatter(x, updates, locate, choice("reduction", reduction, ops))


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter(x, updates, *indexing.along_axis(x, indices, axis), reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scatter(x, updates, *indexing.by_tuples(x, indices), reduction)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    updates: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    circular = choice("mode", mode, {"linear": False, "circular": True})
    return scatter.write_sequences(cache, updates, starts, axis, circular=circular)
