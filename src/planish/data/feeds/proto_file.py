"""Reads inputs from the protobuf files of ONNX's test_data_set folders."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.numpy_helper
from google.protobuf.message import DecodeError

from planish.ir.dtypes import Container


def name_in(data: bytes) -> str | None:
    """Return the name of the tensor, if that is what the bytes are."""
    try:
        return str(onnx.TensorProto.FromString(data).name)
    except DecodeError:
        return None


def parse(data: bytes, containers: Sequence[Container], folder: Path) -> Any:
    """The bytes do not say what kind of message they are; the model does."""
    try:
        match containers:
            case []:
                return onnx.numpy_helper.to_array(onnx.TensorProto.FromString(data), str(folder))
            case [Container.sequence, *_]:
                return onnx.numpy_helper.to_list(onnx.SequenceProto.FromString(data))
            case [Container.optional, *_]:
                return onnx.numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
        return onnx.numpy_helper.to_dict(onnx.MapProto.FromString(data))
    except (DecodeError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        raise ValueError(f"it is not an ONNX {[*containers, 'tensor'][0]}: {error}") from None
