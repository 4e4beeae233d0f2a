"""An ONNX model as a source of graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from planish.errors import ModelError
from planish.frontends.onnx import operators, saved  # noqa: F401 - registers the decoders
from planish.frontends.onnx.importer import Scope, present
from planish.frontends.onnx.model import Model, load
from planish.frontends.onnx.support import check_support
from planish.ir.assumptions import Assumptions, NeedsExampleError
from planish.ir.graph import Graph
from planish.ops.builder import Builder
from planish.ops.inputs import declare_inputs, describe_outputs, pin_shapes


class OnnxSource:
    def __init__(
        self, model: Any, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str] | None
    ) -> None:
        try:
            self._model = model if isinstance(model, Model) else load(model, outputs)
        except MemoryError as error:
            raise ModelError(f"there is not enough memory to read the model: {error}") from None
        check_support(self._model)
        graph = self._model.graph
        if not graph.outputs:
            raise ModelError("the model has no outputs")
        ports = pin_shapes(graph.inputs, shapes)
        self._model = replace(self._model, graph=replace(graph, inputs=ports))
        self.inputs = tuple(port for port in ports if port.name not in graph.weights)
        self.overridable = tuple(
            replace(port, dtype=graph.weights[port.name].dtype)
            for port in ports
            if port.name in graph.weights
        )
        self.outputs = tuple(graph.outputs)
        self.about = self._model.about

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Assumptions]:
        model = self._model
        model.files.check_unchanged()
        builder = Builder(example)
        ports = [*self.inputs, *(port for port in self.overridable if port.name in (example or ()))]
        inputs = declare_inputs(builder, ports, example)
        try:
            results = Scope(builder, model.functions, model.opsets).build(model.graph, inputs)
        except ModelError:
            if example is None and builder.has_guessed_branch:
                raise NeedsExampleError from None  # Real inputs may take the other branch.
            raise
        graph = builder.finish(present(results))
        if example is None:
            self.outputs = describe_outputs(self.outputs, graph, ports)
        return graph, builder.assumptions

    def describe(self) -> tuple[str, Any]:
        self._model.files.check_unchanged()
        return "onnx", saved.store(self._model)


def restore(described: Any) -> OnnxSource:
    return OnnxSource(saved.restore(described), {}, None)
