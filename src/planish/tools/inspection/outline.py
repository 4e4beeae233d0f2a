"""Summarises a model's file, even if the model cannot be compiled."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from planish.errors import ModelError
from planish.executable.guards import NeedsExampleError
from planish.executable.saved.archive import Archive
from planish.executable.saved.schema import too_new
from planish.executable.signature import Describable, Port
from planish.extras import needing
from planish.frontends import read
from planish.frontends.dataflow import saved as dataflow
from planish.frontends.dataflow.model import Function
from planish.frontends.formats import framework_of
from planish.frontends.onnx import saved
from planish.frontends.onnx.model import Graph, load
from planish.numerics.precision import NARROWING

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
        file = Archive(path) if framework_of(path) == "saved" else None
        kind = framework_of(path) if file is None else file["program"]["front_end"]
        if kind in _DATAFLOW:
            outline = _of_dataflow(path, _DATAFLOW[kind])
        elif kind == "torch":
            outline = _of_exported(path, file)
        elif kind in (None, "onnx"):
            outline = _of_onnx(path, file)
        else:
            raise too_new(f"a model of the kind {kind!r}")
        return replace(outline, format="a saved program of " * (file is not None) + outline.format)

    def operator_of(self, origin: str) -> str:
        """A node inside a function is named after the call, then a slash, then itself."""
        if origin.startswith(NARROWING):
            return "Narrow"
        while origin and origin not in self.operators:
            origin = origin.rpartition("/")[0]
        return self.operators.get(origin, "?")


def _of_onnx(path: str, file: Archive | None) -> Outline:
    model, unsupported = load(path) if file is None else saved.restore(file["model"]), None
    try:
        read(path, None, None)
    except ModelError as error:
        unsupported = str(error)
    graph, graphs = model.graph, list(_graphs(model.graph))
    nodes = [node for each in graphs for node in each.nodes]
    opsets = (f"{domain or 'opset'} {version}" for domain, version in model.opsets.items())
    return Outline(
        path,
        f"ONNX ({', '.join(opsets)})",
        [port for port in graph.inputs if port.name not in graph.weights],
        graph.outputs,
        sum(array.nbytes for each in graphs for array in each.weights.values()),
        _counts(node.full_operator for node in nodes),
        {node.label: node.operator for node in nodes},
        unsupported,
    )


def _of_exported(path: str, file: Archive | None) -> Outline:
    """Its nodes are those that PyTorch's decompositions leave."""
    with needing("torch", f"inspecting {path!r}"):
        from planish.frontends.torch import exported
        from planish.frontends.torch.saved import restore
        from planish.frontends.torch.source import ExportedSource

    if file is None:
        model, shapes = exported.Exported.of(exported.load(path), None), {}
    else:
        model, shapes = restore(file["model"]), dict(file["model"]["shapes"])
    source = ExportedSource(model, shapes)
    operators = {node.name: node.target.__name__.partition(".")[0] for node in model.calls}
    size, counts = sum(x.nbytes for x in model.weights.values()), _counts(operators.values())
    return Outline(path, "PyTorch", source.inputs, source.outputs, size, counts, operators, None)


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
    counts = _counts(operators.values())
    return Outline(path, format, source.inputs, source.outputs, size, counts, operators, None)


def _graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for inner in node.graphs:
            yield from _graphs(inner)


def _counts(operators: Iterable[str]) -> dict[str, int]:
    return dict(Counter(operators).most_common())
