"""Scalar activation functions, written so that no intermediate value overflows."""

from __future__ import annotations

import math
from collections.abc import Callable

from planish.ir import expr
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, same_shape
from planish.ops.core.elementwise import pointwise

SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def activate(function: Callable[..., Expr], x: Tensor, **parameters: float) -> Tensor:
    """Apply one of this module's functions to a tensor of floats."""
    return pointwise(lambda element: function(element, **parameters), x, dtype=float_dtype(x))


def gated(function: Callable[..., Expr], gate: Tensor, x: Tensor, **parameters: float) -> Tensor:
    """Multiply `x` by an activation of `gate`."""
    same_shape(x.graph, gate.shape, x.shape, "the shapes of a gate and of its values")
    return pointwise(
        lambda g, a: function(g, **parameters) * a, gate, x, dtype=float_dtype(gate, x)
    )


def relu(x: Expr) -> Expr:
    return expr.maximum(x, 0)


def leaky_relu(x: Expr, alpha: Expr | float) -> Expr:
    return expr.select(x < 0, x * alpha, x)


def thresholded_relu(x: Expr, alpha: float) -> Expr:
    return expr.select(x > alpha, x, 0)


def shrink(x: Expr, bias: float, threshold: float) -> Expr:
    return expr.select(x < -threshold, x + bias, expr.select(x > threshold, x - bias, 0))


def elu(x: Expr, alpha: float) -> Expr:
    return expr.select(x < 0, expr.apply(Op.expm1, x) * alpha, x)


def selu(x: Expr, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Expr:
    return elu(x, alpha) * gamma


def celu(x: Expr, alpha: float) -> Expr:
    return expr.select(x < 0, expr.apply(Op.expm1, x / alpha) * alpha, x)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + expr.apply(Op.exp, -x))


def hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return expr.minimum(relu(x * alpha + beta), 1)


def swish(x: Expr, alpha: float = 1) -> Expr:
    return x * sigmoid(x * alpha)


def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def softplus(x: Expr) -> Expr:
    return relu(x) + expr.apply(Op.log1p, expr.apply(Op.exp, -abs(x)))


def softsign(x: Expr) -> Expr:
    return x / (1 + abs(x))


def mish(x: Expr) -> Expr:
    return x * expr.apply(Op.tanh, softplus(x))


def gelu(x: Expr) -> Expr:
    return x * 0.5 * (1 + expr.apply(Op.erf, x * math.sqrt(0.5)))


def gelu_tanh(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and keeps its precision below zero.
    scale = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (x * x * (scale * 0.044715) + scale))
