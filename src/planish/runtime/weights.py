"""Puts an Executable's weights on the device, in little more memory than they end up taking."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from planish.executable.executable import Executable
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Value
from planish.runtime.device import Device
from planish.system.disk import release_pages


def prepare(executable: Executable, device: Device, others: Iterable[Any] = ()) -> dict[Value, Any]:
    """Return the weights. Those equal to one of `others`, from earlier variants, are shared."""
    known = {_identity(device.download(x)): x for x in others}

    def shared(tensor: Any) -> Any:
        return known.get(_identity(device.download(tensor)), tensor) if known else tensor

    constants, used, weights = executable.graph.constants, executable.weights, {}
    for value, array in constants.items():
        if value in used:
            weights[value] = array if value.dtype is DType.string else shared(device.upload(array))
            release_pages(array)
    for segment, code in executable.code.items():
        if segment.prepares:
            results = device.load(segment, code, {})({**constants, **weights}, {})
            weights.update(zip(segment.results, map(shared, results), strict=True))
            for value in segment.inputs:
                release_pages(constants.get(value))
    return weights


def _identity(array: Array) -> object:
    return array.dtype, array.shape, digest_of(array)


def digest_of(array: Array) -> bytes:
    return xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)
