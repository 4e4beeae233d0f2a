"""Gathers. A negative index counts from the end."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from planish.errors import ModelError
from planish.ir import expr, row_major
from planish.ir.dims import Dim, Shape, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Fault
from planish.ops.builder import Tensor
from planish.ops.checks import axes_of, axis_of, require_rank, same_shape
from planish.ops.core.elementwise import broadcast_index, broadcast_shapes

Locate = Callable[..., Sequence["Dim | Expr"]]
"""From an index of the elements that are read or written to where they are in the data."""


def resolve(
    index: Sequence[Dim | Expr], shape: Shape, *, from_end: bool = True
) -> tuple[Shape, Expr]:
    """Return an index whose expressions have become dims, and whether those are in range."""
    resolved, ok = [], expr.all_of([])
    for i, size in zip(index, shape, strict=True):
        if isinstance(i, Expr):
            if not i.dtype.is_integer:
                raise ModelError(f"indices must be integers, not {i.dtype}")
            i = expr.cast(i, DType.int64)
            i = expr.select(i < 0, i + size, i) if from_end else i
            ok &= expr.in_range([i], [size])
            i = expr.computed(i, size)
        resolved.append(i)
    return tuple(resolved), ok


def checked_load(x: Tensor, index: Sequence[Dim | Expr], *, from_end: bool = True) -> Expr:
    """Load an element; the run fails if a part of the index that is data is out of range."""
    resolved, ok = resolve(index, x.shape, from_end=from_end)
    return expr.check(ok, expr.only_if(ok, x[resolved]), Fault.index_out_of_range)


def clamped(index: Expr, extent: Dim) -> Dim:
    """Return an index that needs no check. The extent must not be 0."""
    return expr.computed(expr.clip(expr.cast(index, DType.int64), 0, extent - 1), extent)


def load_or_zero(x: Tensor, index: Sequence[Dim | Expr], *, from_end: bool = True) -> Expr:
    resolved, ok = resolve(index, x.shape, from_end=from_end)
    return expr.branch(ok, x[resolved], 0)


def gather(
    x: Tensor, indices: Tensor, axis: int, *, or_zero: bool = False, from_end: bool = True
) -> Tensor:
    """Replace one axis of `x` by the axes of `indices`. With `or_zero`, a bad index is no error."""
    axis = axis_of(axis, x.rank)
    end = axis + indices.rank
    position = None if or_zero else _evenly_spaced(indices, x.shape[axis], from_end)

    def element(*index: Dim) -> Expr:
        if position is None:
            load = load_or_zero if or_zero else checked_load
            return load(
                x, [*index[:axis], indices[index[axis:end]], *index[end:]], from_end=from_end
            )
        return x[*index[:axis], position(index[axis:end]), *index[end:]]

    return x.graph.map((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype, element)


def _evenly_spaced(indices: Tensor, size: Dim, from_end: bool) -> Callable[[Shape], Dim] | None:
    """Return the indices as a formula if they are known and have one, so that they make a view."""
    graph = indices.graph
    known = graph.known_sizes(indices)
    if not known or not all(isinstance(i, int) or graph.presume_at_most(0, i) for i in known):
        return None
    positions = [i + size if from_end and isinstance(i, int) and i < 0 else i for i in known]
    first, step = positions[0], positions[:2][-1] - positions[0]
    if any(at != first + step * k for k, at in enumerate(positions)):
        return None
    for i, at in ((known[0], first), (known[-1], positions[-1])):
        graph.require(expr.in_range([at], [size]), "index {} is out of range for size {}", i, size)
    return lambda index: first + step * row_major.flatten(index, indices.shape)


def gather_batched(x: Tensor, indices: Tensor, axis: int, batch_rank: int) -> Tensor:
    """Like `gather`, but the first axes are shared, and a negative index is an error."""
    axis = axis_of(axis, x.rank)
    if not 0 <= batch_rank <= min(axis, indices.rank):
        raise ModelError(f"cannot gather along axis {axis} with {batch_rank} batch axes")
    known = None if batch_rank else x.graph.known_sizes(indices)
    if known and all(x.graph.presume_at_most(0, i) for i in known):
        return gather(x, indices, axis)
    same_shape(x.graph, x.shape[:batch_rank], indices.shape[:batch_rank], "the batch sizes")
    end = axis + indices.rank - batch_rank

    def element(*index: Dim) -> Expr:
        chosen = indices[*index[:batch_rank], *index[axis:end]]
        return checked_load(x, [*index[:axis], chosen, *index[end:]], from_end=False)

    shape = (*x.shape[:axis], *indices.shape[batch_rank:], *x.shape[axis + 1 :])
    return x.graph.map(shape, x.dtype, element)


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Each element comes from its own place in `x`, but along `axis` from where `indices` says."""
    shape, locate = along_axis(x, indices, axis)
    return x.graph.map(shape, x.dtype, lambda *index: checked_load(x, locate(*index)))


def gather_nd(x: Tensor, indices: Tensor, batch_rank: int = 0) -> Tensor:
    """The last axis of `indices` holds indices of the axes of `x` that follow the batch's."""
    shape, locate = by_tuples(x, indices, batch_rank)
    return x.graph.map(shape, x.dtype, lambda *index: checked_load(x, locate(*index)))


def along_axis(x: Tensor, indices: Tensor, axis: int) -> tuple[Shape, Locate]:
    """Return the shape of what `gather_elements` reads, and where each element of it is."""
    axis = axis_of(axis, x.rank)
    require_rank(indices, x.rank, x.rank)
    others = [expr.at_most(indices.shape[a], x.shape[a]) for a in range(x.rank) if a != axis]
    message = "indices of shape {} reach outside data of shape {}"
    x.graph.require(expr.all_of(others), message, indices.shape, x.shape)
    return indices.shape, lambda *index: with_item(index, axis, indices[index])


def by_tuples(x: Tensor, indices: Tensor, batch_rank: int = 0) -> tuple[Shape, Locate]:
    """Return the shape of what `gather_nd` reads, and where each element of it is."""
    require_rank(indices, batch_rank + 1)
    outer, length = indices.rank - 1, x.graph.static(indices.shape[-1])
    if not 0 <= batch_rank <= x.rank - length:
        raise ModelError(f"indices of shape {list(indices.shape)} do not suit {list(x.shape)}")
    same_shape(x.graph, x.shape[:batch_rank], indices.shape[:batch_rank], "the batch sizes")

    def locate(*index: Dim) -> list[Dim | Expr]:
        chosen = [indices[*index[:outer], k] for k in range(length)]
        return [*index[:batch_rank], *chosen, *index[outer:]]

    return (*indices.shape[:outer], *x.shape[batch_rank + length :]), locate


def by_arrays(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Shape, Locate]:
    """Return the shape of NumPy's `x[indices]`, None being `:`, and where each element of it is."""
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    require_rank(x, len(indices))
    common = broadcast_shapes(x.graph, *(each.shape for each in given.values()))
    kept = [axis for axis in range(x.rank) if axis not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    end = start + len(common)

    def locate(*index: Dim) -> list[Dim | Expr]:
        place: dict[int, Dim | Expr] = dict(zip(kept, (*index[:start], *index[end:]), strict=True))
        for axis, each in given.items():
            place[axis] = each[broadcast_index(x.graph, each.shape, index[start:end], common)]
        return [place[axis] for axis in range(x.rank)]

    sizes = [x.shape[axis] for axis in kept]
    return (*sizes[:start], *common, *sizes[start:]), locate


def reverse_sequences(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    """Reverse the first so many steps of each item of the batch."""
    batch_axis, time_axis = axes_of([batch_axis, time_axis], x.rank)
    same_shape(x.graph, lengths.shape, [x.shape[batch_axis]], "the batch sizes")
    steps = x.shape[time_axis]

    def element(*index: Dim) -> Expr:
        length, step = expr.cast(lengths[index[batch_axis]], DType.int64), index[time_axis]
        ok = expr.in_range([length], [steps + 1])
        source = expr.computed(expr.select(ok & (length > step), length - 1 - step, step), steps)
        return expr.check(ok, x[with_item(index, time_axis, source)], Fault.index_out_of_range)

    return x.graph.map(x.shape, x.dtype, element)
