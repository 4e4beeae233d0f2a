"""A program with some of its inputs left in place, so that a call need not be handed them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from planish.executable.guards import Guards, NeedsExampleError
from planish.executable.signature import Port
from planish.ir.graph import Graph
from planish.jit.program import MOST_VARIANTS, Program
from planish.jit.variant import Variant


class BorrowingProgram(Program):
    """Runs the code of `whole`, which reads `borrowed` anew on every call.

    Those are tensors of fixed shapes, as the device's runners take them, that never move.
    """

    def __init__(self, whole: Program, borrowed: Mapping[str, Any]) -> None:
        self._whole, self._borrowed = whole, borrowed
        rest = tuple(port for port in whole.inputs if port.name not in borrowed)
        variants = [*map(self._bound, whole._variants)]
        super().__init__(_Ports(rest, whole.outputs), whole._device, whole._optimise, variants)

    def _specialise(self, tensors: Mapping[str, Any]) -> Variant:
        given = {**tensors, **self._borrowed}
        match = self._whole._match({port.name: given[port.name] for port in self._whole.inputs})
        variant = self._bound(match.variant)
        self._variants = (*self._variants, variant)[-MOST_VARIANTS:]
        return variant

    def _bound(self, variant: Variant) -> Variant:
        graph, made, borrowed = variant.graph, variant.guards, self._borrowed
        held = {value: borrowed[value.name] for value in graph.inputs if value.name in borrowed}
        return Variant(
            replace(graph, inputs=tuple(value for value in graph.inputs if value not in held)),
            _Guards(made.conditions, made.fed, borrowed=borrowed),
            variant.device,
            variant.code,
            variant.weights | held,
        )


@dataclass(frozen=True)
class _Ports:
    """A source with no graphs of its own."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    overridable: tuple[Port, ...] = ()

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Guards]:
        raise NeedsExampleError


@dataclass
class _Guards(Guards):
    borrowed: Mapping[str, Any] = field(default_factory=dict)

    def hold_for_values(self, feeds: Mapping[str, Any]) -> bool:
        return not self.fed or super().hold_for_values({**feeds, **self.borrowed})
