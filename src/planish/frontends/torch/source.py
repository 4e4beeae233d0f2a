"""A `torch.export.ExportedProgram`, or a .pt2 file, as a source of graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import OutputKind

from planish.errors import InputError, ModelError
from planish.frontends.torch.decompositions import decompositions
from planish.frontends.torch.reader import NodeError, check_node, read_nodes
from planish.frontends.torch.registry import Call
from planish.frontends.torch.tensors import as_array, check_tensor, declared_size, dtype_of
from planish.ir import expr
from planish.ir.assumptions import Assumptions
from planish.ir.dtypes import Array, DType
from planish.ir.graph import Graph
from planish.ir.signature import Port
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import only_size
from planish.ops.inputs import declare_inputs, describe_outputs, pin_shapes

_SCALAR_TYPES = {"Int": DType.int64, "Float": DType.float64, "Bool": DType.bool}
_LEAST_TRACED_SIZE = 2
"""PyTorch traces a dynamic size as at least this, but lets it be less."""


class ExportedSource:
    def __init__(
        self, model: Any, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str] | None
    ) -> None:
        program = _functional(model)
        self._nodes = [node for node in program.graph.nodes if node.op == "call_function"]
        _check_support(self._nodes)
        self._ranges = {str(size): limits for size, limits in program.range_constraints.items()}
        held, given = held_values(program), program.graph.find_nodes(op="placeholder")
        self._weights = {
            node: _copy(held[node.name]) for node in given if node.name in held and node.users
        }
        self._fed = [node for node in given if node.name not in held and _is_variable(node)]
        returned = _returned(program)
        self._results = {name: returned[at] for name, at in output_places(model, outputs).items()}
        self.inputs = pin_shapes([_port(node.name, node) for node in self._fed], shapes)
        self.overridable: tuple[Port, ...] = ()
        self.outputs = tuple(_port(name, node) for name, node in self._results.items())

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Assumptions]:
        graph = Builder(example)
        fed = declare_inputs(graph, self.inputs, example)
        values: dict[Any, Any] = {
            node: graph.weight(array, node.name) for node, array in self._weights.items()
        }
        values |= {node: self._read_input(node, fed[node.name]) for node in self._fed}
        self._require_traced_sizes(graph, values)
        read_nodes(graph, self._nodes, values)
        results = [Call(graph, n).tensor(values[n], _dtype(n)) for n in self._results.values()]
        finished = graph.finish(results)
        if example is None:
            self.outputs = describe_outputs(self.outputs, finished, self.inputs)
        return finished, graph.assumptions

    def _read_input(self, node: Any, fed: Tensor) -> Any:
        if isinstance(node.meta["val"], torch.Tensor):
            return fed
        return only_size(fed) if fed.dtype is DType.int64 else fed[()]

    def _require_traced_sizes(self, graph: Builder, values: Mapping[Any, Any]) -> None:
        """The graph may have taken a branch that holds only for the sizes it was exported for."""
        first: dict[object, Any] = {}
        for node in self._fed:
            traced, value = node.meta["val"], values[node]
            is_tensor = isinstance(traced, torch.Tensor)
            pairs = zip(traced.shape, value.shape, strict=True) if is_tensor else [(traced, value)]
            for size, dim in pairs:
                name = declared_size(size) if isinstance(size, torch.SymInt) else None
                if not isinstance(name, str):
                    continue
                message = f"input {node.name!r} has a size of {{}}, but was exported for"
                same = first.setdefault(name, dim)
                graph.require(expr.equal(dim, same), message + " that of another, {}", dim, same)
                if (limits := self._ranges.get(name)) is None:
                    continue
                if limits.lower > _LEAST_TRACED_SIZE:
                    low = int(limits.lower)
                    graph.require(expr.at_most(low, dim), f"{message} at least {low}", dim)
                if limits.upper < np.iinfo(np.int64).max:
                    high = int(limits.upper)
                    graph.require(expr.at_most(dim, high), f"{message} at most {high}", dim)


def read(
    path: Path, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str] | None
) -> ExportedSource:
    return ExportedSource(load(path), shapes, outputs)


def load(path: str | Path) -> Any:
    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise ModelError(f"cannot read {path} as an exported program: {error}") from None


def _functional(program: Any) -> Any:
    if not isinstance(program, torch.export.ExportedProgram):
        raise InputError(
            f"cannot compile a {type(program).__name__}: give planish.compile the result of"
            " torch.export.export, or use torch.compile(module, backend='planish')"
        )
    try:
        program = program.run_decompositions(dict(decompositions()))
    except Exception as error:
        raise ModelError(f"PyTorch cannot make the program functional: {error}") from error
    for spec in program.graph_signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise ModelError(
                f"the model changes {spec.target!r} as it runs, but a program keeps no state:"
                " export it in eval mode, or use torch.compile(module, backend='planish')"
            )
    return program


def _copy(weight: Any) -> Array:
    if weight.is_meta:
        raise ModelError("the model's weights are on the meta device, so they have no values")
    return as_array(weight.detach().clone())


def _check_support(nodes: Sequence[Any]) -> None:
    faults: dict[str, None] = {}
    for node in nodes:
        try:
            check_node(node)
        except NodeError as error:
            faults[str(error)] = None
    if faults:
        raise ModelError("; ".join(faults))


def held_values(program: Any) -> dict[str, Any]:
    """Return the parameters, buffers and constants, by the names of their placeholders."""
    held = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    return {spec.arg.name: held[spec.target] for spec in specs if spec.target is not None}


def _returned(program: Any) -> list[Any]:
    pairs = zip(
        program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True
    )
    return [node for spec, node in pairs if spec.kind is OutputKind.USER_OUTPUT]


def output_places(program: Any, wanted: Sequence[str] | None) -> dict[str, int]:
    """Return by name where each output is among the model's results. Constants are left out."""
    places: dict[str, int] = {}
    for place, node in enumerate(_returned(program)):
        if isinstance(node, torch.fx.Node) and _is_variable(node):
            places[f"{node.name}_{place}" if node.name in places else node.name] = place
    if not places:
        raise ModelError("the model has no outputs")
    if wanted is not None and not places.keys() >= set(wanted):
        raise InputError(f"outputs must be some of {list(places)}, not {wanted!r}")
    return {name: places[name] for name in wanted or places}


def _is_variable(node: Any) -> bool:
    kinds = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    return isinstance(node.meta.get("val"), kinds)


def _dtype(node: Any) -> DType:
    traced = node.meta["val"]
    if not isinstance(traced, torch.Tensor):
        return _SCALAR_TYPES[type(traced).__name__.removeprefix("Sym")]
    check_tensor(traced)
    return dtype_of(traced.dtype)


def _port(name: str, node: Any) -> Port:
    shape = getattr(node.meta["val"], "shape", ())
    return Port(name, _dtype(node).numpy, tuple(map(declared_size, shape)))
