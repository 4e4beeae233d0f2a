"""Parses a serialised model without copying its weights, and without importing onnx.

Protobuf copies all that it parses. So the wire format is skimmed first, and each large tensor is
rewritten to say where in the model's own bytes its data lies.
"""

from __future__ import annotations

import importlib.util
import itertools
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from planish.errors import ModelError
from planish.frontends.limits import MOST_NESTING, MOST_NODES, TOO_DEEP, check_node_count
from planish.frontends.protobuf import SIZED, fields_in

if TYPE_CHECKING:
    import onnx

IN_PLACE = "\0"
"""The location of external data that lies in the model's own bytes."""

_LEAST_LIFTED = 4096

_WAYS_TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
"""For each kind of message, the numbers of the fields that lead to tensors, and their kinds."""

_DATA_TYPE, _FLOAT_DATA, _RAW_DATA, _FLOAT = 2, 4, 9, 1


@cache
def messages() -> Any:
    """Return onnx's generated classes alone: the whole package takes over a second to import."""
    if "onnx" in sys.modules:
        return sys.modules["onnx"]
    package = importlib.util.find_spec("onnx")
    if package is None or package.origin is None:
        raise ModelError("reading an ONNX model needs the onnx package")
    path = Path(package.origin).with_name("onnx_ml_pb2.py")
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def parse(data: memoryview, what: str) -> onnx.ModelProto:
    if not data:
        raise ModelError(f"{what} is empty")
    model: onnx.ModelProto = messages().ModelProto()
    try:
        model.ParseFromString(_lean(data, "model", 0, len(data), 0, itertools.count(1)))
    except IndexError:
        raise ModelError(f"{what} is truncated, or is not an ONNX model") from None
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(TOO_DEEP) from None
        raise ModelError(f"{what} is damaged, or is not an ONNX model") from None
    return model


def _lean(
    data: memoryview, kind: str, start: int, end: int, depth: int, nodes: Iterator[int]
) -> bytes:
    """Return the message in `data[start:end]` without the data of its large tensors.

    `nodes` counts the nodes on the way, so that a model with too many is never parsed.
    """
    if kind == "tensor":
        return _lean_tensor(data, start, end)
    if depth > 3 * (MOST_NESTING + 2):
        raise ModelError(TOO_DEEP)
    ways = _WAYS_TO_TENSORS[kind]
    parts: list[bytes | memoryview] = []
    node_field = next((number for number, inner in ways.items() if inner == "node"), None)
    for number, head, body, tail in fields_in(data, start, end):
        if number == node_field and next(nodes) > MOST_NODES:
            check_node_count(MOST_NODES + 1)
        if tail - body >= _LEAST_LIFTED and number in ways:
            inner = _lean(data, ways[number], body, tail, depth + 1, nodes)
            parts += [data[start:head], _varint(number << 3 | SIZED), _varint(len(inner)), inner]
            start = tail
    return b"".join([*parts, data[start:end]])


def _lean_tensor(data: memoryview, start: int, end: int) -> bytes:
    fields = list(fields_in(data, start, end))
    is_float = any(number == _DATA_TYPE and data[body] == _FLOAT for number, _, body, _ in fields)
    holders = (_RAW_DATA, _FLOAT_DATA) if is_float else (_RAW_DATA,)
    payloads = [field for field in fields if field[0] in holders]
    if len(payloads) != 1:
        return bytes(data[start:end])
    [(_, head, body, tail)] = payloads
    entries = {"location": IN_PLACE, "offset": body, "length": tail - body}
    pointer = messages().TensorProto(
        data_location="EXTERNAL",
        external_data=[{"key": key, "value": str(value)} for key, value in entries.items()],
    )
    return b"".join([data[start:head], data[tail:end], pointer.SerializeToString()])


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])
