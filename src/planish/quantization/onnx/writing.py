"""Writes a draft as an ONNX file, atomically, and never over one of its inputs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import TensorProto

from planish.data.overwriting import refuse_overwriting
from planish.errors import InputError
from planish.ir.dtypes import Array
from planish.quantization.onnx.draft import Draft, uses_in
from planish.system.disk import replacing

_MOST_BYTES_INSIDE = 1 << 30
_LEAST_BYTES_OUTSIDE = 1024
_ALIGNMENT = 4096


def data_file(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    if output.is_dir():
        raise InputError(f"the output {str(output)!r} is a folder")
    if output.exists() and not output.is_file():
        raise InputError(f"the output {str(output)!r} is not a regular file")
    if not output.parent.is_dir():
        raise InputError(f"there is no folder {str(output.parent)!r}")
    if not os.access(output.parent, os.W_OK):
        raise InputError(f"the folder {str(output.parent)!r} cannot be written to")
    refuse_overwriting((output, data_file(output)), inputs)


def write(draft: Draft, path: Path) -> int:
    """Return how many bytes it took. A large model's weights go in a second file."""
    needed = set(uses_in(draft.pruned().model.graph)) & draft.weights.keys()
    is_large = sum(draft.weights[name].nbytes for name in needed) > _MOST_BYTES_INSIDE
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(replacing(path))
            data = stack.enter_context(replacing(data_file(path))) if is_large else None
            model = draft.finished(partial(_stored, data, data_file(path).name))
            file.write(model.SerializeToString())
            file.flush()  # So that a full disk shows before either file is in place.
            return file.tell() + (data.tell() if data else 0)
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror or error}") from None


def _stored(data: BinaryIO | None, location: str, name: str, array: Array) -> TensorProto:
    tensor = onnx.numpy_helper.from_array(array, name)
    if data is None or len(raw := tensor.raw_data) < _LEAST_BYTES_OUTSIDE:
        return tensor
    data.write(bytes(-data.tell() % _ALIGNMENT))
    onnx.external_data_helper.set_external_data(tensor, location, data.tell(), len(raw))
    data.write(raw)
    tensor.ClearField("raw_data")
    return tensor
