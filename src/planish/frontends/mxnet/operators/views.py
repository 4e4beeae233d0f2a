"""Operators that rearrange, cut and join."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest

from planish.errors import ModelError
from planish.frontends.limits import check_part_count
from planish.frontends.mxnet.registry import Ints, family, ints, never_scalar, operator
from planish.ir import dims, expr
from planish.ir.dims import Dim, Shape, with_item
from planish.ops.builder import Tensor
from planish.ops.checks import axes_of, axis_of, one_of, require_rank
from planish.ops.core import elementwise, padding, views
from planish.ops.core.padding import Border

_COPY, _INFER, _COPY_REST, _MERGE, _SPLIT = 0, -1, -2, -3, -4


@operator("Reshape", "reshape")
def reshape(
    x: Tensor,
    *,
    shape: Ints = None,
    reverse: bool = False,
    target_shape: Ints = None,
    keep_highest: bool = False,
) -> Tensor:
    if not (codes := ints(shape)):
        raise ModelError("a Reshape by target_shape, with no shape, is not supported")
    way = -1 if reverse else 1
    return views.reshape(x, _decoded(codes[::way], x.shape[::way])[::way])


def _decoded(codes: Sequence[int], old: Shape) -> list[Dim]:
    new: list[Dim] = []
    rest, at = iter(codes), 0
    for code in rest:
        taken = {_COPY: 1, _MERGE: 2, _SPLIT: 1}.get(code, 0)
        if taken and at + taken > len(old):
            raise ModelError(f"the codes {list(codes)} use more axes than {list(old)} has")
        if code == _COPY_REST:
            new += old[at:]
            at = len(old)
        elif code == _SPLIT:
            parts = [next(rest, 0), next(rest, 0)]
            if max(parts) < 1 or 0 in parts:
                raise ModelError(f"in {list(codes)}, -4 must be followed by two sizes")
            new += [dims.floordiv(old[at], max(parts)) if n == _INFER else n for n in parts]
        else:
            new.append(dims.product(old[at : at + taken]) if taken else code)
        at += taken or 1
    return new


@operator("reshape_like")
def reshape_like(
    x: Tensor,
    like: Tensor,
    *,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
) -> Tensor:
    first, end, _ = slice(lhs_begin, lhs_end).indices(x.rank)
    return views.reshape(x, [*x.shape[:first], *like.shape[rhs_begin:rhs_end], *x.shape[end:]])


@operator("Flatten", "flatten")
def flatten(x: Tensor) -> Tensor:
    return views.flatten(x, 1)


@operator("expand_dims")
def expand_dims(x: Tensor, *, axis: int) -> Tensor:
    return views.unsqueeze(x, [axis])


@operator("squeeze")
def squeeze(x: Tensor, *, axis: Ints = None) -> Tensor:
    return never_scalar(views.squeeze(x, None if axis is None else ints(axis)))


@operator("transpose")
def transpose(x: Tensor, *, axes: Ints = None) -> Tensor:
    return views.transpose(x, ints(axes) or range(x.rank)[::-1])


@operator("SwapAxis", "swapaxes")
def swap_axes(x: Tensor, *, dim1: int = 0, dim2: int = 0) -> Tensor:
    a, b = axis_of(dim1, x.rank), axis_of(dim2, x.rank)
    return views.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@operator("reverse", "flip")
def reverse(x: Tensor, *, axis: Ints) -> Tensor:
    for each in axes_of(ints(axis), x.rank):
        x = views.flip(x, each)
    return x


@operator("Concat", "concat", "_rnn_param_concat")
def concat(*parts: Tensor, dim: int = 1) -> Tensor:
    return views.concat(parts, dim)


@operator("stack")
def stack(*parts: Tensor, axis: int = 0) -> Tensor:
    return views.stack(parts, axis)


def _squeezed(parts: list[Tensor], axis: int, wanted: bool) -> list[Tensor]:
    return [never_scalar(views.squeeze(x, [axis])) for x in parts] if wanted else parts


@operator("SliceChannel", "split")
def split(
    x: Tensor, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False
) -> list[Tensor]:
    check_part_count(num_outputs)
    return _squeezed(views.split_exactly(x, axis, num_outputs), axis, squeeze_axis)


@operator("_split_v2")
def split_at(
    x: Tensor, *, indices: Ints, axis: int = 1, squeeze_axis: bool = False, sections: int = 0
) -> list[Tensor]:
    """`indices` are where the parts start."""
    if sections:
        return split(x, num_outputs=sections, axis=axis, squeeze_axis=squeeze_axis)
    edges = [*ints(indices), x.shape[axis_of(axis, x.rank)]]
    return _squeezed(views.split(x, axis, [b - a for a, b in pairwise(edges)]), axis, squeeze_axis)


@operator("slice", "crop")
def slice_(x: Tensor, *, begin: Ints, end: Ints, step: Ints = None) -> Tensor:
    for axis, (start, stop, stride) in enumerate(zip_longest(ints(begin), ints(end), ints(step))):
        stride = 1 if stride is None else stride
        x = views.python_slice(x, axis_of(axis, x.rank), start, stop, stride)
    return x


@operator("slice_axis")
def slice_axis(x: Tensor, *, axis: int, begin: int, end: int | None) -> Tensor:
    return views.python_slice(x, axis_of(axis, x.rank), begin, end, 1)


def _cropped(x: Tensor, parts: dict[int, tuple[Dim, Dim]]) -> Tensor:
    """Along some axes, take so many elements from a start."""
    for axis, (start, count) in parts.items():
        inside = expr.at_most(0, start) & expr.at_most(start + count, x.shape[axis])
        x.graph.require(inside, f"axis {axis} of {{}} has no {{}} from {{}}", x.shape, count, start)
    return views.strided(x, {axis: (*part, 1) for axis, part in parts.items()})


@operator("slice_like")
def slice_like(x: Tensor, like: Tensor, *, axes: Ints = None) -> Tensor:
    chosen = axes_of(ints(axes) or range(x.rank), x.rank)
    return _cropped(x, {axis: (0, like.shape[axis]) for axis in chosen})


@operator("Crop")
def crop(
    x: Tensor,
    like: Tensor | None = None,
    *,
    offset: Sequence[int] = (0, 0),
    h_w: Sequence[int] = (0, 0),
    center_crop: bool = False,
) -> Tensor:
    require_rank(x, 4, 4)
    sizes = h_w if like is None else like.shape[2:]
    centered = [dims.floordiv(old - new, 2) for old, new in zip(x.shape[2:], sizes, strict=True)]
    return _cropped(
        x, dict(enumerate(zip(centered if center_crop else offset, sizes, strict=True), 2))
    )


@operator("tile")
def tile(x: Tensor, *, reps: Ints) -> Tensor:
    repeats = ints(reps)
    x = views.unsqueeze(x, range(len(repeats) - x.rank))
    return padding.tile(x, [1] * (x.rank - len(repeats)) + repeats)


@operator("repeat")
def repeat(x: Tensor, *, repeats: int, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = views.reshape(x, [-1]), 0
    axis = axis_of(axis, x.rank)
    spread = broadcast_axis(views.unsqueeze(x, [axis + 1]), axis=axis + 1, size=repeats)
    return views.reshape(spread, with_item(x.shape, axis, x.shape[axis] * repeats))


def _broadcast(x: Tensor, axes: Sequence[int], sizes: Sequence[Dim]) -> Tensor:
    new = dict(zip(axes_of(axes, x.rank), sizes, strict=True))
    return elementwise.broadcast_to(x, [new.get(axis, n) for axis, n in enumerate(x.shape)])


@operator("broadcast_axis", "broadcast_axes")
def broadcast_axis(x: Tensor, *, axis: Ints = None, size: Ints = None) -> Tensor:
    return _broadcast(x, ints(axis), ints(size))


@operator("broadcast_to")
def broadcast_to(x: Tensor, *, shape: Ints) -> Tensor:
    pairs = zip(ints(shape), x.shape, strict=True)
    return elementwise.broadcast_to(x, [new or old for new, old in pairs])


@operator("broadcast_like")
def broadcast_like(
    x: Tensor, like: Tensor, *, lhs_axes: Ints = None, rhs_axes: Ints = None
) -> Tensor:
    if lhs_axes is None and rhs_axes is None:
        return elementwise.broadcast_to(x, like.shape)
    return _broadcast(x, ints(lhs_axes), [like.shape[axis] for axis in ints(rhs_axes)])


@operator("Pad", "pad")
def pad(x: Tensor, *, mode: str, pad_width: Sequence[int], constant_value: float = 0) -> Tensor:
    one_of("mode", mode, "constant", "edge", "reflect")
    pads = zip(range(x.rank), pad_width[::2], pad_width[1::2], strict=True)
    return padding.pad(x, {axis: (a, b) for axis, a, b in pads}, Border[mode], constant_value)


@family({"depth_to_space": views.depth_to_space, "space_to_depth": views.space_to_depth})
def rearrange_depth(build: Callable[..., Tensor], x: Tensor, *, block_size: int) -> Tensor:
    return build(x, block_size, depth_first=True)
