"""Programs whose weights were folded and packed ahead of the call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from planish.errors import ExecutionError, InputError
from planish.frontends.torch.region import RegionSource
from planish.integrations.torch.stamps import Stamp
from planish.runtime.program import Program

_ALL: weakref.WeakSet[Frozen] = weakref.WeakSet()


@dataclass(frozen=True)
class _Packed:
    program: Program
    stamp: Stamp
    watchers: Sequence[object]
    """Weak references that drop this before a weight's id or address can be used again."""


class Frozen:
    """Dynamo runs one graph for all modules of a kind, so each set of weights has its program."""

    def __init__(
        self,
        program: Program,
        weights: Sequence[Any],
        source_for: Callable[[Sequence[Any]], RegionSource],
        is_asynchronous: bool,
    ) -> None:
        self._latest, self._source_for = program, source_for
        self._is_asynchronous = is_asynchronous
        self._packed: dict[tuple[int, ...], _Packed] = {}
        self._keep(program, weights, Stamp(weights))
        _ALL.add(self)

    def run(self, weights: Sequence[Any], feeds: dict[str, Any]) -> Mapping[str, Any]:
        """A program changes nothing, so a GPU may start on it while its weights are checked."""
        if self._is_asynchronous and len(self._packed) == 1:
            guess = self._latest
            with suppress(ExecutionError):
                results = guess.run(feeds)
                if self._program_for(weights) is guess:
                    return results
        return self._program_for(weights).run(feeds)

    def _program_for(self, weights: Sequence[Any]) -> Program:
        packed = self._packed.get(tuple(map(id, weights)))
        if packed is not None and packed.stamp.holds(weights):
            self._latest = packed.program
            return packed.program
        stamp, source = Stamp(weights), self._source_for(weights)
        program = self._latest = self._latest._with_weights(source, source.weights)
        self._keep(program, weights, stamp)
        return program

    def _keep(self, program: Program, weights: Sequence[Any], stamp: Stamp) -> None:
        key, packed = tuple(map(id, weights)), self._packed

        def drop(_: object) -> None:
            if (kept := packed.get(key)) and kept.stamp is stamp:
                packed.pop(key, None)

        watched = [*weights, *(x.untyped_storage() for x in weights)]
        packed[key] = _Packed(program, stamp, [weakref.ref(x, drop) for x in watched])

    def forget(self, weights: set[int] | None) -> None:
        for key in list(self._packed):
            if weights is None or not weights.isdisjoint(key):
                self._packed.pop(key, None)


def can_freeze(weight: Any) -> bool:
    """A buffer made in inference mode may be a cache, and nothing tells when it is overwritten."""
    return isinstance(weight, torch.nn.Parameter) or not weight.is_inference()


def refresh(model: Any = None) -> None:
    """Make the next call read frozen weights again. No kernel is compiled.

    Args:
        model: a module, compiled or not, or a diffusers pipeline; by default, every model.
    """
    weights = None
    if model is not None:
        weights = {
            id(x) for each in modules_of(model) for x in (*each.parameters(), *each.buffers())
        }
    for frozen in list(_ALL):
        frozen.forget(weights)


def modules_of(model: Any) -> list[Any]:
    parts = (
        [model] if isinstance(model, torch.nn.Module) else getattr(model, "components", {}).values()
    )
    modules = [part for part in parts if isinstance(part, torch.nn.Module)]
    if not modules:
        raise InputError(f"expected a module or a diffusers pipeline, not a {type(model).__name__}")
    return modules
