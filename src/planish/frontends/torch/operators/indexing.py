"""Reading and writing at indices that are data. Only `x[i]` and `take` count from the end."""

from __future__ import annotations

from collections.abc import Sequence

from planish.errors import ModelError
from planish.frontends.torch.registry import Argument, Call, reads, with_axis
from planish.ir import dims, expr, scalar
from planish.ir.dims import Dim, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ir.terms import variables_of
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, choice, same_shape
from planish.ops.core import indexing, scans, selection, views
from planish.ops.core.creation import full
from planish.ops.core.elementwise import apply, broadcast_to, cast, expand, pointwise, where
from planish.ops.core.indexing import Locate, checked_load
from planish.ops.core.scatter import scatter

_COMBINERS = {"sum": Op.add, "mean": Op.add, "prod": Op.mul, "amax": Op.max, "amin": Op.min}


@reads("embedding")
def embedding(_: Call, table: Tensor, indices: Tensor, *_for_training: object) -> Tensor:
    return indexing.gather(table, indices, 0, from_end=False)


@reads("index_select.default")
def index_select(_: Call, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return indexing.gather(with_axis(x), with_axis(indices), axis, from_end=False)


@reads("take")
def take(_: Call, x: Tensor, indices: Tensor) -> Tensor:
    return indexing.gather(views.reshape(x, [x.size]), indices, 0)


@reads("gather.default")
def gather(call: Call, x: Tensor, axis: int, indices: Tensor, sparse_grad: bool = False) -> Tensor:
    if indices.size == 0:
        return indices
    x = with_axis(x)
    shape, locate = indexing.along_axis(x, with_axis(indices), axis)
    return call.graph.map(shape, x.dtype, lambda *i: checked_load(x, locate(*i), from_end=False))


def _is_mask(x: Tensor | None) -> bool:
    return x is not None and x.dtype in (DType.bool, DType.uint8)


def _without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A mask stands for the indices of its true elements, one for each of its axes."""
    result: list[Tensor | None] = []
    for each in indices:
        if each is None or not _is_mask(each):
            result.append(each)
            continue
        covered = x.shape[len(result) : len(result) + each.rank]
        same_shape(x.graph, each.shape, covered, "the shapes of a mask and of what it selects from")
        rows = views.split(selection.nonzero(each), 0, [1] * each.rank)
        result += [views.squeeze(row, [0]) for row in rows]
    return result


@reads("index.Tensor")
def index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    shape, locate = indexing.by_arrays(x, _without_masks(x, indices))
    return call.graph.map(shape, x.dtype, lambda *i: checked_load(x, locate(*i)))


@reads("_unsafe_index.Tensor")
def index_within_range(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """PyTorch's own spelling of a resize. With no check, a call need not wait for the GPU.

    A position can round up to the size, where PyTorch's kernels take the last element.
    """
    shape, locate = indexing.by_arrays(x, _without_masks(x, indices))

    def inside(i: Dim | Expr, size: Dim) -> Dim:
        if not isinstance(i, Expr):
            return i
        i = expr.cast(i, DType.int64)
        return expr.computed(expr.clip(expr.select(i < 0, i + size, i), 0, size - 1), size)

    def element(*index: Dim) -> Expr:
        return x[[*map(inside, locate(*index), x.shape)]]

    possible = expr.less(0, x.size) | expr.equal(dims.product(shape), 0)
    call.graph.require(possible, "cannot index the empty tensor of shape {}", x.shape)
    return call.graph.map(shape, x.dtype, element)


@reads("index_put", "_unsafe_index_put")
def index_put(
    _: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    values, mask = cast(values, x.dtype), indices[0]
    if mask is not None and _is_mask(mask) and len(indices) == 1 and values.size == 1:
        mask = views.unsqueeze(cast(mask, DType.bool), range(mask.rank, x.rank))
        new = views.reshape(values, [])
        add = Op.or_ if x.dtype is DType.bool else Op.add
        return where(mask, apply(add, x, new) if accumulate else new, x)
    shape, locate = indexing.by_arrays(x, _without_masks(x, indices))
    values = views.squeeze(values, range(max(values.rank - len(shape), 0)))
    return scatter(x, broadcast_to(values, shape), locate, Op.add if accumulate else None)


def _updates(
    call: Call, x: Tensor, axis: int, indices: Tensor, source: Argument
) -> tuple[Tensor, Locate]:
    """A source may be larger than the indices."""
    shape, locate = indexing.along_axis(x, with_axis(indices), axis)
    source = call.tensor(source, x.dtype)
    if not source.rank:
        return broadcast_to(source, shape), locate
    fits = expr.all_of([*map(expr.at_most, shape, source.shape)])
    call.graph.require(fits, "indices of shape {} exceed a source of {}", shape, source.shape)
    return views.strided(source, {axis: (0, size, 1) for axis, size in enumerate(shape)}), locate


@reads("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter_along(
    call: Call, x: Tensor, axis: int, indices: Tensor, source: Argument, reduce: str | None = None
) -> Tensor:
    if indices.size == 0:
        return x
    op = choice("reduce", reduce, {None: None, "add": Op.add, "multiply": Op.mul})
    x = with_axis(x)
    return scatter(x, *_updates(call, x, axis, indices, source), op, from_end=False)


@reads("scatter_add.default")
def scatter_add(call: Call, x: Tensor, axis: int, indices: Tensor, source: Tensor) -> Tensor:
    return scatter_along(call, x, axis, indices, source, "add")


@reads("scatter_reduce.two")
def scatter_reduce(
    call: Call,
    x: Tensor,
    axis: int,
    indices: Tensor,
    source: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Tensor:
    if indices.size == 0:
        return x
    x = with_axis(x)
    return _combined(x, *_updates(call, x, axis, indices, source), reduce, include_self)


@reads("index_reduce.default")
def index_reduce(
    _: Call,
    x: Tensor,
    axis: int,
    indices: Tensor,
    source: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Tensor:
    return _combined(*_slices(x, axis, indices, source), reduce, include_self)


@reads("index_add.default")
def index_add(
    call: Call, x: Tensor, axis: int, indices: Tensor, source: Tensor, alpha: Argument = 1
) -> Tensor:
    if alpha != 1:
        source = apply(
            Op.and_ if x.dtype is DType.bool else Op.mul, source, call.tensor(alpha, x.dtype)
        )
    return scatter(*_slices(x, axis, indices, source), Op.add, from_end=False)


@reads("index_copy.default")
def index_copy(_: Call, x: Tensor, axis: int, indices: Tensor, source: Tensor) -> Tensor:
    return scatter(*_slices(x, axis, indices, source), from_end=False)


def _slices(x: Tensor, axis: int, indices: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Locate]:
    """Each slice of `source` along `axis` goes to the slice of `x` that its index names."""
    x, indices, source = map(with_axis, (x, indices, source))
    axis = axis_of(axis, x.rank)
    expected = with_item(x.shape, axis, indices.size)
    same_shape(x.graph, source.shape, expected, "the shapes of a source and of its destination")
    return x, source, lambda *i: with_item(i, axis, indices[i[axis]])


@reads("max_unpool2d.default", "max_unpool3d.default")
def max_unpool(call: Call, x: Tensor, indices: Tensor, sizes: Sequence[Dim], *_: object) -> Tensor:
    outer = x.shape[: -len(sizes)]
    zeros = full(call.graph, [*outer, dims.product(sizes)], x.dtype, 0)
    filled = scatter(zeros, x, lambda *i: [*i[: len(outer)], indices[i]], from_end=False)
    return views.reshape(filled, [*outer, *sizes])


@reads("put.default")
def put(call: Call, x: Tensor, indices: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat, indices, source = (views.reshape(each, [each.size]) for each in (x, indices, source))
    return views.reshape(index_put(call, flat, [indices], source, accumulate), x.shape)


def _counts(x: Tensor, updates: Tensor, locate: Locate) -> Tensor:
    """Count the updates of each element. An axis along which whole slices move has size 1."""
    index = dims.fresh_indices(updates.shape)
    place = locate(*index)
    looked_up = variables_of(*(at for at in place if isinstance(at, Expr)))
    is_whole = [
        at is i and i not in looked_up and size == count
        for at, i, size, count in zip(place, index, x.shape, updates.shape, strict=True)
    ]

    def filled(like: Tensor, number: int) -> Tensor:
        shape = [1 if whole else size for whole, size in zip(is_whole, like.shape, strict=True)]
        return full(x.graph, shape, DType.int64, number)

    return scatter(filled(x, 0), filled(updates, 1), locate, Op.add, from_end=False)


def _combined(x: Tensor, updates: Tensor, locate: Locate, how: str, include_self: bool) -> Tensor:
    op, counts = choice("reduce", how, _COMBINERS), _counts(x, updates, locate)
    if not include_self:
        neutral = scalar.identity(op, x.dtype)
        x = pointwise(lambda a, n: expr.select(n > 0, neutral, a), x, counts, dtype=x.dtype)
    result = scatter(x, updates, locate, op, from_end=False)
    if how != "mean":
        return result

    def mean(total: Expr, count: Expr) -> Expr:
        count = expr.cast(expr.maximum(count + int(include_self), 1), total.dtype)
        rounds_up = expr.FALSE if x.dtype.is_float else expr.apply(Op.rem, total, count) < 0
        return total / count - expr.cast(rounds_up, total.dtype)

    return pointwise(mean, result, counts, dtype=x.dtype)


@reads("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    call: Call,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scale_gradients: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_index: int = -1,
) -> list[Tensor]:
    if indices.rank != 1:
        raise ModelError("the indices must be a vector")
    graph, count = call.graph, offsets.size - include_last_offset
    rows = embedding(call, table, indices)
    if weights is not None:
        rows = apply(Op.mul, rows, views.unsqueeze(weights, [1]))

    def start(k: Dim) -> list[Expr]:
        return [expr.clip(expr.cast(offsets[k], DType.int64), 0, indices.size)]

    none = full(graph, [indices.size + 1], DType.int64, 0)
    starts = scatter(none, full(graph, offsets.shape, DType.int64, 1), start, Op.add)
    started = scans.cumulative(Op.add, starts, 0)

    def bag(at: Dim) -> Expr:
        """Padding goes to one more bag, which is dropped."""
        return expr.select(expr.equal(indices[at], padding_index), count, started[at] - 1)

    bags = graph.map(indices.shape, DType.int64, bag)
    zeros = full(graph, [count + 1, table.shape[1]], table.dtype, 0)
    how = choice("mode", mode, {0: "sum", 1: "mean", 2: "amax"})
    filled = _combined(zeros, rows, lambda at, column: [bags[at], column], how, include_self=False)
    return [views.strided(filled, {0: (0, count, 1)})]


@reads("masked_select")
def masked_select(_: Call, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = expand(x, mask.shape), expand(mask, x.shape)
    return selection.compress(views.reshape(x, [x.size]), views.reshape(mask, [mask.size]), 0)


@reads("masked_scatter")
def masked_scatter(_: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return selection.spread_into(x, mask, source)


@reads("nonzero")
def nonzero(_: Call, x: Tensor) -> Tensor:
    return views.transpose(selection.nonzero(x), [1, 0])


@reads("nonzero_static")
def nonzero_static(call: Call, x: Tensor, size: Dim, fill_value: int = -1) -> Tensor:
    found = nonzero(call, x)
    return call.graph.map([size, x.rank], DType.int64, lambda *i: found.padded(i, fill_value))


@reads("repeat_interleave.Tensor")
def repeated_positions(call: Call, counts: Tensor, output_size: Dim | None = None) -> Tensor:
    positions = selection.repeated_positions(counts)
    if output_size is None:
        return positions
    same_shape(call.graph, positions.shape, [output_size], "output_size and the sum of repeats")
    return views.strided(positions, {0: (0, dims.maximum(output_size, 0), 1)})
