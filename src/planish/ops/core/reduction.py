"""Reductions along axes, and the normalisations made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from planish.errors import ModelError
from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import axes_of, float_dtype
from planish.ops.core.creation import full
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.views import squeeze

_FAR_FROM_ONE = 2.0**300


def reduce(
    op: Op,
    x: Tensor,
    axes: Sequence[int],
    *,
    keep: bool = True,
    before: Callable[[Expr], Expr] = lambda element: element,
    after: Callable[[Expr], Expr] = lambda result: result,
    dtype: DType | None = None,
) -> Tensor:
    """Return `after(op of before(element))`; nothing is rounded to a narrow type on the way."""
    reduced = sorted(axes_of(axes, x.rank))
    kept = [axis for axis in range(x.rank) if keep or axis not in reduced]

    def element(*outer: Dim) -> Expr:
        def term(*inner: Dim) -> Expr:
            index = dict(zip(kept, outer, strict=True)) | dict(zip(reduced, inner, strict=True))
            return before(x[[index[axis] for axis in range(x.rank)]])

        return after(reductions.reduce(op, [x.shape[axis] for axis in reduced], term))

    shape = [1 if axis in reduced else x.shape[axis] for axis in kept]
    return x.graph.map(shape, dtype or x.dtype, element)


def mean(
    x: Tensor, axes: Sequence[int], *, keep: bool = True, dtype: DType | None = None
) -> Tensor:
    count = dims.product(x.shape[axis] for axis in axes_of(axes, x.rank))
    if x.dtype.is_float:
        return reduce(Op.add, x, axes, keep=keep, after=lambda total: total / count, dtype=dtype)
    if x.dtype.bits < 64:
        wide = cast(x, DType.int64)
        means = reduce(Op.add, wide, axes, keep=keep, after=lambda total: total / count)
        return cast(means, dtype or x.dtype)
    # Quotients and remainders have sums of their own, so that neither overflows.
    wholes, rests = (
        reduce(Op.add, x, axes, keep=keep, before=lambda a: expr.apply(op, a, count))
        for op in (Op.div, Op.rem)
    )

    def truncated(total: Expr, rest: Expr) -> Expr:
        total, rest = total + rest / count, expr.apply(Op.rem, rest, count)
        lower, higher = (total > 0) & (rest < 0), (total < 0) & (rest > 0)
        return expr.select(lower, total - 1, expr.select(higher, total + 1, total))

    return cast(pointwise(truncated, wholes, rests), dtype or x.dtype)


def magnitude_power(x: Expr, p: float) -> Expr:
    whole = {1: abs(x), 2: x * x, 3: abs(x) * (x * x), 4: (x * x) * (x * x)}
    return whole[int(p)] if p in whole else expr.apply(Op.pow, abs(x), p)


def root(x: Expr, p: float) -> Expr:
    if p <= 0:
        raise ModelError(f"the order of a norm must be positive, not {p}")
    return x if p == 1 else expr.apply(Op.sqrt, x) if p == 2 else expr.apply(Op.pow, x, 1 / p)


def norm(
    x: Tensor, axes: Sequence[int], *, p: float, keep: bool = True, dtype: DType | None = None
) -> Tensor:
    if p == 1:
        return reduce(Op.add, x, axes, keep=keep, before=abs, dtype=dtype)
    scaled, unit = _in_safe_range(x, axes)
    length = pointwise(lambda a, b: a * b, _plain_norm(scaled, axes, p), unit)
    return cast(length if keep else squeeze(length, axes), dtype or x.dtype)


def normalize(x: Tensor, axes: Sequence[int], p: float) -> Tensor:
    """Scale to a norm of 1. Zeros stay zeros."""
    scaled, _ = _in_safe_range(x, axes)
    length, dtype = _plain_norm(scaled, axes, p), float_dtype(x)
    inverse = pointwise(lambda a: expr.select(expr.equal(a, 0), 0, 1 / a), length)

    def share(a: Expr, factor: Expr) -> Expr:
        return expr.cast(expr.cast(a, factor.dtype) * factor, dtype.compute)

    return pointwise(share, scaled, inverse, dtype=dtype)


def _plain_norm(x: Tensor, axes: Sequence[int], p: float) -> Tensor:
    wide = type_of_squares(x.dtype)

    def power(a: Expr) -> Expr:
        return magnitude_power(expr.cast(a, wide), p)

    return reduce(Op.add, x, axes, before=power, after=partial(root, p=p), dtype=wide)


def type_of_squares(dtype: DType) -> DType:
    """Return a type in which squares neither overflow nor vanish, if there is one."""
    return DType.float32 if dtype is DType.float16 else DType.float64


def _in_safe_range(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return two factors of `x`: one that can be squared, and a power of two for each row."""
    if x.dtype is not DType.float64:
        return x, full(x.graph, (), type_of_squares(x.dtype), 1)

    def unit_for(peak: Expr) -> Expr:
        small = expr.select(peak < 1 / _FAR_FROM_ONE, expr.const(_FAR_FROM_ONE**-2, x.dtype), 1)
        return expr.select(peak > _FAR_FROM_ONE, _FAR_FROM_ONE**2, small)

    unit = reduce(Op.max, x, axes, before=abs, after=unit_for)
    return pointwise(lambda a, b: a / b, x, unit), unit


def log_sum(x: Tensor, axes: Sequence[int], *, keep: bool = True) -> Tensor:
    if not x.dtype.is_float:
        return cast(log_sum(cast(x, DType.float64), axes, keep=keep), x.dtype)
    return reduce(Op.add, x, axes, keep=keep, after=partial(expr.apply, Op.log))


def log_sum_exp(x: Tensor, axes: Sequence[int], *, keep: bool = True) -> Tensor:
    if not x.dtype.is_float:
        return cast(log_sum_exp(cast(x, DType.float64), axes, keep=keep), x.dtype)
    # An infinite peak is not subtracted, for that would make a NaN of it.
    peak = reduce(Op.max, x, axes, after=lambda top: expr.select(abs(top) < math.inf, top, 0))
    weights = pointwise(lambda a, b: expr.apply(Op.exp, a - b), x, peak, dtype=x.dtype.compute)
    result = pointwise(lambda a, b: a + b, log_sum(weights, axes), peak, dtype=x.dtype)
    return result if keep else squeeze(result, axes)


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, `x` less the mean, and the variance, all in the compute type."""
    wide = float_dtype(x).compute
    center = mean(x, axes, dtype=wide)
    centered = pointwise(lambda a, b: a - b, x, center, dtype=wide)
    return center, centered, mean(pointwise(lambda a: a * a, centered), axes)


def inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return pointwise(lambda v: 1 / expr.apply(Op.sqrt, v + epsilon), variance)


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """Return `x` with a mean of 0 and a variance of 1, in the compute type."""
    _, centered, variance = moments(x, axes)
    return pointwise(lambda a, b: a * b, centered, inverse_deviation(variance, epsilon))


def softmax(x: Tensor, axes: Sequence[int], *, log: bool = False) -> Tensor:
    wide = float_dtype(x).compute
    shifted = pointwise(lambda a, b: a - b, x, reduce(Op.max, x, axes), dtype=wide)
    weights = pointwise(lambda a: expr.apply(Op.exp, a), shifted)
    if log:
        return pointwise(
            lambda a, b: a - b, shifted, _log_total(shifted, weights, axes), dtype=x.dtype
        )
    return pointwise(lambda a, b: a / b, weights, reduce(Op.add, weights, axes), dtype=x.dtype)


def _log_total(shifted: Tensor, weights: Tensor, axes: Sequence[int]) -> Tensor:
    """The maximum's weight of 1 is summed apart, so that small weights are not rounded away."""
    ones = reduce(Op.add, shifted, axes, before=lambda a: expr.cast(expr.equal(a, 0), a.dtype))
    others = pointwise(lambda a, w: expr.select(expr.equal(a, 0), 0, w), shifted, weights)
    return pointwise(
        lambda a, b: expr.apply(Op.log1p, a - 1 + b), ones, reduce(Op.add, others, axes)
    )
