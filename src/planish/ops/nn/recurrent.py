"""Recurrent layers. The input projection is one matmul, hoisted out of the loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Fault
from planish.ops.builder import Tensor
from planish.ops.checks import same_shape
from planish.ops.core import control
from planish.ops.core.creation import full
from planish.ops.core.elementwise import pointwise, where
from planish.ops.core.indexing import reverse_sequences
from planish.ops.core.linear import gemm
from planish.ops.core.views import flip, split, split_evenly

Activation: TypeAlias = Callable[[Expr], Expr]
Cell: TypeAlias = Callable[..., Sequence[Tensor]]
"""From a step's projected input and the states to the next states; the first is the output."""


@dataclass(frozen=True)
class Recurrence:
    """The recurrent projection of the hidden state: `weight` is [hidden, gates * hidden]."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, hidden: Tensor) -> Tensor:
        return gemm(hidden, self.weight, self.bias)


def plain_cell(recurrence: Recurrence, activation: Activation) -> Cell:
    return lambda x, hidden: [pointwise(lambda a, b: activation(a + b), x, recurrence(hidden))]


def gru_cell(
    whole: Recurrence,
    gate: Activation,
    activation: Activation,
    *,
    reset_last: bool,
) -> Cell:
    """The input's order is update gate, reset gate, candidate."""
    width = whole.weight.shape[0]
    weights = split(whole.weight, 1, [2 * width, width])
    biases = [None, None] if whole.bias is None else split(whole.bias, 0, [2 * width, width])
    gates, candidate = map(Recurrence, weights, biases)

    def cell(x: Tensor, hidden: Tensor) -> list[Tensor]:
        *shares, fresh = split_evenly(x, 1, 3)
        update, reset = (
            pointwise(lambda a, b: gate(a + b), *pair)
            for pair in zip(shares, split_evenly(gates(hidden), 1, 2), strict=True)
        )
        if reset_last:
            recalled = pointwise(lambda r, h: r * h, reset, candidate(hidden))
        else:
            recalled = candidate(pointwise(lambda r, h: r * h, reset, hidden))
        new = pointwise(lambda a, b: activation(a + b), fresh, recalled)
        return [pointwise(lambda z, n, h: (1 - z) * n + z * h, update, new, hidden)]

    return cell


def lstm_cell(
    recurrence: Recurrence,
    peepholes: Tensor | None,
    gate: Activation,
    activation: Activation,
    squash: Activation,
    *,
    coupled: bool = False,
) -> Cell:
    """The order is input, output and forget gates, then the candidate.

    If `coupled`, the cell forgets as much as it takes in.
    """

    def opened(number: int, total: Tensor, memory: Tensor) -> Tensor:
        if peepholes is None:
            return pointwise(gate, total)
        peephole = split_evenly(peepholes, 0, 3)[number]
        return pointwise(lambda a, p, c: gate(a + p * c), total, peephole, memory)

    def cell(x: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        totals = split_evenly(pointwise(lambda a, b: a + b, x, recurrence(hidden)), 1, 4)
        taken = opened(0, totals[0], memory)
        kept = pointwise(lambda i: 1 - i, taken) if coupled else opened(2, totals[2], memory)
        memory = pointwise(
            lambda f, c, i, g: f * c + i * activation(g), kept, memory, taken, totals[3]
        )
        shown = opened(1, totals[1], memory)
        return [pointwise(lambda o, c: o * squash(c), shown, memory), memory]

    return cell


def run(
    cell: Cell,
    projected: Tensor,
    states: Sequence[Tensor],
    lengths: Tensor | None = None,
    *,
    backward: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """Return every step's output and the last states. `projected` is [steps, batch, gates].

    Past its length an item's states stay as they are, and its outputs are zero.
    """
    graph, (steps, batch, _) = projected.graph, projected.shape

    def in_order(x: Tensor) -> Tensor:
        if not backward:
            return x
        return flip(x, 0) if lengths is None else reverse_sequences(x, lengths, 1, 0)

    def step(*carried: Tensor) -> list[Tensor]:
        old, (x, *alive) = carried[: len(states)], carried[len(states) :]
        new = cell(x, *old)
        if not alive:
            return [*new, new[0]]
        output = where(alive[0], new[0], full(graph, (), x.dtype, 0))
        return [*(where(alive[0], *pair) for pair in zip(new, old, strict=True)), output]

    scanned = [in_order(projected)]
    if lengths is not None:
        same_shape(graph, lengths.shape, [batch], "the counts of lengths and of sequences")

        def is_alive(at: Dim, item: Dim, _: Dim) -> Expr:
            length = expr.cast(lengths[item], DType.int64)
            ok = expr.in_range([length], [steps + 1])
            return expr.check(ok, length > at, Fault.index_out_of_range)

        scanned.append(graph.map((steps, batch, 1), DType.bool, is_alive))
    last, [outputs] = control.scan(states, scanned, step)
    return in_order(outputs), last
