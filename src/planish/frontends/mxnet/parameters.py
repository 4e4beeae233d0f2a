"""The `.params` file beside a symbol: a list of arrays, and then a list of their names."""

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

_LIST = 0x112
_VERSION_1, _VERSION_2, _VERSION_3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_SYMBOL = "-symbol.json"
_EPOCH = r"-([0-9]{4,})\.params"


def locate(path: Path) -> tuple[Path, Path | None]:
    """Given either file, return both. A symbol goes with epoch 0, or else with its last epoch."""
    if path.suffix == ".params":
        if (named := re.fullmatch("(.*)" + _EPOCH, path.name)) is None:
            raise ModelError(
                f"{str(path)!r} is not named as NAME-0000.params is, beside NAME{_SYMBOL}"
            )
        return path.with_name(named[1] + _SYMBOL), path
    pattern = re.escape(path.name.removesuffix(_SYMBOL)) + _EPOCH
    matches = (re.fullmatch(pattern, other.name) for other in path.parent.glob("*.params"))
    epochs = {int(match[1]): path.with_name(match[0]) for match in matches if match}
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
