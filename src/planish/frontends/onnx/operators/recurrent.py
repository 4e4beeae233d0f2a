"""Decoders of RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from planish.errors import ModelError
from planish.frontends.onnx.named_activations import named_activation
from planish.frontends.onnx.registry import operator
from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.expr import Expr
from planish.ops.builder import Tensor
from planish.ops.checks import choice, float_dtype, one_of, require_rank, same_shape
from planish.ops.core.creation import full
from planish.ops.core.elementwise import cast
from planish.ops.core.linear import gemm
from planish.ops.core.views import concat, split_evenly, squeeze, strided, transpose, unsqueeze
from planish.ops.nn import recurrent
from planish.ops.nn.recurrent import Activation, Cell, Recurrence

_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _layer(
    make_cell: Callable[..., Cell],
    gates: int,
    usual: Sequence[str],
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *peepholes: Tensor | None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    """What the three kinds of layer share. `usual` names one direction's default activations."""
    one_of("layout", layout, 0, 1)
    require_rank(x, 3, 3)
    require_rank(recurrence, 3, 3)
    graph, dtype = x.graph, float_dtype(x, weight, recurrence)
    backward = choice("direction", direction, _BACKWARD)
    count, width = len(backward), hidden_size or recurrence.shape[2]
    if layout:
        x = transpose(x, [1, 0, 2])
        initial = [each and transpose(each, [1, 0, 2]) for each in initial]
    state = (count, x.shape[1], width)
    for name, given, shape in (
        ("W", weight, (count, gates * width, x.shape[2])),
        ("R", recurrence, (count, gates * width, width)),
        ("B", bias, (count, 2 * gates * width)),
        *(("P", each, (count, 3 * width)) for each in peepholes),
        *(("an initial state", each, state) for each in initial),
    ):
        if given is not None:
            same_shape(graph, given.shape, shape, f"the shapes of {name} and of its use")

    names = activations or [*usual] * count
    alphas, betas = iter(activation_alpha), iter(activation_beta)
    if len(names) < len(usual) * count:
        raise ModelError(f"{len(usual) * count} activations are needed, not {len(names)}")
    functions = [named_activation(name, alphas, betas) for name in names]
    results = []
    for number, is_backward in enumerate(backward):

        def own(each: Tensor) -> Tensor:
            return cast(squeeze(strided(each, {0: (number, 1, 1)}), [0]), dtype.compute)

        biases = [None, None] if bias is None else split_evenly(own(bias), 0, 2)
        mine = functions[number * len(usual) : (number + 1) * len(usual)]
        mine[:2] = [_clipped(function, clip) for function in mine[:2]]
        cell = make_cell(
            Recurrence(transpose(own(recurrence), [1, 0]), biases[1]),
            *(each and own(each) for each in peepholes),
            *mine,
        )
        projected = gemm(cast(x, dtype.compute), transpose(own(weight), [1, 0]), biases[0])
        states = [own(each or full(graph, state, dtype, 0)) for each in initial]
        outputs, last = recurrent.run(cell, projected, states, lengths, backward=is_backward)
        results.append([unsqueeze(outputs, [1]), *(unsqueeze(each, [0]) for each in last)])

    outputs, *last = (cast(concat(parts, -3), dtype) for parts in zip(*results, strict=True))
    last = [_zero_if_empty(each, x.shape[0], lengths) for each in last]
    if layout:
        return [transpose(outputs, [2, 0, 1, 3]), *(transpose(each, [1, 0, 2]) for each in last)]
    return [outputs, *last]


def _zero_if_empty(state: Tensor, steps: Dim, lengths: Tensor | None) -> Tensor:
    """As in ONNX Runtime, a sequence of no steps ends in zeros, not in its initial state."""

    def element(*index: Dim) -> Expr:
        length = steps if lengths is None else lengths[index[1]]
        return expr.select(expr.equal(length, 0), 0, state[index])

    return state.graph.map(state.shape, state.dtype, element)


def _clipped(function: Activation, clip: float | None) -> Activation:
    if clip is None:
        return function
    return lambda x: function(expr.clip(x, -clip, clip))


@operator("RNN")
def rnn(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    **shared: Any,
) -> list[Tensor]:
    inputs = x, weight, recurrence, bias, lengths, [hidden]
    return _layer(recurrent.plain_cell, 1, ["Tanh"], *inputs, **shared)


@operator("GRU")
def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **shared: Any,
) -> list[Tensor]:
    make_cell = partial(recurrent.gru_cell, reset_last=bool(linear_before_reset))
    inputs = x, weight, recurrence, bias, lengths, [hidden]
    return _layer(make_cell, 3, ["Sigmoid", "Tanh"], *inputs, **shared)


@operator("LSTM")
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **shared: Any,
) -> list[Tensor]:
    make_cell = partial(recurrent.lstm_cell, coupled=bool(input_forget))
    inputs = x, weight, recurrence, bias, lengths, [hidden, memory], peepholes
    return _layer(make_cell, 4, ["Sigmoid", "Tanh", "Tanh"], *inputs, **shared)
