"""Loads an ONNX model as plain data, pruned to its outputs and sorted topologically."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from planish.errors import InputError, ModelError
from planish.executable.signature import Port
from planish.frontends.files import Files, refuse_lfs_pointer
from planish.frontends.limits import MOST_NESTING, TOO_DEEP, check_node_count, check_size
from planish.frontends.onnx import registry, wire
from planish.frontends.onnx.tensors import TensorReader, dtype_of
from planish.frontends.protobuf import text
from planish.frontends.scheduling import in_order
from planish.ir.dtypes import Array, Container, DType

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class Reference:
    """In a function's body, stands for an attribute of the node that calls it."""

    name: str


@dataclass(frozen=True, eq=False)
class Node:
    label: str
    domain: str
    operator: str
    overload: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]

    @property
    def full_operator(self) -> str:
        """The operator with its domain, unless that is the default one."""
        return f"{self.domain}.{self.operator}" if self.domain else self.operator

    @property
    def graphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def uses(self) -> list[str]:
        captured = (name for graph in self.graphs for name in graph.captures)
        return [name for name in (*self.inputs, *captured) if name]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    weights: Mapping[str, Array]
    nodes: Sequence[Node]
    captures: Mapping[str, str]
    """The names that it uses and does not define, each with what uses it."""


@dataclass(frozen=True, eq=False)
class Function:
    body: Graph
    opsets: Mapping[str, int]
    defaults: Mapping[str, Any] = field(default_factory=dict)


Functions = Mapping[tuple[str, str, str], Function]
"""By domain, name and overload."""


@dataclass(frozen=True, eq=False)
class Model:
    graph: Graph
    opsets: Mapping[str, int]
    functions: Functions
    files: Files
    about: Mapping[str, Any]
    """Its producer, version, descriptions and metadata."""


def function_for(node: Node, functions: Functions, opsets: Mapping[str, int]) -> Function | None:
    """Return the function that a node calls. A standard operator keeps its own meaning."""
    function = functions.get((node.domain, node.operator, node.overload))
    standard = function and node.domain in registry.NEWEST_OPSETS and not node.overload
    if standard and registry.find(node.domain, node.operator, opsets.get(node.domain, 0)):
        return None
    return function


def load(model: Any, outputs: Sequence[str] | None = None) -> Model:
    """Read a path, bytes or a ModelProto."""
    return convert(*parse(model), outputs)


def parse(model: Any, opened: Files | None = None) -> tuple[onnx.ModelProto, Files, memoryview]:
    """Return a model's message, its files, and the bytes that its large tensors point into."""
    files, data, what = Files(None), memoryview(b""), "the model"
    if isinstance(model, str | os.PathLike):
        path = Path(os.fsdecode(model)).absolute()
        files, what = opened or Files(path), f"the model file {str(path)!r}"
        data = files.read(path, "model file")
        model = wire.parse(data, what)
    elif isinstance(model, bytes | bytearray | memoryview):
        owned = bytes(model)
        refuse_lfs_pointer(owned, what)
        data = memoryview(owned)
        model = wire.parse(data, what)
    elif getattr(getattr(model, "DESCRIPTOR", None), "full_name", "") != "onnx.ModelProto":
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(model)}")
    if not model.HasField("graph") or not model.opset_import:
        lacking = "opset" if model.HasField("graph") else "graph"
        raise ModelError(f"{what} has no {lacking}: it is truncated, or is not an ONNX model")
    check_node_count(sum(len(each.node) for each in (model.graph, *model.functions)))
    return model, files, data


def convert(
    model: onnx.ModelProto,
    files: Files,
    data: memoryview,
    outputs: Sequence[str] | None = None,
    supplied: Mapping[str, Array] | None = None,
) -> Model:
    reader = Reader(TensorReader(files, data), supplied)
    graph = _closed(reader.graph(model.graph, outputs))
    opsets = _opsets(model.opset_import)
    functions = {
        (_domain(each.domain), each.name, each.overload): reader.function(each, opsets)
        for each in model.functions
    }
    return Model(graph, opsets, functions, files, _about(model))


def _about(model: onnx.ModelProto) -> dict[str, Any]:
    return {
        "producer_name": model.producer_name,
        "domain": model.domain,
        "version": model.model_version,
        "description": model.doc_string,
        "graph_name": model.graph.name,
        "graph_description": model.graph.doc_string,
        "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
    }


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in entries}


def _closed(graph: Graph) -> Graph:
    for name, user in graph.captures.items():
        raise ModelError(f"{user} uses {name!r}, which nothing defines")
    return graph


class Reader:
    """Turns protobuf's messages into plain data, which shares nothing mutable with them."""

    def __init__(self, tensors: TensorReader, supplied: Mapping[str, Array] | None = None) -> None:
        """`supplied` has values that replace those of initialisers, by name."""
        self._tensors, self._supplied = tensors, supplied or {}
        self._depth = self._node_count = 0

    def graph(self, graph: onnx.GraphProto, wanted: Sequence[str] | None = None) -> Graph:
        if self._depth > MOST_NESTING:
            raise ModelError(TOO_DEEP)
        self._node_count += len(graph.node)
        check_node_count(self._node_count)
        self._depth += 1
        nodes = [self._node(node) for node in graph.node]
        self._depth -= 1
        stored = {each.name: partial(self._tensors.dense, each) for each in graph.initializer}
        for sparse in graph.sparse_initializer:
            stored[sparse.values.name] = partial(self._tensors.sparse, sparse)
        for name in stored.keys() & self._supplied.keys():
            stored[name] = partial(np.asarray, self._supplied[name])
        inputs = [*{info.name: _port(info) for info in graph.input}.values()]
        given = [port.name for port in inputs]
        for name, count in Counter(info.name for info in graph.input).items():
            if count > 1 and name not in stored:
                raise ModelError(f"two of the inputs {given} have one name")
        if wanted is None:
            outputs = [_port(info) for info in graph.output]
        else:
            outputs = _chosen(graph, wanted, {*given, *stored, *_producers(nodes)})
        nodes, used = _schedule(nodes, outputs, {*given, *stored})
        weights = {name: read() for name, read in stored.items() if name in used}
        captures = {name: user for name, user in used.items() if name not in stored}
        if wanted is not None:
            inputs = [port for port in inputs if port.name in used]
        inputs = [port for port in inputs if port.name in weights or port.name not in stored]
        return Graph(inputs, outputs, weights, nodes, _without(captures, given))

    def function(self, function: onnx.FunctionProto, opsets: Mapping[str, int]) -> Function:
        inputs, outputs = (
            [Port(name, None, None) for name in names]
            for names in (function.input, function.output)
        )
        try:
            nodes, used = _schedule([*map(self._node, function.node)], outputs, {*function.input})
            body = _closed(Graph(inputs, outputs, {}, nodes, _without(used, function.input)))
        except ModelError as error:
            raise ModelError(f"function {function.name!r}: {error}") from None
        defaults = {each.name: self.attribute(each) for each in function.attribute_proto}
        return Function(body, {**opsets, **_opsets(function.opset_import)}, defaults)

    def _node(self, node: onnx.NodeProto) -> Node:
        outputs = node.output[:]
        label = node.name or next(filter(None, outputs), node.op_type)
        try:
            attributes = {each.name: self.attribute(each) for each in node.attribute}
        except ModelError as error:
            raise ModelError(f"node {label!r} ({node.op_type}): {error}") from None
        domain = _domain(node.domain)
        return Node(label, domain, node.op_type, node.overload, node.input[:], outputs, attributes)

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        """Return an attribute with strings decoded, tensors as arrays and types as ports."""
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        match attribute.type:
            case attribute.INT:
                return attribute.i
            case attribute.INTS:
                return attribute.ints[:]
            case attribute.FLOAT:
                return attribute.f
            case attribute.FLOATS:
                return attribute.floats[:]
            case attribute.STRING:
                return text(attribute.s)
            case attribute.STRINGS:
                return [*map(text, attribute.strings)]
            case attribute.TENSOR:
                return self._tensors.dense(attribute.t)
            case attribute.TENSORS:
                return [*map(self._tensors.dense, attribute.tensors)]
            case attribute.SPARSE_TENSOR:
                return self._tensors.sparse(attribute.sparse_tensor)
            case attribute.GRAPH:
                return self.graph(attribute.g)
            case attribute.TYPE_PROTO:
                return _typed_port("", attribute.tp)
        raise ModelError(f"attribute {attribute.name!r} has no type that is supported")


def _without(items: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    dropped = set(names)
    return {name: item for name, item in items.items() if name not in dropped}


def _chosen(graph: onnx.GraphProto, wanted: Sequence[str], defined: set[str]) -> list[Port]:
    if unknown := [name for name in wanted if name not in defined]:
        own = [info.name for info in graph.output]
        raise InputError(f"the model has no tensor named {unknown[0]!r}; its outputs are {own}")
    infos = {info.name: info for info in (*graph.value_info, *graph.input, *graph.output)}
    return [_port(infos[name]) if name in infos else Port(name, None, None) for name in wanted]


def _producers(nodes: Sequence[Node]) -> dict[str, Node]:
    producers: dict[str, Node] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in producers:
                first = producers[name].label
                raise ModelError(f"nodes {first!r} and {node.label!r} both define {name!r}")
            producers[name] = node
    return producers


def _schedule(
    nodes: Sequence[Node], outputs: Sequence[Port], given: set[str]
) -> tuple[list[Node], dict[str, str]]:
    """Return the nodes that the outputs need, and who uses each name that no node defines."""
    producers = _producers(nodes)
    for name in given & producers.keys():
        raise ModelError(f"node {producers[name].label!r} defines {name!r} a second time")
    needs: dict[Node, list[Node]] = {}
    used: dict[str, str] = {}

    def sources(names: Sequence[str], user: str) -> list[Node]:
        used.update((name, user) for name in names if name not in producers)
        return [producers[name] for name in names if name in producers]

    pending = sources([port.name for port in outputs], "an output")
    while pending:
        node = pending.pop()
        if node not in needs:
            needs[node] = sources(node.uses, f"node {node.label!r}")
            pending += needs[node]
    return in_order([node for node in nodes if node in needs], needs), used


def _port(info: onnx.ValueInfoProto) -> Port:
    try:
        return _typed_port(info.name, info.type)
    except ModelError as error:
        raise ModelError(f"{info.name!r}: {error}") from None


def _typed_port(name: str, declared: onnx.TypeProto) -> Port:
    containers = []
    while (kind := declared.WhichOneof("value")) not in ("tensor_type", None):
        if kind == "map_type":
            by_string = dtype_of(declared.map_type.key_type) is DType.string
            containers.append(Container.string_map if by_string else Container.integer_map)
            declared = declared.map_type.value_type
        elif kind in ("sequence_type", "optional_type"):
            containers.append(Container[kind.removesuffix("_type")])
            declared = getattr(declared, kind).elem_type
        else:
            raise ModelError(f"its {kind} is not supported")
    tensor = declared.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    check_size(shape)
    dtype = dtype_of(tensor.elem_type).numpy if tensor.elem_type else None
    return Port(name, dtype, shape if tensor.HasField("shape") else None, tuple(containers))
