"""Steps through a graph. The evaluator and the runtime differ only in how they compute."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from planish.ir.dims import Symbol
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.ir.graph import Compute, Graph, Node, ReadSizes, Requirement, Segment
from planish.ir.requirements import check_requirements


def sizes_of(values: Sequence[Value], tensors: Sequence[Any]) -> Mapping[Symbol, int]:
    """Return the symbols that these tensors bind."""
    return {
        dim: size
        for value, tensor in zip(values, tensors, strict=True)
        if value.shape
        for dim, size in zip(value.shape, tensor.shape, strict=True)
        if isinstance(dim, Symbol)
    }


class Interpreter:
    """The state of one run: every tensor and size so far."""

    def __init__(self, tensors: dict[Value, Any], sizes: dict[Symbol, int]) -> None:
        self.tensors = tensors
        self.sizes = sizes

    def compute(self, node: Compute | Segment) -> None:
        raise NotImplementedError

    def on_host(self, value: Value) -> Array:
        raise NotImplementedError

    def bind(self, values: Sequence[Value], tensors: Sequence[Any]) -> None:
        self.tensors.update(zip(values, tensors, strict=True))
        self.sizes.update(sizes_of(values, tensors))

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        self.bind(graph.inputs, inputs)
        return self.resume(graph, check_requirements(graph.requirements, self.sizes))

    def resume(self, graph: Graph, undecided: Sequence[Requirement]) -> list[Any]:
        """Run a graph whose inputs are bound, checking each requirement once its sizes are."""
        for node in graph.nodes:
            self.execute(node)
            if undecided:
                undecided = check_requirements(undecided, self.sizes)
        return [self.tensors[value] for value in graph.outputs]

    def execute(self, node: Node) -> None:
        match node:
            case Compute() | Segment():
                self.compute(node)
            case ReadSizes():
                sizes = self.on_host(node.source).ravel().tolist()
                self.sizes.update(zip(node.symbols, sizes, strict=True))
            case _:
                raise NotImplementedError(type(node).__name__)
