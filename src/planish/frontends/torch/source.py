"""A `torch.export.ExportedProgram`, or a .pt2 file, as a source of graphs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from planish.errors import ModelError
from planish.executable.guards import Guards
from planish.executable.signature import Port, variable_ports
from planish.frontends.torch import saved
from planish.frontends.torch.exported import Exported, load
from planish.frontends.torch.reader import NodeError, check_node, from_reals, read_nodes
from planish.frontends.torch.registry import Call
from planish.frontends.torch.tensors import check_tensor, declared_shape, dtype_of
from planish.ir import dims, expr
from planish.ir.dtypes import DType
from planish.ir.graph import Graph
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import only_size
from planish.ops.inputs import declare_inputs, describe_outputs, pin_shapes

_SCALAR_TYPES = {"int": DType.int64, "float": DType.float64, "bool": DType.bool}
_LEAST_TRACED_SIZE = 2
"""PyTorch traces a dynamic size as at least this, but lets it be less."""


class ExportedSource:
    def __init__(
        self,
        model: Exported,
        shapes: Mapping[str, Sequence[int]],
        names: Mapping[str, str] | None = None,
    ) -> None:
        """`names` has other names for some weights, by those of their placeholders."""
        self._names = names or {}
        self._model, self._nodes = model, model.calls
        _check_support(self._nodes)
        named = {node.name: node for node in model.graph.nodes}
        self._weights = {named[name]: array for name, array in model.weights.items()}
        self._fed = [named[name] for name in model.inputs]
        self._results = {name: named[maker] for name, maker in model.outputs.items()}
        self.inputs = pin_shapes([_port(node.name, node) for node in self._fed], shapes)
        self._pinned = [(port.name, port.shape) for port in self.inputs if port.name in shapes]
        self.overridable: tuple[Port, ...] = ()
        self.outputs = tuple(_port(name, node) for name, node in self._results.items())
        self._updates = {
            f"buffer {name!r}": (named[name], named[new]) for name, new in model.updates.items()
        }
        self.variables = {name: self._weights[old] for name, (old, _) in self._updates.items()}

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Guards]:
        graph = Builder(example)
        held = variable_ports(self, example)
        fed = declare_inputs(graph, [*self.inputs, *held], example)
        values: dict[Any, Any] = {
            node: from_reals(graph.weight(array, self._names.get(node.name, node.name)), node)
            for node, array in self._weights.items()
        }
        values |= {node: self._read_input(node, fed[node.name]) for node in self._fed}
        values |= {self._updates[port.name][0]: fed[port.name] for port in held}
        self._require_traced_sizes(graph, values)
        read_nodes(graph, self._nodes, values)
        results = [*self._results.values(), *(self._updates[port.name][1] for port in held)]
        finished = graph.finish([Call(graph, n).tensor(values[n], _dtype(n)) for n in results])
        if example is None:
            self.outputs = describe_outputs(self.outputs, finished, [*self.inputs, *held])
        return finished, graph.guards

    def describe(self) -> tuple[str, Any]:
        return "torch", saved.store(self._model) | {"shapes": self._pinned}

    def _read_input(self, node: Any, fed: Tensor) -> Any:
        if isinstance(node.meta["val"], torch.Tensor):
            return fed
        return only_size(fed) if fed.dtype is DType.int64 else fed[()]

    def _require_traced_sizes(self, graph: Builder, values: Mapping[Any, Any]) -> None:
        """The graph may have taken a branch that holds only for the sizes it was exported for."""
        first: dict[object, Any] = {}
        for node in self._fed:
            value = values[node]
            actual = value.shape if isinstance(value, Tensor) else [value]
            for name, dim in zip(self._model.inputs[node.name], actual, strict=False):
                if not isinstance(name, str):
                    continue
                message = f"input {node.name!r} has a size of {{}}, but was exported for"
                root, scale, offset = _derivation(name)
                same = first.setdefault(root, dims.floordiv(dim - offset, scale)) * scale + offset
                needed = " that of another, {}" if root == name else f" {name}, such as {{}}"
                graph.require(expr.equal(dim, same), message + needed, dim, same)
                low, high = self._model.ranges.get(name, (None, None))
                if low is not None and low > _LEAST_TRACED_SIZE:
                    graph.require(expr.at_most(low, dim), f"{message} at least {low}", dim)
                if high is not None:
                    graph.require(expr.at_most(dim, high), f"{message} at most {high}", dim)


def _derivation(size: str) -> tuple[str, int, int]:
    """A derived dimension is a multiple of another plus a number, such as `2*s0 + 1`."""
    found = re.fullmatch(r"(?:(\d+)\*)?(\w+)(?: ([+-] \d+))?", size)
    if found is None:
        return size, 1, 0
    return found[2], int(found[1] or 1), int((found[3] or "0").replace(" ", ""))


def read(
    path: Path, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str] | None
) -> ExportedSource:
    return ExportedSource(Exported.of(load(path), outputs), shapes)


def restore(described: Any) -> ExportedSource:
    return ExportedSource(saved.restore(described), dict(described["shapes"]))


def _check_support(nodes: Sequence[Any]) -> None:
    faults: dict[str, None] = {}
    for node in nodes:
        try:
            check_node(node)
        except NodeError as error:
            faults[str(error)] = None
    if faults:
        raise ModelError("; ".join(faults))


def _dtype(node: Any) -> DType:
    traced = node.meta["val"]
    if not isinstance(traced, torch.Tensor):
        return _SCALAR_TYPES[type(traced).__name__.removeprefix("Sym").lower()]
    check_tensor(traced)
    return dtype_of(traced.dtype)


def _port(name: str, node: Any) -> Port:
    traced = node.meta["val"]
    shape = declared_shape(traced) if isinstance(traced, torch.Tensor) else ()
    return Port(name, _dtype(node).numpy, tuple(shape))
