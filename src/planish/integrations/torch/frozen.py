"""Keeps programs whose weights are packed once, and packs them again when they change."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from planish.errors import InputError
from planish.frontends.torch.region import RegionSource
from planish.integrations.torch.fingerprints import Watch
from planish.integrations.torch.samples import Samples, samples_of
from planish.integrations.torch.signature import BoundProgram
from planish.integrations.torch.stamps import Stamp, Tensors
from planish.jit.compiler import compile_source
from planish.jit.program import Program
from planish.jit.quantizing import quantized
from planish.runtime.device import Device

_ALL: weakref.WeakSet[Frozen] = weakref.WeakSet()


@dataclass(frozen=True)
class _Packed:
    bound: BoundProgram
    stamp: Stamp
    watchers: Sequence[object]
    """Weak references that drop this before a weight's id or address can be used again."""


class Frozen:
    """Dynamo runs one graph for all modules of a kind, so each set of weights has its program."""

    def __init__(
        self,
        weights: Tensors,
        source_for: Callable[[Tensors], RegionSource],
        device: Device,
        precision: str | None,
        quantize: str | None,
        on_change: Callable[[], None],
    ) -> None:
        checks, source = _checks_of(weights), source_for(weights)
        program = compile_source(source, device, precision, quantize)
        self._quantize, self._on_change = quantize, on_change
        self._source_for, self._names = source_for, set(source.weights)
        self._packed: dict[tuple[int, ...], _Packed] = {}
        self._refill = program._without_weights(self._names)
        """It outlives every program, as Dynamo's graph outlives the model."""
        self._keep(program, weights, *checks)
        _ALL.add(self)

    def bound(self, weights: Tensors) -> BoundProgram:
        packed = self._packed.get(tuple(map(id, weights)))
        if packed and packed.stamp.holds(weights):
            for samples in packed.bound.samples:
                samples.start()
            if all(map(Samples.are_same, packed.bound.samples)):
                return packed.bound
        return self._pack(weights)

    def _pack(self, weights: Tensors) -> BoundProgram:
        self._on_change()
        for other in [*self._packed.values()][-1:]:  # It may have compiled more variants by now.
            self._refill = other.bound.program._without_weights(self._names)
        checks, source = _checks_of(weights), self._source_for(weights)
        program = self._refill(quantized(source, self._quantize), source.weights)
        return self._keep(program, weights, *checks)

    def _keep(
        self, program: Program, weights: Tensors, stamp: Stamp, samples: Sequence[Samples]
    ) -> BoundProgram:
        key = tuple(map(id, weights))

        def drop(_: object) -> None:
            if (kept := self._packed.get(key)) and kept.stamp is stamp:
                self._drop(key)

        watched = [*weights, *(x.untyped_storage() for x in weights)]
        bound = BoundProgram(program, samples=samples)
        self._packed[key] = _Packed(bound, stamp, [weakref.ref(x, drop) for x in watched])
        return bound

    def _drop(self, key: tuple[int, ...]) -> None:
        self._on_change()
        if packed := self._packed.pop(key, None):
            self._refill = packed.bound.program._without_weights(self._names)

    def forget(self, weights: set[int] | None) -> None:
        for key in list(self._packed):
            if weights is None or not weights.isdisjoint(key):
                self._drop(key)


def _checks_of(weights: Tensors) -> tuple[Stamp, Sequence[Samples]]:
    return Stamp(weights, Watch.version), samples_of(weights)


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
