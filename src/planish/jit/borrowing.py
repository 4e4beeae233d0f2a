"""A program with some of its inputs left in place, so that a call need not be handed them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from planish.executable.executable import Executable
from planish.executable.guards import Guards, NeedsExampleError
from planish.executable.signature import Port
from planish.ir.graph import Graph
from planish.jit.program import Program
from planish.runtime.variant import Binding, Variant


class BorrowingProgram(Program):
    """Runs the code of `whole`, which reads `borrowed` anew on every call.

    Those are tensors of fixed shapes, as the device's runners take them, that never move.
    """

    def __init__(self, whole: Program, borrowed: Mapping[str, Any]) -> None:
        self._whole, self._borrowed = whole, borrowed
        rest = tuple(port for port in whole.inputs if port.name not in borrowed)
        variants = [_Bound(variant, borrowed) for variant in whole._variants]
        super().__init__(_Ports(rest, whole.outputs), whole._device, variants)

    def _variant_for(self, tensors: Mapping[str, Any]) -> Variant:
        given = {**tensors, **self._borrowed}
        variant, _ = self._whole._specialise({x.name: given[x.name] for x in self._whole.inputs})
        return _Bound(variant, self._borrowed)


class _Bound(Variant):
    """A variant that takes the borrowed inputs as weights."""

    def __init__(self, whole: Variant, borrowed: Mapping[str, Any]) -> None:
        graph, fed = whole.graph, whole.guards.fed
        held = {value: borrowed[value.name] for value in graph.inputs if value.name in borrowed}
        graph = replace(graph, inputs=tuple(value for value in graph.inputs if value not in held))
        guards = replace(whole.guards, fed={k: x for k, x in fed.items() if k not in borrowed})
        super().__init__(Executable(graph, guards, whole.code), whole.device, whole.weights | held)
        self._borrowed, self.checks_values = borrowed, whole.checks_values
        self._on_borrowed = Guards(fed={k: x for k, x in fed.items() if k in borrowed})

    def bind(self, tensors: Mapping[str, Any]) -> Binding | None:
        if self._on_borrowed.fed and not self._on_borrowed.hold_for_values(self._borrowed):
            return None
        return super().bind(tensors)


@dataclass(frozen=True)
class _Ports:
    """A source with no graphs of its own."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    overridable: tuple[Port, ...] = ()

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Guards]:
        raise NeedsExampleError
