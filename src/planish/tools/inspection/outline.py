"""A model as its file has it, which can be told even if it cannot be compiled."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from planish.errors import ModelError
from planish.frontends import read
from planish.frontends.dataflow import saved as dataflow
from planish.frontends.dataflow.model import Function
from planish.frontends.formats import framework_of
from planish.frontends.onnx import saved
from planish.frontends.onnx.model import Graph, Node, load
from planish.ir.assumptions import NeedsExampleError
from planish.ir.precision import NARROWING
from planish.ir.signature import Describable, Port
from planish.saved.archive import Archive, is_archive

_DATAFLOW = {"tensorflow": "TensorFlow", "mxnet": "MXNet"}


@dataclass(frozen=True)
class Outline:
    path: str
    format: str
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    weight_bytes: int
    counts: Mapping[str, int]
    """Of each operator, the commonest first."""
    operators: Mapping[str, str]
    """By the node's name."""
    unsupported: str | None

    @staticmethod
    def of(path: str) -> Outline:
        is_saved, unsupported = is_archive(path), None
        kind = Archive(path)["program"]["front_end"] if is_saved else framework_of(path)
        if kind in _DATAFLOW:
            return _of_dataflow(path, "a saved program of " * is_saved + _DATAFLOW[kind])
        model = saved.restore(Archive(path)["model"]) if is_saved else load(path)
        try:
            read(path, None, None)
        except ModelError as error:
            unsupported = str(error)
        graph, graphs = model.graph, list(_graphs(model.graph))
        nodes = [node for each in graphs for node in each.nodes]
        opsets = (f"{domain or 'opset'} {version}" for domain, version in model.opsets.items())
        return Outline(
            path,
            "a saved program of " * is_saved + f"ONNX ({', '.join(opsets)})",
            [port for port in graph.inputs if port.name not in graph.weights],
            graph.outputs,
            sum(array.nbytes for each in graphs for array in each.weights.values()),
            dict(Counter(map(_operator, nodes)).most_common()),
            {node.label: node.operator for node in nodes},
            unsupported,
        )

    def operator_of(self, origin: str) -> str:
        """A node inside a function is named after the call, then a slash, then itself."""
        if origin.startswith(NARROWING):
            return "Narrow"
        while origin and origin not in self.operators:
            origin = origin.rpartition("/")[0]
        return self.operators.get(origin, "?")


def _of_dataflow(path: str, format: str) -> Outline:
    """Each call of a function counts anew, under the name that the importer gives its nodes."""
    source = read(path, None, None)
    assert isinstance(source, Describable)
    with contextlib.suppress(NeedsExampleError):
        source.build(None)  # It describes the outputs.
    model = dataflow.restore(source.describe()[1])

    def operators_in(function: Function, prefix: str) -> Iterator[tuple[str, str]]:
        for node in function.nodes:
            yield prefix + node.label, node.operator
            for name in node.calls:
                yield from operators_in(model.functions[name], f"{prefix}{node.label}/")

    operators = dict(operators_in(model.main, ""))
    nodes = [node for each in (model.main, *model.functions.values()) for node in each.nodes]
    values = [value for node in nodes for value in node.attributes.values()]
    size = sum(value.nbytes for value in values if isinstance(value, np.ndarray))
    counts = dict(Counter(operators.values()).most_common())
    return Outline(path, format, source.inputs, source.outputs, size, counts, operators, None)


def _graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for inner in node.graphs:
            yield from _graphs(inner)


def _operator(node: Node) -> str:
    return f"{node.domain}.{node.operator}" if node.domain else node.operator
