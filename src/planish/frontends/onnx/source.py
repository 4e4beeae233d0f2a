"""An ONNX model as a source of graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from planish.errors import ModelError
from planish.frontends.files import Files
from planish.frontends.onnx import operators, saved  # noqa: F401 - registers the decoders
from planish.frontends.onnx.importer import Scope, present
from planish.frontends.onnx.model import Model, convert, parse
from planish.frontends.onnx.support import check_support
from planish.frontends.source import FileSource
from planish.ops.builder import Builder, Tensor
from planish.ops.inputs import pin_shapes


class OnnxSource(FileSource):
    def __init__(
        self,
        model: Any,
        shapes: Mapping[str, Sequence[int]],
        outputs: Sequence[str] | None,
        files: Files | None = None,
    ) -> None:
        """`files` are the model's, if they are open already."""
        try:
            self._model = (
                model if isinstance(model, Model) else convert(*parse(model, files), outputs)
            )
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
        self.about, self._files = self._model.about, self._model.files

    def _results(self, builder: Builder, fed: Mapping[str, Tensor]) -> list[Tensor]:
        model = self._model
        return present(Scope(builder, model.functions, model.opsets).build(model.graph, fed))

    def describe(self) -> tuple[str, Any]:
        self._files.check_unchanged()
        return "onnx", saved.store(self._model)


def restore(described: Any) -> OnnxSource:
    return OnnxSource(saved.restore(described), {}, None)
