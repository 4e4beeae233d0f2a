"""Operators that go by the order of elements: medians, modes, searches, counts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from planish.errors import ModelError
from planish.frontends.torch.registry import Argument, Call, reads, with_axis
from planish.ir import expr
from planish.ir.dims import Dim, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of
from planish.ops.core import ordering, scans, selection, views
from planish.ops.core.creation import full
from planish.ops.core.elementwise import same_value
from planish.ops.core.indexing import gather_elements
from planish.ops.core.scatter import scatter

_MOST_HALVINGS = 40


def _taken(x: Tensor, indices: Tensor, axis: int, keep: bool) -> list[Tensor]:
    results = gather_elements(x, indices, axis), indices
    return [each if keep else views.squeeze(each, [axis]) for each in results]


@reads("kthvalue.default")
def kth_value(_: Call, x: Tensor, k: Dim, axis: int = -1, keep: bool = False) -> list[Tensor]:
    x = with_axis(x)
    return _taken(x, ordering.arg_kth(x, k - 1, axis), axis, keep)


def _median(skips_nan: bool, _: Call, x: Tensor, axis: int, keep: bool = False) -> list[Tensor]:
    x = with_axis(x)
    return _taken(x, ordering.arg_median(x, axis, skip_nan=skips_nan), axis, keep)


def _median_of_all(skips_nan: bool, call: Call, x: Tensor) -> Tensor:
    if x.size == 0:
        raise ModelError("an empty tensor is not supported")
    return _median(skips_nan, call, views.reshape(x, [x.size]), 0)[0]


for _name in ("median", "nanmedian"):
    reads(f"{_name}.dim")(partial(_median, _name == "nanmedian"))
    reads(f"{_name}.default")(partial(_median_of_all, _name == "nanmedian"))


def _latest(x: Tensor, axis: int, holds: Callable[..., Expr]) -> Tensor:
    """Return for each element the last position, up to its own, where a condition holds."""
    marks = x.graph.map(x.shape, DType.int64, lambda *i: expr.select(holds(*i), i[axis], 0))
    return scans.cumulative(Op.max, marks, axis)


@reads("mode.default")
def mode(call: Call, x: Tensor, axis: int = -1, keep: bool = False) -> list[Tensor]:
    x = with_axis(x)
    axis = axis_of(axis, x.rank)
    order = ordering.argsort(x, axis)
    ordered = gather_elements(x, order, axis)

    def starts_run(*i: Dim) -> Expr:
        return ~expr.equal(ordered[i], ordered.padded(with_item(i, axis, i[axis] - 1)))

    starts = _latest(x, axis, starts_run)
    lengths = call.graph.map(x.shape, DType.int64, lambda *i: i[axis] - starts[i])
    longest = ordering.arg_extreme(Op.max, lengths, axis)
    return _taken(x, gather_elements(order, longest, axis), axis, keep)


def _running_extreme(op: Op, _: Call, x: Tensor, axis: int) -> list[Tensor]:
    x = with_axis(x)
    extremes = scans.cumulative(op, x, axis)
    return [extremes, _latest(x, axis, lambda *i: same_value(x[i], extremes[i]))]


reads("cummax.default")(partial(_running_extreme, Op.max))
reads("cummin.default")(partial(_running_extreme, Op.min))


@reads("searchsorted.Tensor", "searchsorted.Scalar")
def search(
    call: Call,
    table: Tensor,
    wanted: Argument,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Halve as PyTorch does, so that the answer is the same for a table with NaNs."""
    dtype = call.common_dtype(2)
    table, sought = call.tensor(table, dtype), call.tensor(wanted, dtype)
    table = table if sorter is None else gather_elements(table, sorter, -1)
    size, right = table.shape[-1], right or side == "right"

    def halved(*index: Dim) -> Expr:
        *at, end = index
        low, high = bounds[*at, 0], bounds[*at, 1]
        middle = (low + high) >> 1
        row = at[: table.rank - 1]
        entry = expr.only_if(low < high, table[*row, expr.computed(middle, size)])
        is_after = (low < high) & ~(entry > sought[at] if right else entry >= sought[at])
        sides = expr.select(is_after, middle + 1, low), expr.select(is_after, high, middle)
        return expr.select(expr.equal(end, 0), *sides)

    bounds = call.graph.map((*sought.shape, 2), DType.int64, lambda *i: i[-1] * size)
    for _ in range(size.bit_length() if isinstance(size, int) else _MOST_HALVINGS):
        bounds = call.graph.map(bounds.shape, DType.int64, halved)
    return call.graph.map(sought.shape, DType.int64, lambda *i: bounds[*i, 0])


@reads("histc.default")
def histogram(call: Call, x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    if not low < high or x.dtype.compute is not x.dtype:
        raise ModelError("only given bounds, and types of 32 bits or more, are supported")

    def bin_of(*i: Dim) -> list[Expr]:
        place = expr.cast((x[i] - low) * bins / (high - low), DType.int64)
        return [expr.minimum(place, bins - 1)]

    return scatter(
        full(call.graph, [bins], DType.int64, 0),
        full(call.graph, x.shape, DType.int64, 1),
        bin_of,
        Op.add,
        only=lambda *i: (x[i] >= low) & (x[i] <= high),
    )


@reads("bincount")
def bin_counts(call: Call, bins: Tensor, weights: Tensor | None = None, fewest: Dim = 0) -> Tensor:
    amounts = weights or full(call.graph, bins.shape, call.dtype, 1)
    return selection.tally(bins, call.tensor(amounts, call.dtype), fewest)


def _distinct(find: Callable[..., selection.Unique], x: Tensor, axis: int | None) -> list[Tensor]:
    """With no axis, the elements are compared. To PyTorch, no NaN is the same as another."""
    if axis is not None:
        values, _, inverse, counts = find(x, axis, same=expr.equal)
        return [values, inverse, counts]
    values, inverse, counts = _distinct(find, views.reshape(x, [x.size]), 0)
    return [values, views.reshape(inverse, x.shape), counts]


@reads("_unique", "_unique2")
def unique_elements(_: Call, x: Tensor, *_flags: bool) -> list[Tensor]:
    return _distinct(selection.unique, x, None)


@reads("unique_dim")
def unique_slices(_: Call, x: Tensor, axis: int, *_flags: bool) -> list[Tensor]:
    return _distinct(selection.unique, x, axis)


@reads("unique_consecutive")
def runs(
    _: Call, x: Tensor, _inverse: bool = False, _counts: bool = False, axis: int | None = None
) -> list[Tensor]:
    return _distinct(selection.runs, x, axis)
