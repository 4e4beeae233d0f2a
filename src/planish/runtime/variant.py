"""One compiled graph of a model, with its weights on the device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from planish import progress
from planish.backends.device import Device, Runner
from planish.ir.assumptions import Assumptions
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Value
from planish.ir.graph import Compute, Graph, Node, Requirement, Segment
from planish.ir.interpreter import Interpreter


class Variant:
    """`graph` has been through every pass."""

    def __init__(self, graph: Graph, assumptions: Assumptions, device: Device) -> None:
        self.assumptions = assumptions
        self.device = device
        segments = list(segments_of(graph))
        progress.report("generating kernels")
        self.code = dict(zip(segments, device.compile(segments), strict=True))
        self.graph = replace(graph, nodes=tuple(n for n in graph.nodes if not _prepares(n)))
        progress.report("preparing weights")
        self.weights = self._prepare(graph)
        self.runners: dict[Node, Runner] = {
            segment: code.bind(self.weights)
            for segment, code in self.code.items()
            if not segment.prepares
        }
        made = {v for node in self.graph.nodes if isinstance(node, Segment) for v in node.outputs}
        # Any other output may be an input, a weight or another output, and belongs to the caller.
        self._shared_outputs = [
            place
            for place, value in enumerate(graph.outputs)
            if value not in made or value in graph.outputs[:place]
        ]

    def _prepare(self, graph: Graph) -> dict[Value, Any]:
        used = {*graph.outputs, *(value for node in self.graph.nodes for value in node.inputs)}
        weights = {
            value: array if value.dtype is DType.string else self.device.upload(array)
            for value, array in graph.constants.items()
            if value in used
        }
        for segment, code in self.code.items():
            if segment.prepares:
                results = code.bind({})({**graph.constants, **weights}, {})
                weights.update(zip(segment.results, results, strict=True))
        return weights

    def run(
        self, inputs: Sequence[Any], sizes: Mapping[Symbol, int], undecided: Sequence[Requirement]
    ) -> list[Any]:
        tensors = self.weights.copy()
        tensors.update(zip(self.graph.inputs, inputs, strict=True))
        results = _Run(self, tensors, dict(sizes)).resume(self.graph, undecided)
        for place in self._shared_outputs:
            results[place] = self._copy(results[place])
        return results

    def _copy(self, content: Any) -> Any:
        if isinstance(content, list):
            return [self._copy(item) for item in content]
        if isinstance(content, np.ndarray | dict):
            return content.copy()
        return None if content is None else self.device.copy(content)


class _Run(Interpreter):
    def __init__(
        self, variant: Variant, tensors: dict[Value, Any], sizes: dict[Symbol, int]
    ) -> None:
        super().__init__(tensors, sizes)
        self.variant = variant

    def compute(self, node: Compute | Segment) -> None:
        results = self.variant.runners[node](self.tensors, self.sizes)
        self.tensors.update(zip(node.outputs, results, strict=True))

    def download(self, tensor: Any) -> Array:
        return self.variant.device.download(tensor)


def segments_of(graph: Graph) -> Iterator[Segment]:
    """Yield every segment, those of nested graphs too."""
    for node in graph.nodes:
        if isinstance(node, Segment):
            yield node
        nested: list[Graph] = []
        node.with_graphs(lambda inner: nested.append(inner) or inner)  # type: ignore[func-returns-value]
        for inner in nested:
            yield from segments_of(inner)


def _prepares(node: Node) -> bool:
    return isinstance(node, Segment) and node.prepares
