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
from planish.ops.elementwise import cast, pointwise
from planish.ops.views import squeeze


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
    if x.dtype.is_integer and x.dtype.bits < 64:
        return cast(mean(cast(x, DType.int64), axes, keep=keep), dtype or x.dtype)
    return reduce(Op.add, x, axes, keep=keep, after=lambda total: total / count, dtype=dtype)


def magnitude_power(x: Expr, p: float) -> Expr:
    return abs(x) if p == 1 else x * x if p == 2 else expr.apply(Op.pow, abs(x), p)


def root(x: Expr, p: float) -> Expr:
    if p <= 0:
        raise ModelError(f"the order of a norm must be positive, not {p}")
    return x if p == 1 else expr.apply(Op.sqrt, x) if p == 2 else expr.apply(Op.pow, x, 1 / p)


def norm(
    x: Tensor, axes: Sequence[int], *, p: float, keep: bool = True, dtype: DType | None = None
) -> Tensor:
    if p != 1 and not x.dtype.is_float:
        return cast(norm(cast(x, DType.float64), axes, p=p, keep=keep), dtype or x.dtype)
    before, after = partial(magnitude_power, p=p), partial(root, p=p)
    return reduce(Op.add, x, axes, keep=keep, before=before, after=after, dtype=dtype)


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
        return pointwise(lambda a, b: a - b, shifted, _log_total(weights, axes), dtype=x.dtype)
    return pointwise(lambda a, b: a / b, weights, reduce(Op.add, weights, axes), dtype=x.dtype)


def _log_total(weights: Tensor, axes: Sequence[int]) -> Tensor:
    """The peak's weight of 1 is kept apart, or small weights would vanish beside it."""
    ones = reduce(Op.add, weights, axes, before=partial(expr.apply, Op.floor))
    rest = reduce(Op.add, weights, axes, before=lambda w: w - expr.apply(Op.floor, w))
    return pointwise(lambda a, b: expr.apply(Op.log1p, a - 1 + b), ones, rest)
