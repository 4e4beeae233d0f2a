"""A model as a source of graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from planish.errors import ModelError
from planish.frontends.dataflow import saved
from planish.frontends.dataflow.importer import Scope
from planish.frontends.dataflow.model import Function, Model
from planish.frontends.dataflow.registry import Registry
from planish.frontends.files import Files
from planish.frontends.limits import MOST_NESTING, TOO_DEEP, check_supported
from planish.ir.assumptions import Assumptions, NeedsExampleError
from planish.ir.graph import Graph
from planish.ir.signature import Port
from planish.ops.builder import Builder
from planish.ops.inputs import declare_inputs, describe_outputs, pin_shapes


class DataflowSource:
    def __init__(
        self, model: Model, registry: Registry, files: Files, shapes: Mapping[str, Sequence[int]]
    ) -> None:
        _check_support(model, registry)
        ports = pin_shapes([*model.inputs, *model.overridable], shapes)
        self.inputs, self.overridable = ports[: len(model.inputs)], ports[len(model.inputs) :]
        self._model = replace(model, inputs=self.inputs, overridable=self.overridable)
        self._registry, self._files = registry, files
        self.outputs = tuple(Port(name, None, None) for name in model.outputs)

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Assumptions]:
        model, builder = self._model, Builder(example)
        self._files.check_unchanged()
        ports = [*self.inputs, *(port for port in self.overridable if port.name in (example or ()))]
        fed = declare_inputs(builder, ports, example)
        parameters = zip(self.inputs + self.overridable, model.main.parameters, strict=True)
        given = {label: fed[port.name] for port, label in parameters if port.name in fed}
        try:
            results = Scope(builder, self._registry, model.functions).build(model.main, given)
        except ModelError:
            if example is None and builder.has_guessed_branch:
                raise NeedsExampleError from None  # Real inputs may take the other branch.
            raise
        graph = builder.finish(results)
        if example is None:
            self.outputs = describe_outputs(self.outputs, graph, ports)
        return graph, builder.assumptions

    def describe(self) -> tuple[str, Any]:
        self._files.check_unchanged()
        return self._registry.framework, saved.store(self._model)


def _check_support(model: Model, registry: Registry) -> None:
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
