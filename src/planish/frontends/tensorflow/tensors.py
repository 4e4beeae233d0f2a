"""Decodes TensorFlow's element types, shapes and tensors."""

from __future__ import annotations

import math

import numpy as np

from planish.errors import ModelError
from planish.frontends.limits import check_size
from planish.frontends.tensorflow.messages import DamagedError, Message
from planish.ir.dtypes import Array, DType

_TYPES = (
    "invalid float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 "
    "qint32 bfloat16 qint16 quint16 uint16 complex128 float16 resource variant uint32 uint64"
)
_TYPE_NAMES = dict(enumerate(_TYPES.split()))
_REFERENCE = 100
"""Added to the number of a type, for a variable that holds it."""

_VALUE_FIELDS = {
    DType.float32: 5,
    DType.float64: 6,
    DType.int64: 10,
    DType.bool: 11,
    DType.float16: 13,
    DType.bfloat16: 13,
    DType.uint32: 16,
    DType.uint64: 17,
}
_INTS, _STRINGS, _CONTENT = 7, 8, 4
_MOST_FILLED_BYTES = 1 << 31


def type_name(number: int) -> str:
    return _TYPE_NAMES.get(number % _REFERENCE, f"number {number}")


def dtype_named(name: str) -> DType:
    if name not in DType.__members__:
        raise ModelError(f"the element type {name} is not supported")
    return DType[name]


def read_shape(message: Message) -> list[int] | None:
    """An unknown size is -1."""
    return None if message.integer(3) else [dim.integer(1) for dim in message.messages(2)]


def read_full_shape(message: Message) -> list[int]:
    shape = read_shape(message)
    if shape is None:
        raise DamagedError("a tensor has no shape")
    check_size(shape)
    return shape


def from_bytes(data: memoryview, dtype: DType, shape: list[int]) -> Array:
    if dtype is DType.string:
        raise ModelError("a variable that holds strings is not supported")
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise DamagedError(f"a tensor of type {dtype}{shape} has {len(data)} bytes")
    return np.frombuffer(data, dtype.numpy).reshape(shape)


def read_tensor(message: Message) -> Array:
    """A list of values that is too short stands for one whose last value is repeated."""
    dtype, shape = dtype_named(type_name(message.integer(1))), read_full_shape(message.message(2))
    if content := message.packed(_CONTENT):
        return from_bytes(content, dtype, shape)
    values, size = _values(message, dtype), math.prod(shape)
    if len(values) == size:
        return values.reshape(shape)
    if len(values) > size or size * dtype.itemsize > _MOST_FILLED_BYTES:
        raise DamagedError(f"a tensor of type {dtype}{shape} has {len(values)} values")
    if len(values) > 1:
        return np.pad(values, (0, size - len(values)), "edge").reshape(shape)
    zero = "" if dtype is DType.string else 0
    return np.broadcast_to(np.array([*values, zero][0], dtype.numpy), shape)


def _values(message: Message, dtype: DType) -> Array:
    field = _VALUE_FIELDS.get(dtype, _INTS)
    if dtype is DType.string:
        return np.array(message.strings(_STRINGS), object)
    if dtype in (DType.float32, DType.float64):
        return read_floats(message, field, dtype)
    numbers = np.array(message.ints(field), np.int64)
    if dtype.is_float:
        return numbers.astype(np.uint16).view(dtype.numpy)
    return numbers.astype(dtype.numpy)


def read_floats(message: Message, field: int, dtype: DType = DType.float32) -> Array:
    data = message.packed(field)
    return from_bytes(data, dtype, [len(data) // dtype.itemsize])
