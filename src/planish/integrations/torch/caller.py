"""Calls a program many times, and settles once all that shapes and the state's addresses decide.

State is the inputs that the model changes, such as a static KV cache. They are the program's last
inputs, and their new values its last results.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import torch

from planish.errors import ExecutionError
from planish.frontends.torch.region import TensorInput
from planish.integrations.torch.sharing import lent
from planish.integrations.torch.stamps import Stamp, Tensors, addresses_of
from planish.jit.program import Program

Feeds = Mapping[str, Any]
"""In the order of the program's inputs, and as its device's runners take them."""
_Call = Callable[[Feeds, Tensors], list[Any] | None]

_REMEMBERED_SHAPES = 256


@dataclass(frozen=True)
class Signature:
    """How a program's state and results stand for PyTorch's tensors."""

    place: Any
    adopt: Callable[[Any], Any]
    """Returns a tensor as the device's runners take it, in the same memory if it can."""
    state: Sequence[TensorInput]
    restorers: Sequence[Callable[[Any], Any]]
    """One for each result."""


@dataclass(frozen=True)
class _Settled:
    stamp: Stamp | None
    calls: dict[object, _Call | None] = field(default_factory=dict)
    """By the types and shapes of the other inputs."""


class Caller:
    def __init__(self, signature: Signature, program: Program) -> None:
        self.program, self._signature = program, signature
        self._count = len(signature.restorers) - len(signature.state)
        self._restorers = signature.restorers[: self._count]
        self._settled: _Settled | None = None if signature.state else _Settled(None)
        self._latest: list[int] = []

    def run(self, feeds: Feeds, state: Tensors) -> list[Any]:
        """Update the state, and return the other results."""
        settled = self._settled
        if state and not (settled and settled.stamp and settled.stamp.holds(state)):
            settled = self._settled_if_steady(state)
        key = tuple([(x.dtype, x.shape) for x in feeds.values()])
        if settled and (call := settled.calls.get(key)):
            try:
                stored = call(feeds, state)
            except MemoryError as error:
                raise ExecutionError(f"out of memory: {error}") from None
            if stored is not None:
                return [restore(x) for restore, x in zip(self._restorers, stored, strict=False)]
        results, in_place = self._donating(feeds, state)
        if settled and key not in settled.calls:
            if len(settled.calls) >= _REMEMBERED_SHAPES:
                settled.calls.clear()
            settled.calls[key] = self._call_for(feeds, state, in_place)
        return results

    def _settled_if_steady(self, state: Tensors) -> _Settled | None:
        """It does not pay for state that moves at each call, as when layers share a graph."""
        previous, self._latest = self._latest, addresses_of(state)
        if previous != self._latest:
            return None
        settled = self._settled = _Settled(Stamp(state))
        return settled

    def _donating(self, feeds: Feeds, state: Tensors) -> tuple[list[Any], Set[int]]:
        """Check all the inputs. Also return which of the state was updated where it lies."""
        signature, count = self._signature, self._count
        inputs = zip(signature.state, state, strict=True)
        donated = {each.port.name: signature.adopt(each.feed(x)) for each, x in inputs}
        stored = self.program._run({**feeds, **donated}, donated or ())
        results = [restore(x) for restore, x in zip(signature.restorers, stored, strict=True)]
        owners, in_place = {x.data_ptr(): at for at, x in enumerate(state) if x.numel()}, set()
        for at, result in enumerate(results if state else (), -count):
            if (owner := owners.get(result.data_ptr())) == at:
                in_place.add(at)
            elif owner is not None:
                results[count + at] = result.clone()
        for at, (old, new) in enumerate(zip(state, results[count:], strict=True)):
            old.copy_(old if at in in_place else new)  # Even so it counts as a change.
        return results[:count], in_place

    def _call_for(self, feeds: Feeds, state: Tensors, in_place: Set[int]) -> _Call | None:
        """Return what runs the program with no checks, for these shapes and this state."""
        signature, memory = self._signature, self.program._device.memory
        borrowed = [
            lent(*pair, signature.place) for pair in zip(signature.state, state, strict=True)
        ]
        if any(x is None for x in borrowed):
            return None
        names = [each.port.name for each in signature.state]
        given = dict(zip(names, map(signature.adopt, borrowed), strict=True))
        run = self.program._updating({**feeds, **given}, {names[at] for at in in_place})
        if run is None or not state:
            return run and (lambda feeds, _: run([*feeds.values()]))
        copied = [at for at in range(len(state)) if at not in in_place]
        inputs, count = [given[names[at]] for at in copied], self._count
        is_apart = _apart_from([borrowed[at] for at in in_place], memory.span)

        def call(feeds: Feeds, state: Tensors) -> list[Any] | None:
            if not all(map(is_apart, feeds.values())):
                return None
            torch._C._increment_version(state)
            stored = run([*feeds.values(), *inputs])
            for at in copied:
                state[at].copy_(signature.restorers[count + at](stored[count + at]))
            return stored

        return call


def _apart_from(
    tensors: Sequence[Any], span_of: Callable[[Any], tuple[int, int] | None]
) -> Callable[[Any], bool]:
    """Return a test that an input shares no memory with these, which do not overlap."""
    edges = sorted(x.data_ptr() + n for x in tensors for n in (0, x.nbytes))

    def is_apart(x: Any) -> bool:
        start, size = span_of(x) or (0, 0)
        before = bisect(edges, start)
        return not size or (before % 2 == 0 and before == bisect(edges, start + size - 1))

    return is_apart
