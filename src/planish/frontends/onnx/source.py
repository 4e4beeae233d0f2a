"""An ONNX model as a source of graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import numpy_helper

from planish.errors import ModelError
from planish.frontends.onnx import registry
from planish.frontends.onnx.importer import Importer, domain_of, label_of
from planish.frontends.onnx.tensors import dtype_of
from planish.ir.assumptions import Assumptions
from planish.ir.graph import Graph
from planish.ir.signature import Port
from planish.ops.builder import Builder
from planish.ops.inputs import declare_inputs, pin_shapes


class OnnxSource:
    def __init__(
        self, model: Any, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str] | None
    ) -> None:
        if isinstance(model, bytes):
            model = onnx.load_from_string(model)
        elif not isinstance(model, onnx.ModelProto):
            model = onnx.load(model)
        self._nodes = list(model.graph.node)
        self._opsets = {domain_of(entry): entry.version for entry in model.opset_import}
        self._weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        fed = [_port(info) for info in model.graph.input if info.name not in self._weights]
        self.inputs = pin_shapes(fed, shapes)
        declared = {info.name: _port(info) for info in model.graph.output}
        self.outputs = tuple(
            declared.get(name, Port(name, None, None)) for name in outputs or declared
        )
        self._check_support()

    def _check_support(self) -> None:
        missing = [
            f"  {node.op_type} (node {label_of(node)!r})"
            for node in self._nodes
            if not registry.find(domain_of(node), node.op_type, self._opsets[domain_of(node)])
        ]
        if missing:
            raise ModelError("\n".join(["the model has unsupported operators:", *missing]))

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Assumptions]:
        graph = Builder(example)
        importer = Importer(graph, self._opsets)
        importer.tensors |= declare_inputs(graph, self.inputs, example)
        for name, array in self._weights.items():
            importer.tensors[name] = graph.constant(array, name=name)
        for node in self._nodes:
            importer.add(node)
        return graph.finish(
            [importer.tensors[port.name] for port in self.outputs]
        ), graph.assumptions


def _port(info: onnx.ValueInfoProto) -> Port:
    tensor = info.type.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    dtype = dtype_of(tensor.elem_type).numpy if tensor.elem_type else None
    return Port(info.name, dtype, shape if tensor.HasField("shape") else None)
