"""Programs whose weights were folded and packed ahead of the call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from planish.errors import InputError
from planish.frontends.torch.region import RegionSource
from planish.runtime.program import Program

_ALL: weakref.WeakSet[Frozen] = weakref.WeakSet()


@dataclass(frozen=True)
class _Packed:
    program: Program
    stamp: Sequence[object]
    watchers: Sequence[object]
    """Weak references that drop this when a weight dies, before its id can be used again."""


class Frozen:
    """Dynamo runs one graph for all modules of a kind, so each set of weights has its program."""

    def __init__(
        self,
        program: Program,
        weights: Sequence[Any],
        source_for: Callable[[Sequence[Any]], RegionSource],
    ) -> None:
        self._latest, self._source_for = program, source_for
        self._packed: dict[tuple[int, ...], _Packed] = {}
        self._keep(program, weights, _stamp(weights))
        _ALL.add(self)

    def program_for(self, weights: Sequence[Any]) -> Program:
        packed, stamp = self._packed.get(tuple(map(id, weights))), _stamp(weights)
        if packed is not None and packed.stamp == stamp:
            return packed.program
        source = self._source_for(weights)
        program = self._latest = self._latest._with_weights(source, source.weights)
        self._keep(program, weights, stamp)
        return program

    def _keep(self, program: Program, weights: Sequence[Any], stamp: Sequence[object]) -> None:
        key, packed = tuple(map(id, weights)), self._packed
        watchers = [weakref.ref(x, lambda _: packed.pop(key, None)) for x in weights]
        packed[key] = _Packed(program, stamp, watchers)

    def forget(self, weights: set[int] | None) -> None:
        for key in list(self._packed):
            if key and (weights is None or not weights.isdisjoint(key)):
                self._packed.pop(key, None)


def can_freeze(weight: Any) -> bool:
    """A buffer made in inference mode may be a cache, and nothing tells when it is overwritten."""
    return isinstance(weight, torch.nn.Parameter) or not weight.is_inference()


def _stamp(weights: Sequence[Any]) -> list[object]:
    """Return what PyTorch knows of changes. It does not see those that go through `.data`."""
    return [(x.data_ptr(), x.is_inference() or x._version) for x in weights]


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
