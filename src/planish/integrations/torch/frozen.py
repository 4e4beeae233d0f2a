"""Runs programs whose weights are packed once, and packs them again when they change."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from planish.errors import InputError, PlanishError
from planish.frontends.torch.region import RegionSource
from planish.integrations.torch.caller import Caller, Feeds, Signature
from planish.integrations.torch.samples import Samples, samples_of
from planish.integrations.torch.stamps import Stamp, Tensors
from planish.jit.compiler import compile_source
from planish.jit.program import Program
from planish.jit.quantizing import quantized
from planish.runtime.device import Device

_ALL: weakref.WeakSet[Frozen] = weakref.WeakSet()


@dataclass(frozen=True)
class _Packed:
    caller: Caller
    stamp: Stamp
    samples: Sequence[Samples]
    watchers: Sequence[object]
    """Weak references that drop this before a weight's id or address can be used again."""


class Frozen:
    """Dynamo runs one graph for all modules of a kind, so each set of weights has its program."""

    def __init__(
        self,
        weights: Tensors,
        source_for: Callable[[Tensors], RegionSource],
        signature: Signature,
        device: Device,
        precision: str | None,
        quantize: str | None,
    ) -> None:
        checks, source = _checks_of(weights), source_for(weights)
        program = compile_source(source, device, precision, quantize)
        self._signature, self._quantize = signature, quantize
        self._source_for, self._names = source_for, set(source.weights)
        self._starts_early = device.name != "cpu" and not signature.state
        """A GPU may start on a program that changes nothing while the samples are read."""
        self._packed: dict[tuple[int, ...], _Packed] = {}
        self._refill = program._without_weights(self._names)
        """It outlives every program, as Dynamo's graph outlives the model."""
        self._latest: Callable[[], _Packed | None]
        """A weak reference to the last call's entry, which is tried first."""
        self._keep(program, weights, *checks)
        _ALL.add(self)

    def run(self, weights: Tensors, feeds: Feeds, state: Tensors) -> list[Any]:
        latest = self._latest()
        results = self._run_if_unchanged(latest, weights, feeds, state)
        if results is None:
            packed = self._packed.get(tuple(map(id, weights)))
            if packed and packed is not latest:
                self._latest = weakref.ref(packed)
                results = self._run_if_unchanged(packed, weights, feeds, state)
        return self._pack(weights).caller.run(feeds, state) if results is None else results

    def _run_if_unchanged(
        self, packed: _Packed | None, weights: Tensors, feeds: Feeds, state: Tensors
    ) -> list[Any] | None:
        if packed is None or not packed.stamp.holds(weights):
            return None
        results = None
        for samples in packed.samples:
            samples.start()
        if self._starts_early:
            try:  # noqa: SIM105 - `suppress` would add a microsecond
                results = packed.caller.run(feeds, state)
            except PlanishError:  # Stale weights may be the cause.
                pass
        if not all(map(Samples.are_same, packed.samples)):
            return None
        return packed.caller.run(feeds, state) if results is None else results

    def _pack(self, weights: Tensors) -> _Packed:
        for other in [*self._packed.values()][-1:]:  # It may have compiled more variants by now.
            self._refill = other.caller.program._without_weights(self._names)
        checks, source = _checks_of(weights), self._source_for(weights)
        program = self._refill(quantized(source, self._quantize), source.weights)
        return self._keep(program, weights, *checks)

    def _keep(
        self, program: Program, weights: Tensors, stamp: Stamp, samples: Sequence[Samples]
    ) -> _Packed:
        key = tuple(map(id, weights))

        def drop(_: object) -> None:
            if (kept := self._packed.get(key)) and kept.stamp is stamp:
                self._drop(key)

        watched = [*weights, *(x.untyped_storage() for x in weights)]
        watchers = [weakref.ref(x, drop) for x in watched]
        packed = _Packed(Caller(self._signature, program), stamp, samples, watchers)
        self._packed[key], self._latest = packed, weakref.ref(packed)
        return packed

    def _drop(self, key: tuple[int, ...]) -> None:
        self._latest = lambda: None
        if packed := self._packed.pop(key, None):
            self._refill = packed.caller.program._without_weights(self._names)

    def forget(self, weights: set[int] | None) -> None:
        for key in list(self._packed):
            if weights is None or not weights.isdisjoint(key):
                self._drop(key)


def _checks_of(weights: Tensors) -> tuple[Stamp, Sequence[Samples]]:
    return Stamp(weights, versions=True), samples_of(weights)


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
