"""Normalisations. Each works in the compute type, and subtracts the mean before it squares."""

from __future__ import annotations

from collections.abc import Sequence

from planish.errors import ModelError
from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, require_rank
from planish.ops.core.elementwise import broadcast_to, cast, pointwise
from planish.ops.core.linear import per_channel
from planish.ops.core.reduction import (
    inverse_deviation,
    magnitude_power,
    mean,
    moments,
    root,
    standardize,
)
from planish.ops.core.views import reshape


def affine(x: Tensor, scale: Tensor | None, bias: Tensor | None, dtype: DType) -> Tensor:
    """Return `x * scale + bias`, rounded only once, to `dtype`."""
    given = [each for each in (scale, bias) if each is not None]

    def element(value: Expr, *parameters: Expr) -> Expr:
        if scale is not None:
            value *= expr.cast(parameters[0], value.dtype)
        if bias is not None:
            value += expr.cast(parameters[-1], value.dtype)
        return expr.cast(value, dtype.compute)

    return pointwise(element, x, *(broadcast_to(each, x.shape) for each in given), dtype=dtype)


def layer_norm(
    x: Tensor, axes: Sequence[int], scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, and in the compute type the mean and the inverse deviation."""
    center, centered, variance = moments(x, axes)
    inverse = inverse_deviation(variance, epsilon)
    standard = pointwise(lambda a, b: a * b, centered, inverse)
    return affine(standard, scale, bias, x.dtype), center, inverse


def instance_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    """`x` is [batch, channels, *spatial]."""
    standard = standardize(x, range(2, x.rank), epsilon)
    return _channel_affine(standard, scale, bias, x.dtype)


def group_norm(
    x: Tensor, groups: int, scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    """`x` is [batch, channels, *spatial]; `scale` and `bias` have an element for each channel."""
    require_rank(x, 2)
    batch, channels, *spatial = x.shape
    whole = expr.less(0, groups) & expr.equal(dims.mod(channels, max(groups, 1)), 0)
    x.graph.require(whole, "{} channels do not make {} groups", channels, groups)
    grouped = reshape(x, [batch, groups, dims.floordiv(channels, groups), *spatial])
    standard = reshape(standardize(grouped, range(2, grouped.rank), epsilon), x.shape)
    return _channel_affine(standard, scale, bias, x.dtype)


def _channel_affine(x: Tensor, scale: Tensor | None, bias: Tensor | None, dtype: DType) -> Tensor:
    return affine(x, scale and per_channel(scale, x), bias and per_channel(bias, x), dtype)


def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, center: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """Normalise by given statistics. The mean goes first, or a large one would cancel the bias."""
    wide = float_dtype(x).compute
    scale, bias, center, variance = (
        cast(per_channel(each, x), wide) for each in (scale, bias, center, variance)
    )
    factor = pointwise(lambda a, b: a * b, scale, inverse_deviation(variance, epsilon))
    if x.dtype is DType.float16:  # What cancels is far less than the rounding of `x`.
        shift = pointwise(lambda m, f, b: b - m * f, center, factor, bias)
        return pointwise(lambda a, f, b: a * f + b, x, factor, shift, dtype=x.dtype)
    return pointwise(lambda a, m, f, b: (a - m) * f + b, x, center, factor, bias, dtype=x.dtype)


def training_batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, and in the compute type the mean and the variance of each channel."""
    center, centered, variance = moments(x, [0, *range(2, x.rank)])
    standard = pointwise(lambda a, b: a * b, centered, inverse_deviation(variance, epsilon))
    result = _channel_affine(standard, scale, bias, x.dtype)
    return result, reshape(center, x.shape[1:2]), reshape(variance, x.shape[1:2])


def running_average(old: Tensor, new: Tensor, momentum: float) -> Tensor:
    def element(a: Expr, b: Expr) -> Expr:
        return a * momentum + expr.cast(b, a.dtype) * (1 - momentum)

    return pointwise(element, old, new, dtype=old.dtype)


def rms_norm(
    x: Tensor, axes: Sequence[int], scale: Tensor | None, epsilon: float, dtype: DType | None = None
) -> Tensor:
    wide = float_dtype(x).compute
    power = mean(pointwise(lambda a: a * a, x, dtype=wide), axes)
    scaled = pointwise(lambda a, b: a * b, x, inverse_deviation(power, epsilon), dtype=wide)
    return affine(scaled, scale, None, dtype or x.dtype)


def mean_variance_norm(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """Unlike elsewhere, `epsilon` is added to the deviation and not to the variance."""
    _, centered, variance = moments(x, axes)
    return pointwise(lambda a, v: a / (root(v, 2) + epsilon), centered, variance, dtype=x.dtype)


def local_response_norm(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    """Divide by `(bias + alpha * mean square of so many channels around) ** beta`."""
    require_rank(x, 2)
    if size < 1:
        raise ModelError(f"size must be positive, not {size}")

    def element(item: Dim, channel: Dim, *position: Dim) -> Expr:
        def square(k: Dim) -> Expr:
            return magnitude_power(x.padded([item, channel + k - (size - 1) // 2, *position]), 2)

        energy = reductions.reduce(Op.add, [size], square) * (alpha / size) + bias
        return x[item, channel, *position] / expr.apply(Op.pow, energy, beta)

    return x.graph.map(x.shape, float_dtype(x), element)
