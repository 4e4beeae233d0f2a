"""Reductions along axes, and the normalisations made of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import axes_of, float_dtype
from planish.ops.elementwise import pointwise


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
    return reduce(Op.add, x, axes, keep=keep, after=lambda total: total / count, dtype=dtype)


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
    total = reduce(Op.add, weights, axes)
    if log:
        return pointwise(lambda a, b: a - expr.apply(Op.log, b), shifted, total, dtype=x.dtype)
    return pointwise(lambda a, b: a / b, weights, total, dtype=x.dtype)
