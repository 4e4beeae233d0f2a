"""One step of a gradient optimiser. `step` counts the updates that came before."""

from __future__ import annotations

from planish.ir import expr
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, only_element
from planish.ops.core.elementwise import pointwise


def with_decay(gradient: Tensor, x: Tensor, coefficient: float) -> Tensor:
    """Add the gradient of a penalty on the norm of `x`."""
    return pointwise(lambda g, a: a * coefficient + g, gradient, x)


def momentum(
    x: Tensor,
    gradient: Tensor,
    velocity: Tensor,
    *,
    rate: Tensor,
    step: Tensor,
    alpha: float,
    beta: float,
    nesterov: bool,
) -> tuple[Tensor, Tensor]:
    share = expr.select(_scalar(step, x) > 0, expr.const(beta, x.dtype), 1)
    velocity = pointwise(lambda v, g: v * alpha + g * share, velocity, gradient)
    ahead = pointwise(lambda v, g: g + v * alpha, velocity, gradient) if nesterov else velocity
    speed = _scalar(rate, x)
    return pointwise(lambda a, v: a - speed * v, x, ahead), velocity


def adagrad(
    x: Tensor,
    gradient: Tensor,
    squares: Tensor,
    *,
    rate: Tensor,
    step: Tensor,
    decay: float,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    squares = pointwise(lambda h, g: h + g * g, squares, gradient)
    speed = _scalar(rate, x) / (_scalar(step, x) * decay + 1)
    return _descend(x, speed, gradient, squares, epsilon), squares


def adam(
    x: Tensor,
    gradient: Tensor,
    mean: Tensor,
    squares: Tensor,
    *,
    rate: Tensor,
    step: Tensor,
    alpha: float,
    beta: float,
    epsilon: float,
    shrink: float,
) -> tuple[Tensor, Tensor, Tensor]:
    mean = pointwise(lambda v, g: v * alpha + g * (1 - alpha), mean, gradient)
    squares = pointwise(lambda h, g: h * beta + g * g * (1 - beta), squares, gradient)
    count = _scalar(step, x)
    first, second = (1 - expr.apply(Op.pow, base, count) for base in (alpha, beta))
    speed = _scalar(rate, x) * expr.select(count > 0, expr.apply(Op.sqrt, second) / first, 1)
    moved = _descend(x, speed, mean, squares, epsilon)
    return pointwise(lambda a: a * (1 - shrink), moved), mean, squares


def _descend(x: Tensor, speed: Expr, direction: Tensor, squares: Tensor, epsilon: float) -> Tensor:
    return pointwise(
        lambda a, g, h: a - speed * g / (expr.apply(Op.sqrt, h) + epsilon), x, direction, squares
    )


def _scalar(number: Tensor, like: Tensor) -> Expr:
    return expr.cast(only_element(number), float_dtype(like).compute)
