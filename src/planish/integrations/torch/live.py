"""Binds programs that read their weights on every call to where PyTorch keeps them."""

from __future__ import annotations

from collections.abc import Callable

from planish.integrations.torch.fingerprints import Watch
from planish.integrations.torch.sharing import lent
from planish.integrations.torch.signature import BoundProgram, Signature
from planish.integrations.torch.stamps import Stamp, Tensors, addresses_of
from planish.jit.borrowing import BorrowingProgram
from planish.jit.program import Program


class Live:
    """Weights that stay at their addresses are bound to the code, and cost a call only a check.

    A binding has its own arena on a GPU. So there is one, and when layers share a graph, or weights
    move at each call, the others are fed like any input.
    """

    def __init__(
        self, program: Program, signature: Signature, on_change: Callable[[], None]
    ) -> None:
        self._program, self._signature, self._on_change = program, signature, on_change
        self._binding: tuple[Stamp, BoundProgram] | None = None
        self._latest: list[int] = []
        """The addresses at the last call, if they were not the binding's."""

    def bound(self, weights: Tensors) -> BoundProgram:
        binding = self._binding
        if not (binding and binding[0].holds(weights)):
            self._on_change()
            previous, self._latest = self._latest, addresses_of(weights)
            if binding and self._latest != previous:
                return BoundProgram(self._program, range(len(weights)), lasts=False)
            binding = self._binding = Stamp(weights, Watch.address), self._bind(weights)
        self._latest = []
        return binding[1]

    def _bind(self, weights: Tensors) -> BoundProgram:
        signature, borrowed, copied = self._signature, {}, []
        inputs = signature.tensor_inputs(signature.weights)
        for at, (each, weight) in enumerate(zip(inputs, weights, strict=True)):
            if (tensor := lent(each, weight, signature.place)) is not None:
                borrowed[each.port.name] = signature.adopt(tensor)
            else:
                copied.append(at)
        return BoundProgram(BorrowingProgram(self._program, borrowed), copied)
