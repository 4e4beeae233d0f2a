"""Operators that only move elements."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce

import torch

from planish.errors import ModelError
from planish.frontends.torch.registry import Call, reads, scalar, with_axis
from planish.frontends.torch.tensors import is_dense, memory_order, traced_size
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Operand
from planish.ops.builder import Tensor
from planish.ops.checks import as_shape, axis_of
from planish.ops.core import padding, parts, views
from planish.ops.core.elementwise import bitcast, broadcast_to, cast
from planish.ops.core.padding import Border

_TO_THE_END = 1 << 62


@reads("view.default", "_unsafe_view")
def view(_: Call, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    return views.reshape(x, shape)


@reads("view.dtype")
def view_as_type(call: Call, x: Tensor, _: object) -> Tensor:
    """Between types of different widths, the last axis changes its length. Low bytes come first."""
    old, new = x.dtype.itemsize, call.dtype.itemsize
    if old == new:
        return bitcast(x, call.dtype)
    words, unsigned = bitcast(x, DType[f"uint{8 * old}"]), DType[f"uint{8 * new}"]

    def element(*index: Dim) -> Expr:
        *row, at = index
        if new < old:
            word = words[*row, dims.floordiv(at, old // new)]
            return expr.cast(word >> dims.mod(at, old // new) * 8 * new, unsigned)
        pieces = (words[*row, at * (new // old) + k] for k in range(new // old))
        return reduce(
            operator.or_, (expr.cast(y, unsigned) << 8 * old * k for k, y in enumerate(pieces))
        )

    shape = (*x.shape[:-1], dims.floordiv(x.shape[-1] * old, new))
    return bitcast(call.graph.map(shape, unsigned, element), call.dtype)


@reads("permute")
def permute(_: Call, x: Tensor, order: Sequence[int]) -> Tensor:
    return views.transpose(x, order)


@reads("transpose.int", "t")
def swap_axes(_: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(max(x.rank, 1)))
    order[first], order[second] = order[second], order[first]
    return views.transpose(with_axis(x), order)


@reads("expand")
def expand(_: Call, x: Tensor, shape: Sequence[Dim], implicit: bool = False) -> Tensor:
    return broadcast_to(x, [x.shape[a - len(shape)] if n == -1 else n for a, n in enumerate(shape)])


@reads("unsqueeze")
def unsqueeze(_: Call, x: Tensor, axis: int) -> Tensor:
    return views.unsqueeze(x, [axis])


@reads("squeeze.default", "squeeze.dim", "squeeze.dims")
def squeeze(call: Call, x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    """A dynamic size was traced as one that stays, and the rest of the graph has that rank."""
    if not x.rank:
        return x
    axes = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    traced = call.traced(0).shape
    dropped = [axis for axis in axes if traced_size(traced[axis]) == 1]
    for axis in set(axes).difference(dropped):
        message = "squeeze would drop an axis of shape {} that it kept when it was traced"
        call.graph.require(~expr.equal(x.shape[axis], 1), message, x.shape)
    return views.squeeze(x, dropped)


@reads("slice.Tensor")
def sliced(
    call: Call,
    x: Tensor,
    axis: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: Dim = 1,
) -> Tensor:
    bounds = 0 if start is None else start, _TO_THE_END if end is None else end
    return views.sliced(x, {axis: (*bounds, call.graph.static(step))})


def _from_start(call: Call, position: Dim, size: Dim) -> Dim:
    """Return a position that may count from the end as one that counts from the start."""
    is_negative = call.graph.decide(expr.less(position, 0), likely=False)
    if is_negative is None:
        return position - size * dims.maximum(dims.minimum(position, 0), -1)
    return position + size if is_negative else position


@reads("select.int")
def select(call: Call, x: Tensor, axis: int, index: Dim) -> Tensor:
    axis = axis_of(axis, x.rank)
    size = x.shape[axis]
    at = _from_start(call, index, size)
    call.graph.require(expr.in_range([at], [size]), "index {} is outside a size of {}", index, size)
    return views.squeeze(views.strided(x, {axis: (at, 1, 1)}), [axis])


@reads("slice_scatter")
def slice_scatter(
    call: Call,
    x: Tensor,
    source: Tensor,
    axis: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: Dim = 1,
) -> Tensor:
    axis = axis_of(axis, x.rank)
    first = 0 if start is None else dims.maximum(_from_start(call, start, x.shape[axis]), 0)
    source = broadcast_to(cast(source, x.dtype), sliced(call, x, axis, start, end, step).shape)
    return parts.with_slice(x, source, axis, first, step)


@reads("split_with_sizes")
def split(_: Call, x: Tensor, sizes: Sequence[Dim], axis: int = 0) -> list[Tensor]:
    return views.split(x, axis, sizes)


@reads("cat")
def concatenate(call: Call, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    # An empty vector may be joined to a tensor of any rank.
    return views.concat([cast(x, call.dtype) for x in tensors if x.shape != (0,)], axis)


@reads("flip")
def flip(_: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = views.flip(with_axis(x), axis)
    return x


@reads("repeat")
def repeat(_: Call, x: Tensor, repeats: Sequence[Dim]) -> Tensor:
    return padding.tile(views.unsqueeze(x, range(len(repeats) - x.rank)), repeats)


@reads("diagonal.default")
def diagonal(_: Call, x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    return parts.diagonal(x, offset, first, second)


@reads("diagonal_scatter")
def diagonal_scatter(
    _: Call, x: Tensor, source: Tensor, offset: int = 0, first: int = 0, second: int = 1
) -> Tensor:
    return parts.with_diagonal(x, cast(source, x.dtype), offset, first, second)


@reads("unfold")
def unfold(_: Call, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    frames = parts.frames(with_axis(x), axis, size, step)
    return frames if x.rank else views.reshape(frames, [size])


@reads("as_strided", "as_strided_copy")
def as_strided(
    call: Call, x: Tensor, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None = None
) -> Tensor:
    traced = call.traced(0)
    if not is_dense(traced):
        raise ModelError("it is supported only on a tensor that fills its storage")
    memory = views.reshape(views.transpose(x, memory_order(traced)), [x.size])

    def element(*index: Dim) -> Expr:
        return memory[place(index)]

    def place(index: Sequence[Dim]) -> Dim:
        steps = (i * stride for i, stride in zip(index, strides, strict=True))
        return dims.total([0 if offset is None else offset, *steps])

    inside = expr.in_range([place([0] * len(shape)), place([n - 1 for n in shape])], [x.size] * 2)
    call.graph.require(inside, "a view reaches outside a tensor of shape {}", x.shape)
    return call.graph.map(as_shape(call.graph, shape), x.dtype, element)


@reads("resize.default")
def resize(call: Call, x: Tensor, shape: Sequence[Dim], memory_format: object = None) -> Tensor:
    """What `resize_` becomes. New elements are undefined, and here zero."""
    traced = call.traced(0)
    if not is_dense(traced) or memory_format not in (None, torch.contiguous_format):
        raise ModelError("it is supported only from and to a tensor that fills its storage")
    memory = views.reshape(views.transpose(x, memory_order(traced)), [x.size])
    shape = as_shape(call.graph, shape)
    return call.graph.map(shape, x.dtype, lambda *i: memory.padded([row_major.flatten(i, shape)]))


def _pad(border: Border, _: Call, x: Tensor, pads: Sequence[Dim], fill: Operand = 0) -> Tensor:
    ends = {x.rank - 1 - k: (pads[2 * k], pads[2 * k + 1]) for k in range(len(pads) // 2)}
    if border is Border.constant:
        return padding.pad(x, ends, border, scalar(fill, x.dtype))
    # PyTorch pads before it crops.
    grown = {a: (dims.maximum(m, 0), dims.maximum(n, 0)) for a, (m, n) in ends.items()}
    cropped = {a: (dims.minimum(m, 0), dims.minimum(n, 0)) for a, (m, n) in ends.items()}
    return padding.pad(padding.pad(x, grown, border), cropped)


reads("constant_pad_nd")(partial(_pad, Border.constant))
reads(*(f"reflection_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, Border.reflect))
reads(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, Border.edge))


@reads("triu", "tril")
def triangle(call: Call, x: Tensor, offset: Dim = 0) -> Tensor:
    upper = call.node.target is torch.ops.aten.triu.default
    return padding.triangle(x, expr.position(offset), upper=upper)
