"""Builds IR graphs from a dataflow model, and checks that it is supported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from planish.errors import ModelError
from planish.executable.signature import Port
from planish.frontends.dataflow import saved
from planish.frontends.dataflow.importer import Scope
from planish.frontends.dataflow.model import Function, Model
from planish.frontends.dataflow.registry import Registry
from planish.frontends.files import Files
from planish.frontends.limits import MOST_NESTING, TOO_DEEP, check_supported
from planish.frontends.source import FileSource
from planish.ops.builder import Builder, Tensor
from planish.ops.inputs import pin_shapes


class DataflowSource(FileSource):
    def __init__(
        self, model: Model, registry: Registry, files: Files, shapes: Mapping[str, Sequence[int]]
    ) -> None:
        check_support(model, registry)
        ports = pin_shapes([*model.inputs, *model.overridable], shapes)
        self.inputs, self.overridable = ports[: len(model.inputs)], ports[len(model.inputs) :]
        self._model = replace(model, inputs=self.inputs, overridable=self.overridable)
        self._registry, self._files = registry, files
        self.outputs = tuple(Port(name, None, None) for name in model.outputs)

    def _results(self, builder: Builder, fed: Mapping[str, Tensor]) -> list[Tensor]:
        model = self._model
        parameters = zip(self.inputs + self.overridable, model.main.parameters, strict=True)
        given = {label: fed[port.name] for port, label in parameters if port.name in fed}
        return Scope(builder, self._registry, model.functions).build(model.main, given)

    def describe(self) -> tuple[str, Any]:
        self._files.check_unchanged()
        return self._registry.framework, saved.store(self._model)


def check_support(model: Model, registry: Registry) -> None:
    unsupported: dict[str, list[str]] = {}
    sizes: dict[str, int] = {}

    def survey(function: Function, callers: tuple[str, ...]) -> int:
        """Return how many nodes a function stands for."""
        if len(callers) > MOST_NESTING:
            raise ModelError(TOO_DEEP)
        count, place = len(function.nodes), f" of function {callers[-1]!r}" if callers else ""
        for node in function.nodes:
            if node.operator not in registry.decoders:
                unsupported.setdefault(node.operator, []).append(f"node {node.label!r}{place}")
                continue
            for name in node.calls:
                if name in callers:
                    raise ModelError(f"function {name!r} calls itself")
                if name not in sizes:
                    sizes[name] = survey(model.functions[name], (*callers, name))
                count += sizes[name]
        return count

    check_supported(unsupported, survey(model.main, ()))
