"""ONNX's element types, and its tensors as read-only arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from planish.errors import ModelError
from planish.frontends.files import Files
from planish.frontends.limits import check_size
from planish.frontends.onnx.wire import IN_PLACE
from planish.frontends.protobuf import text
from planish.ir.dtypes import Array, DType

if TYPE_CHECKING:
    import onnx

FLOAT, INT32 = 1, 6
"""The element types that attributes default to."""

ELEMENT_TYPES = {
    1: DType.float32,
    2: DType.uint8,
    3: DType.int8,
    4: DType.uint16,
    5: DType.int16,
    6: DType.int32,
    7: DType.int64,
    8: DType.string,
    9: DType.bool,
    10: DType.float16,
    11: DType.float64,
    12: DType.uint32,
    13: DType.uint64,
    16: DType.bfloat16,
    17: DType.float8_e4m3fn,
    18: DType.float8_e4m3fnuz,
    19: DType.float8_e5m2,
    20: DType.float8_e5m2fnuz,
    21: DType.uint4,
    22: DType.int4,
    23: DType.float4_e2m1fn,
    24: DType.float8_e8m0fnu,
    25: DType.uint2,
    26: DType.int2,
    27: DType.float6_e2m3fn,
    28: DType.float6_e3m2fn,
}

_LISTS = {
    DType.float32: ("float_data", np.float32),
    DType.float64: ("double_data", np.float64),
    DType.int64: ("int64_data", np.int64),
    DType.uint32: ("uint64_data", np.uint64),
    DType.uint64: ("uint64_data", np.uint64),
}
"""Where a tensor without raw data has its elements. All other types have their bits in int32s."""


def dtype_of(element_type: int) -> DType:
    if element_type not in ELEMENT_TYPES:
        name = {14: " (complex64)", 15: " (complex128)"}.get(element_type, "")
        raise ModelError(f"element type {element_type}{name} is not supported")
    return ELEMENT_TYPES[element_type]


def element_type_of(dtype: DType) -> int:
    return next(number for number, each in ELEMENT_TYPES.items() if each is dtype)


def from_bytes(content: bytes, dtype: DType, shape: Sequence[int]) -> Array:
    """Return a view of elements that are laid out as `raw_data` is, or else a copy."""
    raw = np.frombuffer(content, np.uint8)
    is_packed = dtype.bits < 8 and dtype is not DType.bool
    return _typed(_unpack(raw, dtype.bits, math.prod(shape)) if is_packed else raw, dtype).reshape(
        shape
    )


class TensorReader:
    """Where it can, it makes a view of the stored bytes, which need not be aligned."""

    def __init__(self, files: Files, own_bytes: memoryview) -> None:
        self._files = files
        self._own_bytes = own_bytes
        self._digest = cache(lambda location: _sha1(files.external(location)))

    def dense(self, tensor: onnx.TensorProto) -> Array:
        try:
            shape = tuple(tensor.dims)
            check_size(shape)
            array = self._elements(tensor, dtype_of(tensor.data_type), math.prod(shape))
        except ModelError as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from None
        array = array.reshape(shape)
        array.flags.writeable = False
        return array

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        shape, what = tuple(tensor.dims), f"sparse tensor {tensor.values.name!r}"
        check_size(shape)
        flat = indices.shape == values.shape
        fits = values.ndim == 1 and (flat or indices.shape == (values.size, len(shape)))
        if not fits or indices.dtype.kind != "i":
            raise ModelError(f"{what} has indices that do not match its values")
        if ((indices < 0) | (indices >= (math.prod(shape) if flat else shape))).any():
            raise ModelError(f"{what} has an index out of range")
        array = np.zeros(shape, values.dtype)
        if values.dtype == object:
            array.fill("")
        array.flat[indices if flat else np.ravel_multi_index(tuple(indices.T), shape)] = values
        return array

    def _elements(self, tensor: onnx.TensorProto, dtype: DType, count: int) -> Array:
        if dtype is DType.string:
            return _exactly(np.array([*map(text, tensor.string_data)], object), count, "strings")
        bits = 8 if dtype is DType.bool else dtype.bits
        size = -(-count * bits // 8)
        if tensor.data_location == tensor.EXTERNAL:
            raw = np.frombuffer(self._external(tensor, size), np.uint8)
        elif tensor.HasField("raw_data"):
            raw = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            field, wide = _LISTS.get(dtype, ("int32_data", np.int32))
            raw = np.array(getattr(tensor, field), wide)
            if raw.itemsize != dtype.itemsize:
                raw = raw.astype(f"u{dtype.itemsize}")
            if bits not in (2, 4):
                return _typed(_exactly(raw, count, "elements"), dtype)
        raw = _exactly(raw, size, "bytes")
        return _typed(_unpack(raw, bits, count) if bits < 8 else raw, dtype)

    def _external(self, tensor: onnx.TensorProto, size: int) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = str(entries.get("location", ""))
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0)) or size
        except ValueError:
            offset = length = -1
        if offset < 0 or length < 0:
            raise ModelError("the offset or the length of its data is not a count of bytes")
        data = self._own_bytes if location == IN_PLACE else self._files.external(location)
        if offset + length > len(data):
            raise ModelError(
                f"the weights file {location!r} is truncated: it has {len(data)} bytes, "
                f"and this tensor ends at {offset + length}"
            )
        own = data[offset : offset + length]
        # The checksum is specified as the whole file's, but some writers give the tensor's.
        checksum = str(entries.get("checksum", "")).lower()
        if checksum and checksum not in (_sha1(own), self._digest(location)):
            raise ModelError(f"the weights file {location!r} does not match its checksum")
        return own


def _sha1(data: memoryview) -> str:
    import hashlib  # Slow to import, and few models have checksums.

    return hashlib.sha1(data, usedforsecurity=False).hexdigest()


def _exactly(data: Array, count: int, unit: str) -> Array:
    if data.size != count:
        way = "shorter" if data.size < count else "longer"
        raise ModelError(f"its data is {way} than its shape: {data.size} {unit}, not {count}")
    return data


def _typed(raw: Array, dtype: DType) -> Array:
    """Generated code counts on a true value being 1."""
    return raw.astype(bool) if dtype is DType.bool else raw.view(dtype.numpy)


def _unpack(packed: Array, bits: int, count: int) -> Array:
    """Give each element a byte of its own. They are packed from the lowest bit up."""
    per_group, group_bytes = 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)
    if packed.size % group_bytes:
        packed = np.pad(packed, (0, -packed.size % group_bytes))
    groups = packed.reshape(-1, group_bytes)
    unpacked = np.empty((len(groups), per_group), np.uint8)
    for element in range(per_group):
        byte, shift = divmod(element * bits, 8)
        code = groups[:, byte] >> shift
        if shift + bits > 8:
            code |= groups[:, byte + 1] << (8 - shift)
        unpacked[:, element] = code & ((1 << bits) - 1)
    return unpacked.reshape(-1)[:count]
