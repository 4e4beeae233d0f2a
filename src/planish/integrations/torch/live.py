"""Runs programs that read their weights on every call, from where PyTorch keeps them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from planish.errors import PlanishError
from planish.frontends.torch.region import TensorInput
from planish.integrations.torch.sharing import lent
from planish.integrations.torch.stamps import addresses_of, layout_check
from planish.jit.borrowing import BorrowingProgram
from planish.jit.program import Program


class _Binding(NamedTuple):
    addresses: list[int]
    have_same_layouts: Callable[..., bool]
    program: Program
    copied: Sequence[int]
    """The places of the weights that cannot be read where they are."""
    freed: Sequence[object]
    """It gains an item when the memory of a weight goes, which another may then take a part of."""
    watchers: Sequence[object]


class Live:
    """Weights that stay at their addresses are bound to the code, and cost a call only a check.

    A binding has its own arena on a GPU. So there is one, and when layers share a graph, or weights
    move at each call, the others are fed like any input.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[TensorInput],
        adopt: Callable[[Any], Any],
        place: Any,
        is_asynchronous: bool,
    ) -> None:
        self._program, self._inputs, self._adopt, self._place = program, inputs, adopt, place
        self._is_asynchronous = is_asynchronous
        self._binding: _Binding | None = None
        self._latest: list[int] = []

    def run(
        self, weights: Sequence[Any], feeds: Mapping[str, Any], donated: Collection[str]
    ) -> Mapping[str, Any]:
        """If the memory that is bound is still there, a GPU may start while layouts are checked."""
        addresses, binding = addresses_of(weights), self._binding
        previous, self._latest = self._latest, addresses
        if binding and addresses == binding.addresses:
            if self._is_asynchronous and not (binding.freed or binding.copied or donated):
                with suppress(PlanishError):
                    results = binding.program.run(feeds)
                    if binding.have_same_layouts(*weights):
                        return results
            if binding.have_same_layouts(*weights):
                return binding.program.run(self._with(feeds, weights, binding.copied), donated)
        if binding and addresses != previous:
            return self._program.run(self._with(feeds, weights, range(len(weights))), donated)
        binding = self._binding = self._bind(weights)
        return binding.program.run(self._with(feeds, weights, binding.copied), donated)

    def _with(
        self, feeds: Mapping[str, Any], weights: Sequence[Any], places: Sequence[int]
    ) -> Mapping[str, Any]:
        """Return the feeds with the weights at these places."""
        pairs = [(self._inputs[at], weights[at]) for at in places]
        return {**feeds, **{each.port.name: self._adopt(each.feed(x)) for each, x in pairs}}

    def _bind(self, weights: Sequence[Any]) -> _Binding:
        borrowed, copied = {}, []
        for at, (each, weight) in enumerate(zip(self._inputs, weights, strict=True)):
            if (tensor := lent(each, weight, self._place)) is not None:
                borrowed[each.port.name] = self._adopt(tensor)
            else:
                copied.append(at)
        program = BorrowingProgram(self._program, borrowed)
        freed: list[object] = []
        watchers = [weakref.ref(x.untyped_storage(), freed.append) for x in weights]
        return _Binding(
            addresses_of(weights), layout_check(weights), program, copied, freed, watchers
        )
