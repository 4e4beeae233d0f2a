"""Builds IR graphs from a dataflow model, and checks that it is supported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from planish.errors import ModelError
from planish.executable.signature import Port
from planish.frontends.dataflow import saved
from planish.frontends.dataflow.importer import Scope, Variable
from planish.frontends.dataflow.model import LASTING, Function, Model
from planish.frontends.dataflow.registry import Registry
from planish.frontends.files import Files
from planish.frontends.limits import MOST_NESTING, TOO_DEEP, check_supported
from planish.frontends.source import FileSource
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import same_shape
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
        lasting = {f"variable {x.label!r}": x for x in model.main.nodes if x.operator == LASTING}
        self._labels = {name: node.label for name, node in lasting.items()}
        self.variables = {name: node.attributes["value"] for name, node in lasting.items()}

    def _results(self, builder: Builder, fed: Mapping[str, Tensor]) -> list[Tensor]:
        model = self._model
        parameters = zip(self.inputs + self.overridable, model.main.parameters, strict=True)
        given = {label: fed[port.name] for port, label in parameters if port.name in fed}
        held = {label: Variable(fed[name]) for name, label in self._labels.items() if name in fed}
        results = Scope(builder, self._registry, model.functions).build(model.main, given | held)
        for label, x in held.items():
            same_shape(builder, x.shape, x.current.shape, f"the old and new shapes of {label!r}")
        return [*results, *(x.current for x in held.values())]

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
