"""Decoders of the optimisers of the training preview. Each updates any number of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from planish.errors import ModelError
from planish.frontends.onnx.registry import operator
from planish.ops.builder import Tensor
from planish.ops.checks import choice
from planish.ops.nn import optimizers

_training = partial(operator, domain="ai.onnx.preview.training")


def _update_each(
    update: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], kinds: int, decay: float
) -> list[Tensor]:
    """Inputs and outputs come by kind: all the tensors, then all their gradients, and so on."""
    count, extra = divmod(len(inputs), kinds)
    if extra:
        raise ModelError(f"each tensor needs {kinds} inputs, but there are {len(inputs)}")
    results = [
        update(x, optimizers.with_decay(gradient, x, decay), *state)
        for x, gradient, *state in (inputs[first::count] for first in range(count))
    ]
    return [tensor for kind in zip(*results, strict=True) for tensor in kind]


@_training("Momentum")
def momentum(
    rate: Tensor,
    step: Tensor,
    *inputs: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Tensor]:
    nesterov = choice("mode", mode, {"standard": False, "nesterov": True})
    update = partial(
        optimizers.momentum, rate=rate, step=step, alpha=alpha, beta=beta, nesterov=nesterov
    )
    return _update_each(update, inputs, 3, norm_coefficient)


@_training("Adagrad")
def adagrad(
    rate: Tensor,
    step: Tensor,
    *inputs: Tensor,
    decay_factor: float = 0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
) -> list[Tensor]:
    update = partial(optimizers.adagrad, rate=rate, step=step, decay=decay_factor, epsilon=epsilon)
    return _update_each(update, inputs, 3, norm_coefficient)


@_training("Adam")
def adam(
    rate: Tensor,
    step: Tensor,
    *inputs: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
    norm_coefficient_post: float = 0,
) -> list[Tensor]:
    update = partial(
        optimizers.adam,
        rate=rate,
        step=step,
        alpha=alpha,
        beta=beta,
        epsilon=epsilon,
        shrink=norm_coefficient_post,
    )
    return _update_each(update, inputs, 4, norm_coefficient)
