"""Walks an ONNX graph and hands each node to its decoder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import numpy_helper

from planish.errors import ModelError
from planish.frontends.onnx import operators, registry  # noqa: F401 - registers the decoders
from planish.ops.builder import Builder, Tensor


def domain_of(entry: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if entry.domain == "ai.onnx" else entry.domain


def label_of(node: onnx.NodeProto) -> str:
    return node.name or next(iter(node.output), node.op_type)


class Importer:
    def __init__(self, graph: Builder, opsets: Mapping[str, int]) -> None:
        self.graph = graph
        self.opsets = opsets
        self.tensors: dict[str, Tensor] = {}

    def add(self, node: onnx.NodeProto) -> None:
        self.graph.origin = label_of(node)
        try:
            results = self._decode(node)
        except ModelError as error:
            raise ModelError(f"node {label_of(node)!r} ({node.op_type}): {error}") from None
        for name, tensor in zip(node.output, results, strict=False):
            tensor.value.name = tensor.value.name or name
            self.tensors[name] = tensor

    def _decode(self, node: onnx.NodeProto) -> list[Tensor]:
        opset = self.opsets[domain_of(node)]
        decoder = registry.find(domain_of(node), node.op_type, opset)
        assert decoder is not None
        inputs = [self.tensors[name] if name else None for name in node.input]
        attributes = {attribute.name: _plain(attribute) for attribute in node.attribute}
        if "node" in decoder.signature.parameters:
            attributes["node"] = registry.Context(self.graph, opset, len(node.output))
        try:
            decoder.signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise ModelError(str(error)) from None
        results = decoder.function(*inputs, **attributes)
        return [results] if isinstance(results, Tensor) else list(results)


def _plain(attribute: onnx.AttributeProto) -> Any:
    """Return an attribute with strings decoded and tensors as arrays."""

    def plain(item: Any) -> Any:
        if isinstance(item, list):
            return [plain(each) for each in item]
        if isinstance(item, onnx.TensorProto):
            return numpy_helper.to_array(item)
        return item.decode() if isinstance(item, bytes) else item

    return plain(onnx.helper.get_attribute_value(attribute))
