"""Decoders of reshapes, transposes, slices, splits and concatenations."""

from __future__ import annotations

from collections.abc import Sequence

from planish.errors import ModelError
from planish.frontends.limits import check_rank
from planish.frontends.onnx.registry import Context, operator
from planish.ir import dims, expr
from planish.ir.dims import Dim, with_item
from planish.ops.builder import Tensor
from planish.ops.checks import axes_of, axis_of, choice, common_dtype
from planish.ops.core import control, elementwise, views


@operator("Identity", boxes=True)
def identity(x: Tensor) -> Tensor:
    return x


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    check_rank(shape.size)
    return views.reshape_by(x, shape, zero_copies=not allowzero)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return views.flatten(x, axis)


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return views.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    check_rank(shape.size)
    return elementwise.expand(x, x.graph.sizes(shape))


@operator("Squeeze")
def squeeze_by_attribute(x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    return views.squeeze(x, axes) if axes else control.squeeze_all(x)


@operator("Squeeze", since=13)
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return squeeze_by_attribute(x, axes=() if axes is None else x.graph.ints(axes))


@operator("Unsqueeze")
def unsqueeze_by_attribute(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    check_rank(x.rank + len(axes))
    return views.unsqueeze(x, axes)


@operator("Unsqueeze", since=13)
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return unsqueeze_by_attribute(x, axes=x.graph.ints(axes))


@operator("Concat")
def concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    """As in ONNX Runtime, an operand that adds nothing along `axis` may have any other sizes."""
    graph = first.graph
    parts = [x for x in (first, *others) if x.shape != (0,)] or [first]
    along = axis_of(axis, parts[0].rank)
    if any(x.rank != parts[0].rank for x in parts):
        return views.concat(parts, axis)
    parts = [x for x in parts if x.shape[along] != 0] or parts[:1]
    shapes = [with_item(x.shape, along, 0) for x in parts]
    agree = expr.all_of([same for shape in shapes for same in map(expr.equal, shapes[0], shape)])
    if graph.decide(agree, likely=True) is False:
        empty = [graph.decide(expr.equal(x.shape[along], 0), likely=False) for x in parts]
        parts = [x for x, is_empty in zip(parts, empty, strict=True) if not is_empty] or parts[:1]
    common_dtype(first, *others)
    return views.concat(parts, axis)


@operator("Split")
def split_by_attribute(
    x: Tensor, *, axis: int = 0, split: Sequence[Dim] = (), node: Context
) -> list[Tensor]:
    count, size = len(node.outputs), x.shape[axis_of(axis, x.rank)]
    if not split:
        whole = expr.equal(dims.mod(size, count), 0)
        x.graph.require(whole, "cannot split a size of {} into {} equal parts", size, count)
        split = [dims.floordiv(size, count)] * count
    if len(split) != count:
        raise ModelError(f"{len(split)} sizes for {count} outputs")
    return views.split(x, axis, split)


@operator("Split", since=13)
def split(
    x: Tensor,
    sizes: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    node: Context,
) -> list[Tensor]:
    if sizes is not None or num_outputs is None:
        given = () if sizes is None else x.graph.sizes(sizes)
        return split_by_attribute(x, axis=axis, split=given, node=node)
    if num_outputs != len(node.outputs):
        raise ModelError(f"num_outputs is {num_outputs}, but there are {len(node.outputs)}")
    return views.split_evenly(x, axis, num_outputs)


def _slice(
    x: Tensor,
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    axes: Sequence[int] | None,
    steps: Sequence[int] | None,
) -> Tensor:
    axes = axes_of(range(len(starts)) if axes is None else axes, x.rank)
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ModelError("starts, ends, axes and steps must have one length")
    return views.sliced(x, dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True)))


@operator("Slice")
def slice_by_attributes(
    x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Tensor:
    return _slice(x, starts, ends, axes, None)


@operator("Slice", since=10)
def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    graph = x.graph
    structure = (None if each is None else graph.ints(each) for each in (axes, steps))
    return _slice(x, graph.sizes(starts), graph.sizes(ends), *structure)


_DEPTH_FIRST = {"DCR": True, "CRD": False}


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return views.depth_to_space(x, blocksize, depth_first=choice("mode", mode, _DEPTH_FIRST))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return views.space_to_depth(x, blocksize, depth_first=choice("mode", mode, _DEPTH_FIRST))
