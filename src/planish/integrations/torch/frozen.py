"""Runs programs whose weights are packed once, and packs them again when they change."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from planish.errors import InputError, PlanishError
from planish.frontends.torch.region import RegionSource
from planish.integrations.torch.stamps import Stamp, addresses_of
from planish.jit.compiler import compile_source
from planish.jit.program import Program
from planish.jit.quantizing import quantized
from planish.runtime.device import Device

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
        weights: Sequence[Any],
        source_for: Callable[[Sequence[Any]], RegionSource],
        device: Device,
        precision: str | None,
        quantize: str | None,
    ) -> None:
        stamp, source = Stamp(weights), source_for(weights)
        program = compile_source(source, device, precision, quantize)
        self._quantize = quantize
        self._source_for, self._names = source_for, set(source.weights)
        self._is_asynchronous = device.name != "cpu"
        self._packed: dict[tuple[int, ...], _Packed] = {}
        self._latest: tuple[int, ...] = ()
        """The key of the last call's weights, which are tried first."""
        self._refill = program._without_weights(self._names)
        """It outlives every program, as Dynamo's graph outlives the model."""
        self._keep(program, weights, stamp)
        _ALL.add(self)

    def run(
        self, weights: Sequence[Any], feeds: dict[str, Any], donated: Collection[str]
    ) -> Mapping[str, Any]:
        latest = self._packed.get(self._latest)
        results = self._run_if_unchanged(latest, weights, feeds, donated)
        if results is None:
            self._latest = key = tuple(map(id, weights))
            if (packed := self._packed.get(key)) is not latest:
                results = self._run_if_unchanged(packed, weights, feeds, donated)
        return self._pack(weights).run(feeds, donated) if results is None else results

    def _run_if_unchanged(
        self,
        packed: _Packed | None,
        weights: Sequence[Any],
        feeds: dict[str, Any],
        donated: Collection[str],
    ) -> Mapping[str, Any] | None:
        """A GPU may start on a program that changes nothing while its weights are checked.

        Only their addresses come first, for it reads some of them where they lie.
        """
        if packed is None or addresses_of(weights) != packed.stamp.addresses:
            return None
        are_unchanged, results = packed.stamp.start_check(weights), None
        if self._is_asynchronous and not donated:
            with suppress(PlanishError):
                results = packed.program.run(feeds)
        return (results or packed.program.run(feeds, donated)) if are_unchanged() else None

    def _pack(self, weights: Sequence[Any]) -> Program:
        for other in [*self._packed.values()][-1:]:  # It may have compiled more variants by now.
            self._refill = other.program._without_weights(self._names)
        stamp, source = Stamp(weights), self._source_for(weights)
        program = self._refill(quantized(source, self._quantize), source.weights)
        self._keep(program, weights, stamp)
        return program

    def _keep(self, program: Program, weights: Sequence[Any], stamp: Stamp) -> None:
        key = tuple(map(id, weights))

        def drop(_: object) -> None:
            if (kept := self._packed.get(key)) and kept.stamp is stamp:
                self._drop(key)

        watched = [*weights, *(x.untyped_storage() for x in weights)]
        self._packed[key] = _Packed(program, stamp, [weakref.ref(x, drop) for x in watched])

    def _drop(self, key: tuple[int, ...]) -> None:
        if packed := self._packed.pop(key, None):
            self._refill = packed.program._without_weights(self._names)

    def forget(self, weights: set[int] | None) -> None:
        for key in list(self._packed):
            if weights is None or not weights.isdisjoint(key):
                self._drop(key)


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
