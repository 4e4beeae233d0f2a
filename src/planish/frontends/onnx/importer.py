"""Walks an ONNX graph and hands each node to its decoder."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from planish.errors import ModelError
from planish.frontends.decoders import building, check_arguments
from planish.frontends.limits import MOST_NESTING, TOO_DEEP, check_size
from planish.frontends.onnx import early_opsets, registry, schemas
from planish.frontends.onnx.model import Function, Functions, Graph, Node, Reference, function_for
from planish.frontends.onnx.phases import phases_in, zero_for_empty_bins
from planish.frontends.onnx.strings import decode_on_strings
from planish.frontends.varying_ranks import copies_after, rank_varies
from planish.ir.dtypes import DType
from planish.ops.builder import Builder, Tensor
from planish.ops.core import control


@dataclass(frozen=True)
class Scope:
    """What the names in one graph, or in one call of a function, stand for."""

    graph: Builder
    functions: Functions
    opsets: Mapping[str, int]
    tensors: MutableMapping[str, Tensor | None] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""
    """The labels of the nodes that called the functions around this scope."""
    depth: int = 0
    copies: int = 1
    """How many times these nodes are built, for tensors whose rank varies."""

    def build(self, graph: Graph, inputs: Mapping[str, Tensor | None]) -> list[Tensor | None]:
        if self.depth > MOST_NESTING:
            raise ModelError(TOO_DEEP)
        for name, array in graph.weights.items():
            if name not in inputs:
                self.tensors[name] = self.graph.constant(array, name=name)
        self.tensors.update(inputs)
        return self._build_from(graph, 0)

    def _build_from(self, graph: Graph, start: int) -> list[Tensor | None]:
        phases = phases_in(graph)
        for position, node in enumerate(graph.nodes[start:], start):
            for name in node.uses:
                x = self.tensors[name]
                if x and rank_varies(x):
                    return list(self._fork(graph, position, name, x))
            self.add(node)
            if node in phases:
                parts = present([self.tensors[name] for name in (node.outputs[0], *phases[node])])
                self.tensors[node.outputs[0]] = zero_for_empty_bins(*parts)
        return [self.tensors[port.name] for port in graph.outputs]

    def _fork(self, graph: Graph, start: int, name: str, x: Tensor) -> list[Tensor]:
        """Build the rest of a graph once for each rank that a tensor may have."""
        copies = copies_after(x, self.copies)

        def rest(ranked: Tensor) -> list[Tensor]:
            scope = replace(self, tensors=ChainMap({name: ranked}, self.tensors), copies=copies)
            return present(scope._build_from(graph, start))

        return control.for_each_rank(x, rest)

    def add(self, node: Node) -> None:
        given = (self.tensors[name] for name in node.inputs if name)
        with building(self.graph, self.prefix, node.label, node.operator, given):
            results = self._decode(node)
            if any(node.outputs[len(results) :]):
                raise ModelError(f"it has {len(results)} outputs, not {len(node.outputs)}")
            for name, tensor in zip(node.outputs, results, strict=False):
                if name and tensor is not None:
                    check_size(tensor.shape)
                    tensor.value.name = tensor.value.name or name
                self.tensors[name] = tensor

    def _decode(self, node: Node) -> Sequence[Tensor | None]:
        inputs = [self.tensors[name] if name else None for name in node.inputs]
        attributes = self._attributes(node)
        if function := function_for(node, self.functions, self.opsets):
            return self._call(function, inputs, attributes)
        opset = self.opsets[node.domain]
        decoder = registry.find(node.domain, node.operator, opset)
        if decoder is None:
            if not schemas.has_body(node, opset):
                raise ModelError("this operator is not supported")
            function = schemas.body(node, self.opsets, inputs, attributes)
            return self._call(function, inputs, attributes)
        if not node.domain and opset <= early_opsets.LAST:
            inputs, attributes = early_opsets.restated(node.operator, opset, inputs, attributes)
        if "node" in decoder.signature.parameters:
            attributes["node"] = registry.Context(self.graph, opset, node.outputs)
        check_arguments(decoder, inputs, attributes)
        if not decoder.takes_strings and any(x and x.dtype is DType.string for x in inputs):
            return decode_on_strings(node, decoder, inputs, attributes)
        return decoder.decode(inputs, attributes)

    def _attributes(self, node: Node) -> dict[str, Any]:
        attributes = {}
        for name, value in node.attributes.items():
            if not isinstance(value, Reference):
                attributes[name] = Subgraph(value, self) if isinstance(value, Graph) else value
            elif value.name in self.attributes:
                attributes[name] = self.attributes[value.name]
        return attributes

    def _call(
        self, function: Function, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> list[Tensor | None]:
        names = [port.name for port in function.body.inputs]
        if len(inputs) > len(names):
            raise ModelError(f"it takes at most {len(names)} inputs, not {len(inputs)}")
        inner = replace(
            self,
            opsets=function.opsets,
            tensors={},
            attributes={**function.defaults, **attributes},
            prefix=f"{self.graph.origin}/",
            depth=self.depth + 1,
        )
        given = dict.fromkeys(names) | dict(zip(names, inputs, strict=False))
        return inner.build(function.body, given)


@dataclass(frozen=True)
class Subgraph:
    """A graph that is an attribute. Calling it builds its nodes, on these inputs."""

    definition: Graph
    scope: Scope

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        body = self.definition
        names = [port.name for port in body.inputs]
        if len(inputs) < len(names):
            names = [name for name in names if name not in body.weights]
        if len(inputs) != len(names):
            raise ModelError(f"its graph takes {len(names)} inputs, not {len(inputs)}")
        tensors = ChainMap({}, self.scope.tensors)
        inner = replace(self.scope, tensors=tensors, depth=self.scope.depth + 1)
        return present(inner.build(body, dict(zip(names, inputs, strict=True))))


def present(outputs: Sequence[Tensor | None]) -> list[Tensor]:
    tensors = [tensor for tensor in outputs if tensor is not None]
    if len(tensors) < len(outputs):
        raise ModelError("an output of the graph has no value")
    return tensors
