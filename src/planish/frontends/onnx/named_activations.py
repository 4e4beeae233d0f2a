"""Looks up the activations that recurrent and fused operators name in attributes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from planish.ir import expr
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.checks import choice
from planish.ops.nn import activations

_tanh = partial(expr.apply, Op.tanh)

_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    # The function, and the defaults of its parameters.
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "clip": (expr.clip, (-math.inf, math.inf)),
    "elu": (activations.elu, (1,)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "hardswish": (activations.hard_swish, ()),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "relu": (activations.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: _tanh(x * beta) * alpha, (1, 1)),
    "selu": (activations.selu, (activations.SELU_ALPHA, activations.SELU_GAMMA)),
    "sigmoid": (activations.sigmoid, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (activations.softsign, ()),
    "tanh": (_tanh, ()),
    "thresholdedrelu": (activations.thresholded_relu, (1,)),
}


def named_activation(
    name: str, alphas: Iterator[float], betas: Iterator[float]
) -> Callable[[Expr], Expr]:
    """Take a value from each iterator for which the activation has a parameter."""
    function, defaults = choice("activation", name.lower(), _ACTIVATIONS)
    parameters = list(map(next, (alphas, betas), defaults))
    return lambda x: function(x, *parameters)
