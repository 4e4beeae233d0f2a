"""Reads ONNX Runtime's graphs into the ONNX front end's plain data."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_bool, c_char_p, c_int64, c_size_t
from typing import Any

import numpy as np

from planish.errors import ModelError
from planish.executable.signature import Port
from planish.frontends.onnx.model import Graph, Node
from planish.frontends.onnx.tensors import dtype_of, from_bytes
from planish.integrations.onnxruntime.provider.api import Api, Runtime, decoded
from planish.ir.dtypes import Array, Container, DType

_TENSOR, _SEQUENCE, _OPTIONAL = 1, 2, 6
"""Of `ONNXType`."""
_INT, _INTS, _FLOAT, _FLOATS, _STRING, _STRINGS, _GRAPH, _TENSOR_ATTRIBUTE = range(1, 9)
_FIRST_WITH_HAS_SHAPE = 24


class GraphReader:
    """It is valid during one callback. What it returns shares no memory with ONNX Runtime."""

    def __init__(self, runtime: Runtime, graph: int) -> None:
        self._runtime, self._graph = runtime, graph
        self._infos: dict[str, int] = {}

    def opsets(self) -> dict[str, int]:
        count = self._runtime.get(Api.Graph_GetNumOperatorSets, self._graph)
        domains, versions = (c_char_p * count)(), (c_int64 * count)()
        self._runtime.call(Api.Graph_GetOperatorSets, self._graph, domains, versions, count)
        return {_domain(decoded(x)): n for x, n in zip(domains, versions, strict=True)}

    def names(self, function: Api, owner: int) -> list[str]:
        """Return those of a list of values. One that is left out is called ""."""
        infos = self._runtime.items(function, owner)
        names = [self._runtime.text(Api.GetValueInfoName, x) if x else "" for x in infos]
        self._infos.update(zip(names, infos, strict=True))
        return names

    def node(self, node: int) -> Node:
        """Raise ModelError if it has something that the front end's data cannot hold."""
        runtime = self._runtime
        outputs = self.names(Api.Node_GetOutputs, node)
        self.names(Api.Node_GetImplicitInputs, node)
        operator = runtime.text(Api.Node_GetOperatorType, node)
        label = runtime.text(Api.Node_GetName, node) or next(filter(None, outputs), operator)
        attributes = {
            runtime.text(Api.OpAttr_GetName, each): self._attribute(each, kind)
            for each in runtime.items(Api.Node_GetAttributes, node)
            if (kind := runtime.get(Api.OpAttr_GetType, each)) != _GRAPH
        }
        if count := runtime.get(Api.Node_GetNumSubgraphs, node):
            graphs, keys = (c_size_t * count)(), (c_char_p * count)()
            runtime.call(Api.Node_GetSubgraphs, node, graphs, count, keys)
            for key, graph in zip(keys, graphs, strict=True):
                attributes[decoded(key)] = GraphReader(runtime, graph)._nested()
        domain = _domain(runtime.text(Api.Node_GetDomain, node))
        inputs = self.names(Api.Node_GetInputs, node)
        return Node(label, domain, operator, "", inputs, outputs, attributes)

    def _nested(self) -> Graph:
        graph = self._graph
        nodes = [*map(self.node, self._runtime.items(Api.Graph_GetNodes, graph))]
        inputs, outputs = (
            self.names(x, graph) for x in (Api.Graph_GetInputs, Api.Graph_GetOutputs)
        )
        weights = {name: self.weight(name) for name in self.names(Api.Graph_GetInitializers, graph)}
        own = {*inputs, *weights, *(name for node in nodes for name in node.outputs)}
        used = (*(name for node in nodes for name in node.uses), *outputs)
        captures = {name: "a nested graph" for name in used if name not in own}
        return Graph(untyped(inputs), untyped(outputs), weights, nodes, captures)

    def _attribute(self, attribute: int, kind: int) -> Any:
        runtime = self._runtime
        if kind == _TENSOR_ATTRIBUTE:
            value = runtime.get(Api.OpAttr_GetTensorAttributeAsOrtValue, attribute)
            try:
                return self._array(value)
            finally:
                runtime.plain(Api.ReleaseValue, value)
        size = c_size_t()
        with suppress(ModelError):  # It fails for want of space, and says how much it needs.
            runtime.call(Api.ReadOpAttr, attribute, kind, None, 0, byref(size))
        buffer = ctypes.create_string_buffer(size.value + 8)
        runtime.call(Api.ReadOpAttr, attribute, kind, buffer, len(buffer), byref(size))
        content = buffer.raw[: size.value]
        if kind in (_STRING, _STRINGS):
            return decoded(content) if kind == _STRING else decoded(content).split("\0")[:-1]
        numbers = np.frombuffer(content, np.int64 if kind in (_INT, _INTS) else np.float32).tolist()
        return numbers[0] if kind in (_INT, _FLOAT) else numbers

    def is_constant(self, name: str) -> bool:
        return bool(self._runtime.get(Api.ValueInfo_IsConstantInitializer, self._infos[name]))

    def weight(self, name: str) -> Array:
        return self._array(self._runtime.get(Api.ValueInfo_GetInitializerValue, self._infos[name]))

    def _array(self, value: int) -> Array:
        runtime = self._runtime
        if not value:
            raise ModelError("ONNX Runtime gave no value for a constant")
        info = runtime.get(Api.GetTensorTypeAndShape, value)
        try:
            dtype, shape = dtype_of(runtime.get(Api.GetTensorElementType, info)), self._sizes(info)
        finally:
            runtime.plain(Api.ReleaseTensorTypeAndShapeInfo, info)
        if dtype is DType.string:
            raise ModelError("strings are left to ONNX Runtime")
        size = runtime.get(Api.GetTensorSizeInBytes, value)
        content = (ctypes.c_char * size).from_address(runtime.get(Api.GetTensorData, value))
        return from_bytes(content.raw if size else b"", dtype, shape)

    def _sizes(self, info: int) -> Sequence[int]:
        sizes = (c_int64 * self._runtime.get(Api.GetDimensionsCount, info))()
        self._runtime.call(Api.GetDimensions, info, sizes, len(sizes))
        return [*sizes]

    def port(self, name: str) -> Port:
        """Only a tensor of a type that planish has gets a dtype."""
        runtime = self._runtime
        with suppress(ModelError):
            declared = runtime.get(Api.GetValueInfoTypeInfo, self._infos[name])
            kind = declared and runtime.get(Api.GetOnnxTypeFromTypeInfo, declared)
            if kind in (_SEQUENCE, _OPTIONAL):
                return Port(name, None, None, (Container.sequence,))
            if kind == _TENSOR:
                info = runtime.get(Api.CastTypeInfoToTensorInfo, declared)
                dtype = dtype_of(runtime.get(Api.GetTensorElementType, info))
                return Port(name, dtype.numpy, self._shape(info))
        return Port(name, None, None)

    def _shape(self, info: int) -> tuple[int | str | None, ...] | None:
        runtime = self._runtime
        if not (sizes := self._sizes(info)):
            can_ask = runtime.version >= _FIRST_WITH_HAS_SHAPE
            is_scalar = can_ask and runtime.plain(
                Api.TensorTypeAndShape_HasShape, info, result=c_bool
            )
            return () if is_scalar else None
        names = (c_char_p * len(sizes))()
        runtime.call(Api.GetSymbolicDimensions, info, names, len(names))
        pairs = zip(sizes, names, strict=True)
        return tuple(size if size >= 0 else decoded(name or b"") or None for size, name in pairs)


def untyped(names: Sequence[str]) -> list[Port]:
    return [Port(name, None, None) for name in names]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
