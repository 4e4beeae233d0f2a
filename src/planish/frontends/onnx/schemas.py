"""Expands an operator that has no decoder into the function body from onnx's schema.

This is the only part of the front end that imports all of onnx, and few models need it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planish.errors import ModelError
from planish.frontends.files import Files
from planish.frontends.onnx.model import Function, Node, Reader
from planish.frontends.onnx.registry import NEWEST_OPSETS
from planish.frontends.onnx.tensors import TensorReader, element_type_of
from planish.ops.builder import Tensor


def _schema(node: Node, opset: int) -> Any:
    import onnx

    try:
        return onnx.defs.get_schema(node.operator, opset, node.domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def has_body(node: Node, opset: int) -> bool:
    schema = _schema(node, opset) if node.domain in NEWEST_OPSETS else None
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def body(
    node: Node,
    opsets: Mapping[str, int],
    inputs: Sequence[Tensor | None],
    attributes: Mapping[str, Any],
) -> Function:
    import onnx

    opset = opsets[node.domain]
    schema = _schema(node, opset)
    for name in attributes.keys() - schema.attributes.keys():
        raise ModelError(f"it has no attribute {name!r}")
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, opset)
        serialised = schema.get_function_with_opset_version(version)
    else:
        version = _nearest(schema.context_dependent_function_opset_versions, opset)
        try:
            serialised = schema.get_context_dependent_function_with_opset_version(
                version, _serialised_node(node, attributes), [*map(_serialised_type, inputs)]
            )
        except (onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise ModelError(str(error)) from None
    if not serialised:
        raise ModelError("onnx defines no body for these attributes and types")
    reader = Reader(TensorReader(Files(None), memoryview(b"")))
    function = reader.function(onnx.FunctionProto.FromString(serialised), opsets)
    defaults = {
        name: reader.attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    return Function(function.body, function.opsets, defaults)


def _nearest(versions: Sequence[int], opset: int) -> int:
    """A body may be written in a later opset than the operator's own."""
    return max((version for version in versions if version <= opset), default=min(versions))


def _serialised_node(node: Node, attributes: Mapping[str, Any]) -> bytes:
    from onnx import helper, numpy_helper

    plain = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }
    proto = helper.make_node(node.operator, node.inputs, node.outputs, **plain)
    return bytes(proto.SerializeToString())


def _serialised_type(x: Tensor | None) -> bytes:
    from onnx import helper

    if x is None:
        return b""
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return bytes(helper.make_tensor_type_proto(element_type_of(x.dtype), shape).SerializeToString())
