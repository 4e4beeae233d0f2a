"""Walks a function's nodes and hands each to its decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from planish.errors import ModelError
from planish.frontends.dataflow.model import Function, Node, Use
from planish.frontends.dataflow.registry import Registry
from planish.frontends.decoders import building, check_arguments
from planish.frontends.limits import check_size
from planish.ops.builder import Builder, Tensor


@dataclass(frozen=True)
class Scope:
    graph: Builder
    registry: Registry
    functions: Mapping[str, Function]
    prefix: str = ""
    """The labels of the nodes that called the functions around this scope."""

    def call(self, name: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        function = self.functions[name]
        if len(inputs) != len(function.parameters):
            count = len(function.parameters)
            raise ModelError(f"function {name!r} takes {count} inputs, not {len(inputs)}")
        inner = replace(self, prefix=f"{self.graph.origin}/")
        return inner.build(function, dict(zip(function.parameters, inputs, strict=True)))

    def build(self, function: Function, given: Mapping[str, Tensor]) -> list[Tensor]:
        outputs = {label: [tensor] for label, tensor in given.items()}

        def tensor(use: Use) -> Tensor:
            if not 0 <= use.output < len(outputs.get(use.label, ())):
                raise ModelError(f"output {use.output} of {use.label!r} is used, but is not there")
            return outputs[use.label][use.output]

        for node in function.nodes:
            if node.label not in given:
                outputs[node.label] = self._add(node, [*map(tensor, node.inputs)])
        return [*map(tensor, function.results)]

    def _add(self, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        decoder, attributes = self.registry.decoders[node.operator], dict(node.attributes)
        if self.registry.takes(node.operator, "scope"):
            attributes["scope"] = self
        with building(self.graph, self.prefix, node.label, node.operator, inputs):
            check_arguments(decoder, inputs, attributes)
            results = decoder.decode(inputs, attributes)
            for number, x in enumerate(results):
                check_size(x.shape)
                x.value.name = x.value.name or self.graph.origin + f":{number}" * bool(number)
        return results
