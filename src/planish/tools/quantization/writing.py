"""Puts a draft on disk: whole or not at all, and never over a file that is being read."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from onnx import TensorProto

from planish.errors import InputError
from planish.ir.dtypes import Array
from planish.tools.quantization.draft import Draft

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
    for path in filter(Path.exists, inputs):
        for written in filter(Path.exists, (output, data_file(output))):
            if written.samefile(path):
                raise InputError(
                    f"writing {str(written)!r} would overwrite the input {str(path)!r}; "
                    "name another output"
                )


@contextlib.contextmanager
def staging(output: Path) -> Iterator[Path]:
    """Yield a path at which to write and try a model, which then takes the place of `output`."""
    try:
        with tempfile.TemporaryDirectory(".partial", ".", output.parent) as folder:
            staged = Path(folder, output.name)
            yield staged
            if data_file(staged).exists():
                os.replace(data_file(staged), data_file(output))
            os.replace(staged, output)
    except OSError as error:
        raise InputError(f"cannot write {str(output)!r}: {error.strerror or error}") from None


def write(draft: Draft, path: Path) -> int:
    """Return how many bytes it took. A large model's weights go in a second file."""
    sizes: list[int] = []

    def count(_: str, array: Array) -> TensorProto:
        sizes.append(array.nbytes)
        return TensorProto()

    draft.finished(count)
    data = data_file(path)
    for old in (path, data):
        old.unlink(missing_ok=True)  # A program may have it mapped.

    def store(name: str, array: Array) -> TensorProto:
        tensor = onnx.numpy_helper.from_array(array, name)
        if sum(sizes) > _MOST_BYTES_INSIDE and len(raw := tensor.raw_data) >= _LEAST_BYTES_OUTSIDE:
            with data.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                onnx.external_data_helper.set_external_data(
                    tensor, data.name, file.tell(), len(raw)
                )
                file.write(raw)
            tensor.ClearField("raw_data")
        return tensor

    path.write_bytes(draft.finished(store).SerializeToString())
    return sum(file.stat().st_size for file in (path, data) if file.exists())
