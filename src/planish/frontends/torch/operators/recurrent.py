"""Recurrent layers, as loops. PyTorch would unroll them, for one length."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from planish.errors import ModelError
from planish.frontends.torch.registry import Call, reads
from planish.ops.builder import Tensor
from planish.ops.core import views
from planish.ops.nn import recurrent_stacks
from planish.ops.nn.recurrent_stacks import Direction


def _stack(
    kind: str,
    _: Call,
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    if is_training and dropout and layers > 1:
        raise ModelError("dropout between layers is not supported; export the model in eval mode")
    ways, directions = 1 + bidirectional, []
    count = len(parameters) // (layers * ways)
    for first in range(0, len(parameters), count):
        weight, hidden_weight, *rest = parameters[first : first + count]
        optional = rest if has_biases else [None, None, *rest]
        directions.append(Direction(weight, hidden_weight, *optional))
    states = [state] if isinstance(state, Tensor) else state
    time = int(batch_first)
    output, *last = recurrent_stacks.run(
        kind, views.move_axis(x, time, 0), states, directions, ways
    )
    return [views.move_axis(output, 0, time), *last]


for _kind in recurrent_stacks.GATE_ORDERS:
    reads(f"{_kind}.input")(partial(_stack, _kind))
