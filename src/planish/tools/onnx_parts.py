"""Extracts parts of an ONNX model as models of their own."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.external_data_helper
import onnx.helper
import onnx.numpy_helper

from planish.executable.signature import Port
from planish.frontends.onnx.model import Node, load
from planish.frontends.onnx.tensors import element_type_of
from planish.ir.dtypes import Array, Container, DType
from planish.system.disk import replacing

_MOST_BYTES_INSIDE = 1 << 30
_LEAST_BYTES_OUTSIDE = 1024


def with_outputs(path: str, outputs: Sequence[str]) -> bytes:
    """Return the model cut down to what these tensors need. External data stays where it is."""
    needed = load(path, outputs).graph
    model = _read(path)
    graph = model.graph
    declared = {info.name: info for info in graph.output}
    infos = [declared.get(name, onnx.ValueInfoProto(name=name)) for name in outputs]
    _keep_nodes(graph, needed.nodes)
    _keep_named(graph.input, {*(port.name for port in needed.inputs), *needed.weights})
    _keep_named(graph.initializer, needed.weights)
    graph.ClearField("output")
    graph.output.extend(infos)
    return bytes(model.SerializeToString())


def write_part(
    path: str,
    nodes: Sequence[Node],
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    weights: Mapping[str, Array],
    to: Path,
) -> None:
    """Write some of a model's nodes as a model that needs no other file."""
    model = _read(path)
    graph = model.graph
    _keep_nodes(graph, nodes)
    for field in ("input", "output", "initializer", "sparse_initializer", "value_info"):
        graph.ClearField(field)
    graph.input.extend(map(_declared, inputs))
    graph.output.extend(map(_declared, outputs))
    onnx.external_data_helper.load_external_data_for_model(model, str(Path(path).parent))
    graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    model.ir_version = max(model.ir_version, 4)  # Before that, every weight was an input too.
    if sum(array.nbytes for array in weights.values()) > _MOST_BYTES_INSIDE:
        _move_weights_out(graph, to.with_name(f"{to.name}.data"))
    with replacing(to) as file:
        file.write(model.SerializeToString())


def _move_weights_out(graph: onnx.GraphProto, path: Path) -> None:
    with replacing(path) as file:
        for tensor in graph.initializer:
            if len(raw := tensor.raw_data) >= _LEAST_BYTES_OUTSIDE:
                onnx.external_data_helper.set_external_data(
                    tensor, path.name, file.tell(), len(raw)
                )
                tensor.ClearField("raw_data")
                file.write(raw)


def _read(path: str) -> onnx.ModelProto:
    return onnx.load(path, "protobuf", load_external_data=False)


def _keep_nodes(graph: onnx.GraphProto, nodes: Sequence[Node]) -> None:
    made = {name for node in nodes for name in node.outputs if name}
    for place in reversed(range(len(graph.node))):
        if made.isdisjoint(graph.node[place].output):
            del graph.node[place]


def _keep_named(items: Any, names: Collection[str]) -> None:
    for place in reversed(range(len(items))):
        if items[place].name not in names:
            del items[place]


def _declared(port: Port) -> onnx.ValueInfoProto:
    assert port.dtype is not None
    declared = onnx.helper.make_tensor_type_proto(element_type_of(DType.of(port.dtype)), port.shape)
    for container in reversed(port.containers):
        if container is Container.sequence:
            declared = onnx.helper.make_sequence_type_proto(declared)
        elif container is Container.optional:
            declared = onnx.helper.make_optional_type_proto(declared)
        else:
            key = DType.string if container is Container.string_map else DType.int64
            declared = onnx.helper.make_map_type_proto(element_type_of(key), declared)
    return onnx.helper.make_value_info(port.name, declared)
