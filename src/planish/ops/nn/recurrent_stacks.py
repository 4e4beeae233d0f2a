"""Stacks of recurrent layers with cuDNN's conventions, which PyTorch and MXNet both keep."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from planish.ir import expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.core import linear, views
from planish.ops.nn import activations, recurrent
from planish.ops.nn.recurrent import Recurrence

GATE_ORDERS = {"rnn_relu": [0], "rnn_tanh": [0], "gru": [1, 0, 2], "lstm": [0, 3, 1, 2]}
"""Where each kind of layer keeps each gate, in the order in which the cells take them."""


class Direction(NamedTuple):
    """The parameters of one direction of a layer. A weight is [outputs, inputs]."""

    weight: Tensor
    hidden_weight: Tensor
    bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None
    """Projects an LSTM's output to fewer features."""


def run(
    kind: str, x: Tensor, states: Sequence[Tensor], directions: Sequence[Direction], ways: int
) -> list[Tensor]:
    """Return the last layer's outputs, and the last states.

    `x` is [steps, batch, features], and a state [directions, batch, width]. A layer takes `ways`
    directions, of which the second runs backwards.
    """
    finals: list[list[Tensor]] = []
    for first in range(0, len(directions), ways):
        outputs = []
        for way, own in enumerate(directions[first : first + ways]):
            bias = own.bias and _reordered(kind, own.bias)
            projected = linear.gemm(x, _reordered(kind, own.weight), bias)
            initial = [views.item_at(state, 0, first + way) for state in states]
            output, last = recurrent.run(_cell(kind, own), projected, initial, backward=bool(way))
            outputs.append(output)
            finals.append(last)
        x = views.concat(outputs, 2)
    return [x, *(views.stack(each, 0) for each in zip(*finals, strict=True))]


def _reordered(kind: str, parameter: Tensor) -> Tensor:
    """Put the gates along the last axis, in the cells' order."""
    order = GATE_ORDERS[kind]
    gates = views.split_exactly(parameter, 0, len(order))
    return views.move_axis(views.concat([gates[k] for k in order], 0), 0, -1)


def _cell(kind: str, own: Direction) -> recurrent.Cell:
    bias = own.hidden_bias and _reordered(kind, own.hidden_bias)
    whole = Recurrence(_reordered(kind, own.hidden_weight), bias)
    sigmoid, tanh = activations.sigmoid, partial(expr.apply, Op.tanh)
    if kind == "gru":
        return recurrent.gru_cell(whole, sigmoid, tanh, reset_last=True)
    if kind != "lstm":
        return recurrent.plain_cell(whole, tanh if kind == "rnn_tanh" else activations.relu)
    cell = recurrent.lstm_cell(whole, None, sigmoid, tanh, tanh)
    if own.projection is None:
        return cell
    narrowing = views.transpose(own.projection, [1, 0])

    def projected(*given: Tensor) -> list[Tensor]:
        output, memory = cell(*given)
        return [linear.matmul(output, narrowing), memory]

    return projected
