"""Walks a function's nodes and hands each to its decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from planish.errors import ModelError
from planish.frontends.dataflow.model import Function, Node, Use
from planish.frontends.dataflow.registry import Registry
from planish.frontends.decoders import building, check_arguments
from planish.frontends.limits import MOST_NESTING, TOO_DEEP, check_size
from planish.ops.builder import Builder, Tensor


@dataclass(frozen=True)
class Scope:
    graph: Builder
    registry: Registry
    functions: Mapping[str, Function]
    prefix: str = ""
    """The labels of the nodes that called the functions around this scope."""
    depth: int = 0

    def call(self, name: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        function = self.functions[name]
        if len(inputs) != len(function.parameters):
            count = len(function.parameters)
            raise ModelError(f"function {name!r} takes {count} inputs, not {len(inputs)}")
        if self.depth >= MOST_NESTING:
            raise ModelError(TOO_DEEP)
        inner = replace(self, prefix=f"{self.graph.origin}/", depth=self.depth + 1)
        return inner.build(function, dict(zip(function.parameters, inputs, strict=True)))

    def build(self, function: Function, given: Mapping[str, Tensor]) -> list[Tensor]:
        """A decoder gives None for a branch that is not taken; nothing on that branch is built."""
        outputs: dict[str, Sequence[Tensor | None]] = {label: [x] for label, x in given.items()}
        skipped: set[str] = set()

        def tensor(use: Use) -> Tensor | None:
            if use.label in skipped:
                return None
            if not 0 <= use.output < len(outputs.get(use.label, ())):
                raise ModelError(f"output {use.output} of {use.label!r} is used, but is not there")
            return outputs[use.label][use.output]

        for node in function.nodes:
            if node.label in given:
                continue
            inputs = [x for x in map(tensor, node.inputs) if x is not None]
            needed = 1 if node.operator in self.registry.joins else len(node.inputs)
            if len(inputs) >= needed and all(map(tensor, node.guards)):
                outputs[node.label] = self._add(node, inputs)
            else:
                skipped.add(node.label)
        results = [x for x in map(tensor, function.results) if x is not None]
        if len(results) < len(function.results):
            raise ModelError("an output is on a branch that is not taken")
        return results

    def _add(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        decoder, attributes = self.registry.decoders[node.operator], dict(node.attributes)
        if self.registry.takes(node.operator, "scope"):
            attributes["scope"] = self
        with building(self.graph, self.prefix, node.label, node.operator, inputs):
            check_arguments(decoder, inputs, attributes)
            results: Sequence[Tensor | None] = decoder.decode(inputs, attributes)
            for number, x in enumerate(results):
                if x is not None:
                    check_size(x.shape)
                    x.value.name = x.value.name or self.graph.origin + f":{number}" * bool(number)
        return results
