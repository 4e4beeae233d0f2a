"""Scatters and KV cache appends. Of several writes to one element, the last wins."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from planish.errors import ModelError
from planish.ir import dims, expr
from planish.ir.dims import Dim, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Expr, Fault, Value
from planish.ir.graph import Append, Scatter
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, common_dtype, same_shape
from planish.ops.core.elementwise import cast, floored_remainder, pointwise
from planish.ops.core.indexing import Locate, resolve


def scatter(
    x: Tensor,
    updates: Tensor,
    locate: Locate,
    op: Op | None = None,
    *,
    only: Callable[..., Expr] = lambda *_: TRUE,
    from_end: bool = True,
) -> Tensor:
    """Return `x` with each update for which `only(*index)` holds written at `locate(*index)`.

    With `op`, an update is combined with what is there. An index out of range fails the run.
    """
    dtype = common_dtype(x, updates)
    if dtype is DType.string:
        raise ModelError("this operator does not take strings")
    if dtype is DType.bool and op is not None:
        op = {Op.add: Op.max, Op.mul: Op.min}.get(op, op)
    index = dims.fresh_indices(updates.shape)
    target, ok = resolve(locate(*index), x.shape, from_end=from_end)
    wanted = only(*index)
    mask = expr.check(~wanted | ok, wanted & ok, Fault.index_out_of_range)
    output = Value(dtype if op is None else dtype.compute, x.shape)
    body, over = x[dims.axes(x.shape)], dims.indices_in(index)
    [result] = x.graph.emit(Scatter(output, body, over, target, updates[index], mask, op))
    return cast(result, dtype)


def append(cache: Tensor, new: Tensor, starts: Tensor, length: Dim, axis: int) -> Tensor:
    """Return `length` rows along `axis`: each item's cache up to its start, `new`, and then zeros.

    Items are along the first axis. What does not fit is dropped.
    """
    output = Value(common_dtype(cache, new), with_item(new.shape, axis, length))
    axes, index = dims.axes(output.shape), dims.fresh_indices(new.shape)
    kept = expr.in_range(axes, cache.shape) & (starts[axes[0]] > axes[axis])
    row = starts[index[0]] + index[axis]
    target, fits = resolve(with_item(index, axis, row), output.shape, from_end=False)
    body, over = expr.only_if(kept, cache[axes]), dims.indices_in(index)
    return cache.graph.emit(Append(output, body, over, target, new[index], fits, None, axis))[0]


def scatter_mean(x: Tensor, updates: Tensor, locate: Locate) -> Tensor:
    """Average each element of `x` with its updates. Integers round down."""
    dtype = common_dtype(x, updates)
    if dtype is DType.bool:
        raise ModelError("a mean does not take bool")
    wide = DType.float64 if dtype.is_float else DType[f"{dtype.kind}64"]

    def total(part: Callable[[Expr], Expr]) -> Tensor:
        own, others = (pointwise(part, cast(each, wide)) for each in (x, updates))
        return scatter(own, others, locate, Op.add)

    def exact_mean(high: Expr, low: Expr, count: Expr) -> Expr:
        rest = floored_remainder(high, count)
        return (((high - rest) / count) << 32) + ((rest << 32) + low) / count

    counts = total(lambda _: expr.const(1, wide))
    if dtype.is_float:
        return cast(pointwise(lambda a, n: a / n, total(lambda a: a), counts), dtype)
    # Each half of the integers has a sum of its own, so that neither overflows.
    halves = total(lambda a: a >> 32), total(lambda a: a & 0xFFFFFFFF)
    return cast(pointwise(exact_mean, *halves, counts), dtype)


def write_sequences(
    cache: Tensor, updates: Tensor, starts: Tensor | None, axis: int, *, circular: bool
) -> Tensor:
    """Overwrite a run along `axis` that begins, for each item of the batch, at its start."""
    graph, axis = cache.graph, axis_of(axis, cache.rank)
    if axis == 0 or updates.rank != cache.rank:
        raise ModelError(f"cannot write {list(updates.shape)} along axis {axis} of a cache")
    capacity = cache.shape[axis]
    same_shape(graph, with_item(updates.shape, axis, capacity), cache.shape, "the other sizes")
    if starts is not None:
        same_shape(graph, starts.shape, cache.shape[:1], "the batch sizes")

    def locate(*index: Dim) -> Sequence[Dim | Expr]:
        at = expr.position(index[axis])
        if starts is not None:
            at += expr.cast(starts[index[0]], DType.int64)
        return with_item(
            index, axis, floored_remainder(at, expr.position(capacity)) if circular else at
        )

    return scatter(cache, updates, locate, from_end=False)
