"""Operators that rearrange, cut and join."""

from __future__ import annotations

from collections.abc import Sequence

from planish.errors import ModelError
from planish.frontends.limits import check_part_count
from planish.frontends.tensorflow.registry import operator
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ops.builder import Tensor
from planish.ops.checks import (
    as_shape,
    axes_of,
    axis_of,
    choice,
    common_dtype,
    only_element,
    same_shape,
    same_size,
)
from planish.ops.core import control, elementwise, padding, views
from planish.ops.core.padding import Border
from planish.ops.nn import blocks


def only_int(x: Tensor) -> int:
    """Return a scalar that decides structure, such as an axis."""
    only_element(x)
    return x.graph.ints(x)[0]


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor) -> Tensor:
    return views.reshape_by(x, views.reshape(shape, [shape.size]), zero_copies=False)


@operator("ExpandDims")
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return views.unsqueeze(x, [only_int(axis)])


@operator("Squeeze")
def squeeze(x: Tensor, *, squeeze_dims: Sequence[int] = ()) -> Tensor:
    return views.squeeze(x, squeeze_dims) if squeeze_dims else control.squeeze_all(x)


@operator("Transpose", "ConjugateTranspose")
def transpose(x: Tensor, order: Tensor) -> Tensor:
    return views.transpose(x, x.graph.ints(order))


@operator("BroadcastTo")
def broadcast_to(x: Tensor, shape: Tensor) -> Tensor:
    return elementwise.broadcast_to(x, as_shape(x.graph, x.graph.sizes(shape)))


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return padding.tile(x, x.graph.sizes(repeats))


@operator("ReverseV2")
def reverse(x: Tensor, axes: Tensor) -> Tensor:
    for axis in axes_of(x.graph.ints(axes), x.rank):
        x = views.flip(x, axis)
    return x


@operator("Roll")
def roll(x: Tensor, shifts: Tensor, axes: Tensor) -> Tensor:
    for shift, axis in zip(x.graph.sizes(shifts), x.graph.ints(axes), strict=True):
        size = x.shape[axis_of(axis, x.rank)]
        wrapped = dims.mod(shift, size)
        head, tail = views.split(x, axis, [size - wrapped, wrapped])
        x = views.concat([tail, head], axis)
    return x


@operator("ConcatV2")
def concat(*inputs: Tensor) -> Tensor:
    return views.concat(inputs[:-1], only_int(inputs[-1]))


@operator("Concat")
def concat_axis_first(axis: Tensor, *parts: Tensor) -> Tensor:
    return concat(*parts, axis)


@operator("Pack")
def pack(*parts: Tensor, axis: int = 0) -> Tensor:
    return views.stack(parts, axis)


@operator("Unpack")
def unpack(x: Tensor, *, num: int, axis: int = 0) -> list[Tensor]:
    check_part_count(num)
    same_size(x.graph, x.shape[axis_of(axis, x.rank)], num, "the size of the axis and num")
    return [views.squeeze(part, [axis]) for part in views.split(x, axis, [1] * num)]


@operator("Split")
def split(axis: Tensor, x: Tensor, *, num_split: int) -> list[Tensor]:
    check_part_count(num_split)
    return views.split_exactly(x, only_int(axis), num_split)


@operator("SplitV")
def split_by_sizes(x: Tensor, sizes: Tensor, axis: Tensor, *, num_split: int) -> list[Tensor]:
    along, given = axis_of(only_int(axis), x.rank), x.graph.sizes(sizes)
    same_size(x.graph, len(given), num_split, "the count of sizes and num_split")
    rest = x.shape[along] - dims.total(given) - 1
    return views.split(x, along, [_or_rest(x, size, rest) for size in given])


def _or_rest(x: Tensor, size: Dim, rest: Dim) -> Dim:
    """Return `size`, or `rest` if it is -1."""
    if size == -1:
        return rest
    if x.graph.presume_nonnegative(size):
        return size
    x.graph.require(expr.at_most(-1, size), "{} is not a size", size)
    return size - (rest + 1) * dims.minimum(size, 0)


@operator("Slice")
def slice_(x: Tensor, begin: Tensor, sizes: Tensor) -> Tensor:
    graph, windows = x.graph, {}
    bounds = zip(graph.sizes(begin), graph.sizes(sizes), x.shape, strict=True)
    for axis, (start, size, whole) in enumerate(bounds):
        [count] = as_shape(graph, [_or_rest(x, size, whole - start)])
        inside = expr.at_most(0, start) & expr.at_most(start + count, whole)
        graph.require(inside, "cannot take {} of {} elements from {} on", count, whole, start)
        windows[axis] = start, count, 1
    return views.strided(x, windows)


@operator("StridedSlice")
def strided_slice(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """Each mask has a bit for each item of the subscript, which need not stand for an axis."""
    graph, axis = x.graph, 0
    items = list(zip(graph.sizes(begin), graph.sizes(end), graph.ints(strides), strict=True))
    if ellipsis_mask.bit_count() > 1:
        raise ModelError("a slice cannot have two ellipses")
    named = sum(not (ellipsis_mask | new_axis_mask) >> k & 1 for k in range(len(items)))
    if (unnamed := x.rank - named) < 0:
        raise ModelError(f"cannot index {named} axes of {list(x.shape)}")
    for k, (start, stop, step) in enumerate(items):
        if ellipsis_mask >> k & 1:
            axis += unnamed
        elif new_axis_mask >> k & 1:
            x, axis = views.unsqueeze(x, [axis]), axis + 1
        elif shrink_axis_mask >> k & 1:
            x = views.item_at(x, axis, start)
        else:
            bounds = None if begin_mask >> k & 1 else start, None if end_mask >> k & 1 else stop
            x, axis = views.python_slice(x, axis, *bounds, step), axis + 1
    return x


def _pairs(paddings: Tensor, count: Dim) -> list[tuple[Dim, Dim]]:
    graph = paddings.graph
    same_shape(graph, paddings.shape, [count, 2], "the shape of the paddings and [axes, 2]")
    sizes = graph.sizes(paddings)
    graph.require(expr.all_of([expr.at_most(0, n) for n in sizes]), "cannot pad by {}", (*sizes,))
    return list(zip(sizes[::2], sizes[1::2], strict=True))


@operator("Pad", "PadV2")
def pad(x: Tensor, paddings: Tensor, value: Tensor | None = None) -> Tensor:
    common_dtype(x, value or x)
    fill = 0 if value is None else only_element(value)
    return padding.pad(x, dict(enumerate(_pairs(paddings, x.rank))), fill=fill)


@operator("MirrorPad")
def mirror_pad(x: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    border = choice("mode", mode, {"REFLECT": Border.reflect, "SYMMETRIC": Border.symmetric})
    pairs, spare = _pairs(paddings, x.rank), int(border is Border.reflect)
    for pair, size in zip(pairs, x.shape, strict=True):
        fits = expr.all_of([expr.at_most(count, size - spare) for count in pair])
        x.graph.require(fits, "cannot mirror {} elements to pad by {}", size, pair)
    return padding.pad(x, dict(enumerate(pairs)), border)


@operator("SpaceToBatchND")
def space_to_batch(x: Tensor, block: Tensor, paddings: Tensor) -> Tensor:
    padded = padding.pad(x, dict(enumerate(_pairs(paddings, block.size), 1)))
    return blocks.space_to_batch(padded, x.graph.ints(block))


@operator("BatchToSpaceND")
def batch_to_space(x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    x = blocks.batch_to_space(x, x.graph.ints(block))
    pairs = enumerate(_pairs(crops, block.size), 1)
    return padding.pad(x, {axis: (-before, -after) for axis, (before, after) in pairs})
