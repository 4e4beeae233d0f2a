"""Matmuls and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from planish.errors import ModelError
from planish.ir import dims, expr
from planish.ir.dims import Dim, Shape
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Operand
from planish.ir.reductions import Dot, dot
from planish.ir.scalar import Op
from planish.numerics.quantized_weights import RoundableDot
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import (
    as_shape,
    common_dtype,
    float_dtype,
    require_rank,
    same_shape,
    same_size,
)
from planish.ops.core.elementwise import (
    apply,
    broadcast_index,
    broadcast_shapes,
    broadcast_to,
    cast,
    pointwise,
)
from planish.ops.core.views import concat, reshape, squeeze, strided, unsqueeze


def matmul(a: Tensor, b: Tensor, *, may_round: bool = False) -> Tensor:
    """As NumPy's. `may_round` lets a back end quantise `a`, if `b` is quantised weights."""
    graph, dtype = a.graph, common_dtype(a, b)
    if a.rank == 0 or b.rank == 0:
        raise ModelError("a matmul does not take a scalar")
    if a.rank == 1:
        return squeeze(
            matmul(unsqueeze(a, [0]), b, may_round=may_round), [-2 if b.rank > 1 else -1]
        )
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1])), [-1])
    depth = same_size(graph, a.shape[-1], b.shape[-2], "the inner sizes of a matmul")
    batch = broadcast_shapes(graph, a.shape[:-2], b.shape[:-2])

    def element(*index: Dim) -> Expr:
        *outer, row, column = index
        left, right = (broadcast_index(graph, x.shape[:-2], outer, batch) for x in (a, b))
        x = dot([depth], lambda k: (a[*left, row, k], b[*right, k, column]), dtype)
        return (
            RoundableDot(x.over, x.left, x.right, dtype) if may_round and isinstance(x, Dot) else x
        )

    return graph.map((*batch, a.shape[-2], b.shape[-1]), dtype, element)


def gemm(a: Tensor, b: Tensor, c: Tensor | None, alpha: float = 1, beta: float = 1) -> Tensor:
    """Return `alpha * a @ b + beta * c`. With a `beta` of 0, `c` is not read."""
    if not a.dtype.is_float and (alpha % 1 or beta % 1):
        left, right = (cast(x, DType.float64) for x in (a, b))
        return cast(gemm(left, right, c and cast(c, DType.float64), alpha, beta), a.dtype)
    result = _scaled(matmul(a, b), alpha)
    if c is None or beta == 0:
        return result
    return apply(Op.add, result, broadcast_to(_scaled(c, beta), result.shape))


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else pointwise(lambda a: a * factor, x)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Shape a vector so that it broadcasts along axis 1 of `x`."""
    require_rank(x, 2)
    same_shape(x.graph, values.shape, x.shape[1:2], "the channels of a parameter and of its data")
    return reshape(values, [values.size, *[1] * (x.rank - 2)])


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else apply(Op.add, x, per_channel(bias, x))


@dataclass(frozen=True)
class Window:
    """How a convolution or a pool slides along one axis."""

    size: Dim
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    overhang: bool = False
    """Whether the last window may reach past the padding, so long as it starts before it."""

    def __post_init__(self) -> None:
        if self.stride < 1 or self.dilation < 1:
            raise ModelError("strides and dilations must be positive")

    @property
    def span(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    def count(self, graph: Builder, length: Dim) -> Dim:
        """Return how many windows fit."""
        # One clamp at the end of a chain of windows is how exporters spell the same size.
        if isinstance(length, dims.Max) and 0 in length.children:
            unclamped = length.left + length.right
            length = unclamped if graph.presume_nonnegative(unclamped) else length
        padded = length + self.before + self.after + (self.stride - 1) * self.overhang
        fits = expr.at_most(self.span, padded + self.stride)
        graph.require(fits, "a window of {} does not fit a padded size of {}", self.span, padded)
        count = dims.floordiv(padded - self.span + self.stride, self.stride)
        if self.overhang:
            count = dims.minimum(count, dims.ceildiv(length + self.before, self.stride))
        return graph.clamp_size(count)

    def spread(self, count: Dim) -> Dim:
        """The inverse of `count`: return the length that so many windows cover."""
        return (count - 1) * self.stride + self.span - self.before - self.after

    def padded_by(self, total: Dim, *, odd_first: bool) -> Window:
        """Share padding between the two ends."""
        before = dims.floordiv(total + odd_first, 2)
        return replace(self, before=before, after=total - before)

    def covering(self, length: Dim, *, odd_first: bool) -> Window:
        """Pad so that there is a window for each stride of the input."""
        reach = (dims.ceildiv(length, self.stride) - 1) * self.stride + self.span
        return self.padded_by(dims.maximum(reach - length, 0), odd_first=odd_first)

    def source(self, position: Dim, tap: Dim) -> Dim:
        """Return where a tap of the window at `position` falls in the input."""
        return position * self.stride + tap * self.dilation - self.before


def under_windows(
    x: Tensor, windows: Sequence[Window], index: Shape, tap: Shape, fill: Operand = 0
) -> Expr:
    """Load what a tap covers when the windows are at `index`: [item, channel, *position]."""
    source = tuple(map(Window.source, windows, index[2:], tap))
    padded = [a for a, w in enumerate(windows) if (w.before, w.after) != (0, 0) or w.overhang]
    inside = expr.in_range([source[a] for a in padded], [x.shape[a + 2] for a in padded])
    return expr.branch(inside, x[*index[:2], *source], fill)


def conv(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int = 1) -> Tensor:
    """`x` is [batch, channels, *spatial] and `weight` [filters, channels / groups, *window]."""
    graph, dtype = x.graph, common_dtype(x, weight)
    if not x.rank == weight.rank == len(windows) + 2 or groups < 1:
        raise ModelError(f"cannot convolve {list(x.shape)} with {list(weight.shape)}")
    filters, depth = weight.shape[:2]
    same_size(graph, x.shape[1], depth * groups, "the channels of input and weights")
    whole = expr.equal(dims.mod(filters, groups), 0)
    graph.require(whole, "{} filters do not make {} groups", filters, groups)
    taps: Shape = weight.shape[2:]
    counts = [window.count(graph, size) for window, size in zip(windows, x.shape[2:], strict=True)]

    group_size = dims.floordiv(filters, groups)

    # The group has an axis of its own, so that it is the batch of a matmul.
    def element(item: Dim, group: Dim, member: Dim, *position: Dim) -> Expr:
        def factors(channel: Dim, *tap: Dim) -> tuple[Expr, Expr]:
            pixel = under_windows(x, windows, (item, group * depth + channel, *position), tap)
            return pixel, weight[group * group_size + member, channel, *tap]

        return dot([depth, *taps], factors, dtype)

    grouped = graph.map((x.shape[0], groups, group_size, *counts), dtype, element)
    return reshape(grouped, (x.shape[0], filters, *counts))


def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor | None, dilation: int
) -> tuple[Tensor, Tensor]:
    """Convolve each channel of [batch, channels, time] with its own [channels, 1, taps] filter.

    `state` is the samples before `x`, or else zeros. The second result is the next call's `state`.
    """
    graph, dtype = x.graph, float_dtype(x, weight)
    require_rank(x, 3, 3)
    require_rank(weight, 3, 3)
    (batch, channels, length), window = x.shape, Window(weight.shape[2], 1, dilation)
    same_shape(graph, weight.shape[:2], (channels, 1), "the channels of input and weights")
    [history] = as_shape(graph, [window.span - 1])
    if state is None:
        state = graph.map((batch, channels, history), dtype, lambda *_: 0)
    same_shape(graph, state.shape, (batch, channels, history), "the shapes of state and history")
    whole = concat([state, x], 2)

    def element(item: Dim, channel: Dim, time: Dim) -> Expr:
        def factors(tap: Dim) -> tuple[Expr, Expr]:
            return whole[item, channel, window.source(time, tap)], weight[channel, 0, tap]

        return dot([window.size], factors, dtype)

    return graph.map(x.shape, dtype, element), strided(whole, {2: (length, history, 1)})
