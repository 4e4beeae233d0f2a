"""Finds and reads a symbol's `.params` file: a list of arrays, then a list of their names."""

from __future__ import annotations

import math
import re
import struct
from pathlib import Path

import numpy as np

from planish.errors import ModelError
from planish.frontends.files import Files
from planish.frontends.limits import check_size
from planish.frontends.mxnet.registry import DTYPES
from planish.frontends.protobuf import text
from planish.ir.dtypes import Array
from planish.ops.checks import choice
from planish.system.disk import first_bytes

_LIST = 0x112
_VERSION_1, _VERSION_2, _VERSION_3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_SYMBOL = r"(-symbol)?\.json"
_EPOCH = r"(?:-([0-9]{4,}))?\.params"


def locate(path: Path) -> tuple[Path, Path | None]:
    """Given either file, return both. A symbol goes with epoch 0, or else with its last epoch."""

    def siblings(ending: str) -> list[re.Match[str]]:
        stem = re.sub(f"(?i)({_SYMBOL}|{_EPOCH})$", "", path.name)
        names = sorted(other.name for other in path.parent.glob("*"))
        pattern = re.compile(f"{re.escape(stem)}(?i:{ending})")
        return [*filter(None, map(pattern.fullmatch, names))]

    if path.suffix.lower() == ".params" or first_bytes(path)[:8] == struct.pack("<Q", _LIST):
        if not (symbols := siblings(_SYMBOL)):
            raise ModelError(
                f"{str(path)!r} has no symbol beside it, as NAME-0000.params has NAME-symbol.json"
            )
        return path.with_name(symbols[0][0]), path
    epochs = {int(match[1] or -1): path.with_name(match[0]) for match in siblings(_EPOCH)}
    return path, epochs.get(0) or epochs.get(max(epochs, default=0))


def read_parameters(path: Path, files: Files) -> dict[str, Array]:
    cursor = _Cursor(files.read(path, "parameters file"))
    try:
        magic, _, count = cursor.numbers("3Q")
        if magic != _LIST:
            raise ModelError("it does not start as a list of MXNet's arrays does")
        arrays = [_array(cursor) for _ in range(count)]
        if cursor.numbers("Q") != (count,):
            raise ModelError("it does not have a name for each array")
        names = [text(bytes(cursor.take(*cursor.numbers("Q")))) for _ in arrays]
    except ModelError as error:
        raise ModelError(f"cannot read the parameters file {str(path)!r}: {error}") from None
    pairs = zip(names, arrays, strict=True)
    return {re.sub("^(arg|aux):", "", name): array for name, array in pairs}


class _Cursor:
    def __init__(self, data: memoryview) -> None:
        self._rest = data

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._rest):
            raise ModelError("it is truncated or damaged")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout)))


def _array(cursor: _Cursor) -> Array:
    [version] = cursor.numbers("I")
    if version in (_VERSION_2, _VERSION_3) and cursor.numbers("i") != (0,):
        raise ModelError("sparse arrays are not supported")
    if version in (_VERSION_1, _VERSION_2, _VERSION_3):
        shape = cursor.numbers(f"{cursor.numbers('I')[0]}q")
    else:  # The oldest files have the rank here.
        shape = cursor.numbers(f"{version}I")
    if not shape and version != _VERSION_3:
        raise ModelError("an array has no shape")
    check_size(shape)
    *_device, number = cursor.numbers("3i")
    dtype = choice("the element type", number, DTYPES)
    return np.frombuffer(cursor.take(math.prod(shape) * dtype.itemsize), dtype.numpy).reshape(shape)
