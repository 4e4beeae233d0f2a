"""Runs programs that read their weights on every call, from where PyTorch keeps them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from planish.frontends.torch.region import TensorInput
from planish.integrations.torch.caller import Caller, Feeds, Signature
from planish.integrations.torch.sharing import lent
from planish.integrations.torch.stamps import Stamp, Tensors, addresses_of
from planish.jit.borrowing import BorrowingProgram
from planish.jit.program import Program


class _Binding(NamedTuple):
    stamp: Stamp
    caller: Caller
    copied: Sequence[int]
    """The places of the weights that cannot be read where they are."""


class Live:
    """Weights that stay at their addresses are bound to the code, and cost a call only a check.

    A binding has its own arena on a GPU. So there is one, and when layers share a graph, or weights
    move at each call, the others are fed like any input.
    """

    def __init__(
        self, program: Program, signature: Signature, inputs: Sequence[TensorInput]
    ) -> None:
        self._unbound, self._signature = Caller(signature, program), signature
        self._inputs, self._adopt = inputs, signature.adopt
        self._binding: _Binding | None = None
        self._latest: list[int] = []
        """The addresses at the last call, if they were not the binding's."""

    def run(self, weights: Tensors, feeds: Feeds, state: Tensors) -> list[Any]:
        binding = self._binding
        if not (binding and binding.stamp.holds(weights)):
            previous, self._latest = self._latest, addresses_of(weights)
            if binding and self._latest != previous:
                return self._unbound.run(self._with(feeds, weights, range(len(weights))), state)
            binding = self._binding = self._bind(weights)
        self._latest = []
        if binding.copied:
            feeds = self._with(feeds, weights, binding.copied)
        return binding.caller.run(feeds, state)

    def _with(self, feeds: Feeds, weights: Tensors, places: Sequence[int]) -> Feeds:
        """Return the feeds with the weights at these places."""
        pairs = [(self._inputs[at], weights[at]) for at in places]
        return {**feeds, **{each.port.name: self._adopt(each.feed(x)) for each, x in pairs}}

    def _bind(self, weights: Tensors) -> _Binding:
        borrowed, copied = {}, []
        for at, (each, weight) in enumerate(zip(self._inputs, weights, strict=True)):
            if (tensor := lent(each, weight, self._signature.place)) is not None:
                borrowed[each.port.name] = self._adopt(tensor)
            else:
                copied.append(at)
        program = BorrowingProgram(self._unbound.program, borrowed)
        return _Binding(Stamp(weights), Caller(self._signature, program), copied)
