"""OrtValue, and tensors at bare addresses."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.executable.signature import Port
from planish.extras import needing
from planish.frontends.onnx.tensors import dtype_of, element_type_of
from planish.integrations.onnxruntime.descriptions import node_arg
from planish.integrations.onnxruntime.missing import Partial
from planish.ir.dtypes import DType
from planish.ir.forms import is_on_host


class OrtValue(Partial):
    """Stands in for `onnxruntime.OrtValue`: a tensor on the CPU or a GPU, or a container."""

    def __init__(self, content: Any) -> None:
        self._content = content

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """On the CPU, the value shares the array's memory."""
        if not isinstance(numpy_obj, np.ndarray):
            raise InputError(f"expected a NumPy array, not {type(numpy_obj).__name__}")
        array = np.asarray(numpy_obj, order="C")
        if _is_cpu(device_type):
            return OrtValue(array)
        return OrtValue(_pytorch().as_tensor(array).to(f"cuda:{device_id}"))

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """`element_type` is one of NumPy's types, or ONNX's number for one."""
        zeros = np.zeros(_checked_shape(shape), _type_of(element_type).numpy)
        return OrtValue.ortvalue_from_numpy(zeros, device_type, device_id)

    def numpy(self) -> Any:
        """A tensor that is on a GPU is copied."""
        return on_host(self._content)

    def update_inplace(self, data: Any) -> None:
        copy("the new data", content_of(data), self._tensor())

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def element_type(self) -> int:
        return element_type_of(self._dtype())

    def data_type(self) -> str:
        return node_arg(Port("", self._dtype().numpy, None)).type

    def device_name(self) -> str:
        return "cpu" if is_on_host(self._content) else "cuda"

    def data_ptr(self) -> int:
        tensor = self._tensor()
        return int(tensor.ctypes.data if is_on_host(tensor) else tensor.data_ptr())

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return hasattr(self._content, "shape")

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._tensor().__dlpack_device__()

    def _tensor(self) -> Any:
        if not self.is_tensor():
            raise InputError(f"the value is a {type(self._content).__name__}, not a tensor")
        return self._content

    def _dtype(self) -> DType:
        tensor = self._tensor()
        return DType.of(tensor.dtype) if is_on_host(tensor) else _pytorch().dtype_of(tensor.dtype)


def content_of(value: Any) -> Any:
    """Unwrap an OrtValue of either library. Anything else is returned as it is."""
    if isinstance(value, OrtValue):
        return value._content
    return value.numpy() if type(value).__name__ == "OrtValue" else value


def memory_of(value: Any) -> Any:
    """Return a tensor that shares the memory of an OrtValue of either library."""
    if isinstance(value, OrtValue):
        return value._tensor()
    if type(value).__name__ != "OrtValue":
        raise InputError(f"expected an OrtValue, not {type(value).__name__}")
    kind = value.device_name()
    number = 0 if _is_cpu(kind) else value.__dlpack_device__()[1]
    return tensor_at(value.data_ptr(), kind, number, value.element_type(), value.shape())


def tensor_at(address: int, kind: str, number: int, element_type: Any, shape: Any) -> Any:
    is_cpu = _is_cpu(kind)
    if element_type is None or shape is None:
        raise InputError(f"an address needs a type and a shape, not {element_type!r} and {shape!r}")
    dtype = _type_of(element_type)
    if dtype is DType.string or (dtype.bits < 8 and dtype is not DType.bool):
        raise InputError(f"a tensor of {dtype} cannot be bound by its address")
    size = math.prod(_checked_shape(shape)) * dtype.itemsize
    if size and not address:
        raise InputError(f"a tensor of shape {list(shape)} cannot be at address 0")
    if not is_cpu:
        return _pytorch().tensor_at(address, f"cuda:{number}", dtype, shape)
    memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return np.ndarray(shape, dtype.numpy, memory)


def on_host(content: Any) -> Any:
    return content if is_on_host(content) else _pytorch().as_array(content)


def copy(what: str, source: Any, place: Any) -> None:
    if (has := _described(source)) != _described(place):
        raise InputError(f"{what} is {has}, but it is bound to {_described(place)}")
    if is_on_host(place):
        place[...] = on_host(source)
    else:
        place.copy_(_pytorch().as_tensor(source) if is_on_host(source) else source)


def _pytorch() -> Any:
    """Every tensor on a GPU is PyTorch's."""
    with needing("gpu", "memory on a GPU"):
        from planish.frontends.torch import tensors

    return tensors


def _is_cpu(kind: str) -> bool:
    if kind not in ("cpu", "cuda"):
        raise InputError(f"the device must be 'cpu' or 'cuda', not {kind!r}")
    return kind == "cpu"


def _checked_shape(shape: Sequence[int]) -> Sequence[int]:
    if min(shape, default=0) < 0:
        raise InputError(f"shape {list(shape)} has a negative size")
    return shape


def _type_of(element_type: Any) -> DType:
    try:
        is_number = isinstance(element_type, int)
        return dtype_of(element_type) if is_number else DType.of(np.dtype(element_type))
    except (KeyError, TypeError):
        raise InputError(f"{element_type!r} is not an element type") from None


def _described(x: Any) -> str:
    if not hasattr(x, "shape"):
        return f"a {type(x).__name__}"
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
