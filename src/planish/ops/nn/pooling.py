"""Pools over windows of a tensor that is [batch, channels, *spatial]."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from planish.ir import dims, expr, reductions, row_major, scalar
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import as_shape, float_dtype, require_rank, same_shape
from planish.ops.core.creation import full
from planish.ops.core.elementwise import cast, pointwise, same_value
from planish.ops.core.linear import Window, under_windows
from planish.ops.core.reduction import magnitude_power, root, type_of_squares
from planish.ops.core.scatter import scatter
from planish.ops.core.views import reshape


def pool(
    op: Op,
    x: Tensor,
    windows: Sequence[Window],
    *,
    before: Callable[[Expr], Expr] = lambda element: element,
    dtype: DType | None = None,
) -> Tensor:
    """Return the `op` of `before(element)` over each window; padding does not take part."""
    require_rank(x, len(windows) + 2, len(windows) + 2)
    if op is Op.max and _is_worth_separating(windows):
        first, *rest = windows
        rows = pool(op, x, [Window(1), *rest], before=before, dtype=dtype)
        return pool(op, rows, [first, *[Window(1)] * len(rest)])
    counts = [w.count(x.graph, size) for w, size in zip(windows, x.shape[2:], strict=True)]
    fill = scalar.identity(op, x.dtype)

    taps = [*map(_taps_that_reach, windows, x.shape[2:])]

    def element(*index: Dim) -> Expr:
        return reductions.reduce(
            op, taps, lambda *tap: before(under_windows(x, windows, index, tap, fill))
        )

    return x.graph.map((*x.shape[:2], *counts), dtype or x.dtype, element)


def _is_worth_separating(windows: Sequence[Window]) -> bool:
    """Large windows that overlap take far fewer comparisons one axis at a time.

    One without padding may be global, and gain nothing.
    """
    return len(windows) > 1 and all(
        isinstance(w.size, int) and w.size >= 7 and w.stride == 1 and w.before != 0 for w in windows
    )


def _taps_that_reach(window: Window, length: Dim) -> Dim:
    """An overhanging window may be far longer than the input, as in EfficientNet's last pool."""
    reach = dims.ceildiv(length + window.before, window.dilation)
    return dims.minimum(window.size, reach) if isinstance(reach, int) and reach > 0 else window.size


def average_pool(x: Tensor, windows: Sequence[Window], *, count_padding: bool) -> Tensor:
    total = pool(Op.add, x, windows, dtype=float_dtype(x).compute)

    def taps_inside(window: Window, position: Dim, length: Dim) -> Dim:
        low, high = (-window.before, length + window.after) if count_padding else (0, length)
        if not window.overhang and (low, high) == (-window.before, length + window.after):
            return window.size
        first, end = (
            dims.ceildiv(edge - window.source(position, 0), window.dilation) for edge in (low, high)
        )
        return dims.minimum(end, window.size) - dims.maximum(first, 0)

    def divisor(*position: Dim) -> Expr:
        taps = map(taps_inside, windows, position, x.shape[2:])
        return expr.as_expr(dims.product(taps), x.dtype)

    divisors = x.graph.map(total.shape[2:], total.dtype, divisor)
    return pointwise(lambda a, b: a / b, total, divisors, dtype=x.dtype)


def _adaptive(
    op: Op, x: Tensor, sizes: Sequence[Dim], position: Sequence[Dim], term: Callable[..., Expr]
) -> tuple[Expr, Dim]:
    """Reduce `term(*source)` over a window, and return that with the window's area.

    There are `sizes` windows along the axes, which they share as evenly as they can.
    """
    axes = list(zip(position, x.shape[2:], sizes, strict=True))
    starts = [dims.floordiv(i * length, size) for i, length, size in axes]
    ends = [dims.ceildiv((i + 1) * length, size) for i, length, size in axes]
    counts = [end - start for start, end in zip(starts, ends, strict=True)]
    longest = []
    for _, length, size in axes:
        whole, rest = dims.divide(length, size)
        longest.append(whole if rest == 0 else dims.ceildiv(length, size) + 1)

    def inside(*tap: Dim) -> Expr:
        value = term(*(start + i for start, i in zip(starts, tap, strict=True)))
        return expr.branch(expr.in_range(tap, counts), value, scalar.identity(op, value.dtype))

    return reductions.reduce(op, longest, inside), dims.product(counts)


def _adaptive_shape(x: Tensor, sizes: Sequence[Dim]) -> Sequence[Dim]:
    require_rank(x, len(sizes) + 2, len(sizes) + 2)
    return (*x.shape[:2], *as_shape(x.graph, sizes))


def adaptive_average_pool(x: Tensor, sizes: Sequence[Dim]) -> Tensor:
    def element(*i: Dim) -> Expr:
        total, area = _adaptive(Op.add, x, sizes, i[2:], lambda *at: x[*i[:2], *at])
        return total / area

    return x.graph.map(_adaptive_shape(x, sizes), float_dtype(x), element)


def adaptive_max_pool(x: Tensor, sizes: Sequence[Dim]) -> tuple[Tensor, Tensor]:
    """Return each window's largest, and its first position within its own channel."""
    shape, spatial = _adaptive_shape(x, sizes), x.shape[2:]

    def element(*i: Dim) -> Expr:
        return _adaptive(Op.max, x, sizes, i[2:], lambda *at: x[*i[:2], *at])[0]

    def first_match(*i: Dim) -> Expr:
        def candidate(*at: Dim) -> Expr:
            matches = same_value(x[*i[:2], *at], largest[i])
            return expr.select(matches, row_major.flatten(at, spatial), dims.product(spatial))

        return _adaptive(Op.min, x, sizes, i[2:], candidate)[0]

    largest = x.graph.map(shape, x.dtype, element)
    return largest, x.graph.map(shape, DType.int64, first_match)


def max_pool_indices(
    x: Tensor, largest: Tensor, windows: Sequence[Window], *, column_major: bool = False
) -> Tensor:
    """Return where each window first has its `largest`, as a position within its own channel."""
    spatial = x.shape[2:]
    area = dims.product(spatial)

    def first_match(*index: Dim) -> Expr:
        def candidate(*tap: Dim) -> Expr:
            source = [*map(Window.source, windows, index[2:], tap)]
            matches = same_value(under_windows(x, windows, index, tap), largest[index])
            found = expr.in_range(source, spatial) & matches
            return expr.select(found, row_major.flatten(source, spatial), area)

        return reductions.reduce(Op.min, [window.size for window in windows], candidate)

    def transposed(position: Expr) -> Dim:
        index = row_major.unflatten(expr.computed(position, area + 1), spatial)
        return row_major.flatten(index[::-1], spatial[::-1])

    positions = x.graph.map(largest.shape, DType.int64, first_match)
    return pointwise(transposed, positions) if column_major else positions


def lp_pool(x: Tensor, windows: Sequence[Window], p: float) -> Tensor:
    wide = cast(x, type_of_squares(float_dtype(x)))
    total = pool(Op.add, wide, windows, before=lambda a: magnitude_power(a, p))
    return cast(pointwise(lambda a: root(a, p), total), x.dtype)


def max_unpool(x: Tensor, positions: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Put each element at its row-major position in a tensor of zeros."""
    graph, shape = x.graph, as_shape(x.graph, shape)
    same_shape(graph, x.shape, positions.shape, "the shapes of data and indices")
    zeros = full(graph, [dims.product(shape)], x.dtype, 0)
    return reshape(scatter(zeros, x, lambda *i: [positions[i]], from_end=False), shape)
