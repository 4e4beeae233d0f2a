"""Backward operators, which a model calls for guidance or saliency, or through `torch.nn.grad`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from planish.frontends.torch.operators.windows import windows_of
from planish.frontends.torch.registry import Call, reads
from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim, with_item
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.core import linear, reduction, views
from planish.ops.core.creation import full
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.linear import Window
from planish.ops.core.scatter import scatter
from planish.ops.nn import pooling
from planish.ops.nn.transposed_conv import conv_transpose

_FEW_WINDOWS = 16
"""Trying each of so few is quicker than gathering those that cover a position."""


def _spread(
    x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, sizes: Sequence[Dim]
) -> Tensor:
    """Return the transposed convolution whose result has these spatial sizes."""
    fitted = [
        replace(window, after=window.after + window.spread(count) - size, overhang=False)
        for window, count, size in zip(windows, x.shape[2:], sizes, strict=True)
    ]
    return conv_transpose(x, weight, fitted, groups)


def _weight_gradient(
    read: Tensor, made: Tensor, weight: Tensor, windows: Sequence[Window], groups: int
) -> Tensor:
    """A plain convolution by `weight` takes the shape of `read` to that of `made`."""
    outputs, inputs = weight.shape[:2]

    def element(output: Dim, channel: Dim, *tap: Dim) -> Expr:
        source = dims.floordiv(output, dims.floordiv(outputs, groups)) * inputs + channel

        def factors(item: Dim, *at: Dim) -> tuple[Expr, Expr]:
            under = linear.under_windows(read, windows, (item, source, *at), tap)
            return made[item, output, *at], under

        return reductions.dot([made.shape[0], *made.shape[2:]], factors, weight.dtype)

    return weight.graph.map(weight.shape, weight.dtype, element)


@reads("convolution_backward")
def convolution(
    call: Call,
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    _bias_shape: object,
    strides: Sequence[Dim],
    pads: Sequence[Dim],
    dilations: Sequence[Dim],
    transposed: bool,
    _output_pads: Sequence[Dim],
    groups: Dim,
    _wanted: Sequence[bool],
) -> list[Tensor]:
    rank, groups = weight.rank - 2, call.graph.static(groups)
    windows = windows_of(call, rank, weight.shape[2:], strides, pads, dilations, overhang=False)
    if transposed:
        whole = linear.conv(gradient, weight, windows, groups)
        of_input = views.strided(whole, {axis: (0, x.shape[axis], 1) for axis in range(x.rank)})
    else:
        of_input = _spread(gradient, weight, windows, groups, x.shape[2:])
    read, made = (gradient, x) if transposed else (x, gradient)
    of_bias = reduction.reduce(Op.add, gradient, [0, *range(2, x.rank)], keep=False)
    return [of_input, _weight_gradient(read, made, weight, windows, groups), of_bias]


def _as_planes(x: Tensor) -> Tensor:
    return views.reshape(x, [dims.product(x.shape[:-2]), 1, *x.shape[-2:]])


@reads("max_pool2d_with_indices_backward")
def max_pool(call: Call, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    positions = rest[-1]
    zeros = full(call.graph, [*x.shape[:-2], x.shape[-2] * x.shape[-1]], x.dtype, 0)
    flat = scatter(zeros, gradient, lambda *i: [*i[:-2], positions[i]], Op.add, from_end=False)
    return views.reshape(flat, x.shape)


@reads("avg_pool2d_backward")
def average_pool(
    call: Call,
    gradient: Tensor,
    x: Tensor,
    sizes: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    graph, wide = call.graph, x.dtype.compute
    windows = windows_of(call, 2, sizes, strides, pads, 1, ceil_mode)
    planes = cast(_as_planes(gradient), wide)
    if divisor is None:
        ones = full(graph, [1, 1, *x.shape[-2:]], wide, 1)
        means = pooling.average_pool(ones, windows, count_padding=count_padding)
        totals = pooling.pool(Op.add, ones, windows)
        shares = pointwise(lambda a, mean, total: a * mean / total, planes, means, totals)
    else:
        shares = pointwise(lambda a: a / divisor, planes)
    weight = full(graph, [1, 1, *(window.size for window in windows)], wide, 1)
    return views.reshape(_spread(shares, weight, windows, 1, x.shape[-2:]), x.shape)


@reads("_adaptive_avg_pool2d_backward")
def adaptive_pool(_: Call, gradient: Tensor, x: Tensor) -> Tensor:
    result = cast(gradient, x.dtype.compute)
    for axis in (x.rank - 2, x.rank - 1):
        result = _shared_out(result, axis, x.shape[axis])
    return result


def _shared_out(x: Tensor, axis: int, length: Dim) -> Tensor:
    count = x.shape[axis]
    is_few = dims.estimate(count) <= _FEW_WINDOWS
    tried = count if is_few else dims.ceildiv(count, length) + 1

    def element(*index: Dim) -> Expr:
        def share(step: Dim) -> Expr:
            window = step if is_few else dims.floordiv(index[axis] * count, length) + step
            start = dims.floordiv(window * length, count)
            width = dims.ceildiv((window + 1) * length, count) - start
            covers = expr.in_range([index[axis] - start], [width])
            return expr.select(covers, x.padded(with_item(index, axis, window)) / width, 0)

        return reductions.reduce(Op.add, [tried], share)

    return x.graph.map(with_item(x.shape, axis, length), x.dtype, element)
