"""Inputs and outputs that are given ahead of a run, perhaps as bare addresses."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.extras import needing
from planish.frontends.onnx.tensors import dtype_of
from planish.integrations.onnxruntime.missing import Partial
from planish.ir.dtypes import DType
from planish.ir.forms import is_on_host


class IOBinding(Partial):
    """Stands in for `onnxruntime.IOBinding`. Memory at a bound address must outlive the run."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        """The memory that each is copied to, or None."""
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """`element_type` is one of NumPy's types, or ONNX's number for one."""
        self._inputs[name] = _tensor_at(buffer_ptr, device_type, device_id, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With an address, each run copies the output there."""
        if buffer_ptr is None:
            self._outputs[name] = None
        else:
            self._outputs[name] = _tensor_at(
                buffer_ptr, device_type, device_id, element_type, shape
            )

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Return the bound outputs of the last run, in the order in which they were bound."""
        return [x if is_on_host(x) else _pytorch().as_array(x).copy() for x in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Wait for whatever is writing to the GPUs that inputs are on."""
        _wait_for(self._inputs)

    def synchronize_outputs(self) -> None:
        """Do nothing: a run returns when its outputs are in place."""

    def _deliver(self, results: Sequence[Any]) -> None:
        for (name, place), result in zip(self._outputs.items(), results, strict=True):
            if place is not None:
                _copy(name, result, place)
        self._results = list(results)
        _wait_for(self._inputs | self._outputs)


def _pytorch() -> Any:
    """It holds every tensor that is on a GPU."""
    with needing("gpu", "memory on a GPU"):
        from planish.frontends.torch import tensors

    return tensors


def _tensor_at(address: int, kind: str, number: int, element_type: Any, shape: Any) -> Any:
    if kind not in ("cpu", "cuda"):
        raise InputError(f"the device must be 'cpu' or 'cuda', not {kind!r}")
    if element_type is None or shape is None or min(shape, default=0) < 0:
        raise InputError(f"an address needs a type and a shape, not {element_type!r} and {shape!r}")
    dtype = _type_of(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise InputError(f"a tensor of shape {list(shape)} cannot be at address 0")
    if kind == "cuda":
        return _pytorch().tensor_at(address, f"cuda:{number}", dtype, shape)
    memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return np.ndarray(shape, dtype.numpy, memory)


def _type_of(element_type: Any) -> DType:
    try:
        is_number = isinstance(element_type, int)
        dtype = dtype_of(element_type) if is_number else DType.of(np.dtype(element_type))
    except (KeyError, TypeError):
        raise InputError(f"{element_type!r} is not an element type") from None
    if dtype is DType.string or (dtype.bits < 8 and dtype is not DType.bool):
        raise InputError(f"a tensor of {dtype} cannot be bound by its address")
    return dtype


def _copy(name: str, result: Any, place: Any) -> None:
    if (has := _described(result)) != _described(place):
        raise InputError(f"output {name!r} is {has}, but it is bound to {_described(place)}")
    if is_on_host(place):
        place[...] = result if is_on_host(result) else _pytorch().as_array(result)
    else:
        place.copy_(_pytorch().as_tensor(result) if is_on_host(result) else result)


def _described(x: Any) -> str:
    if not hasattr(x, "shape"):
        return f"a {type(x).__name__}"
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"


def _wait_for(tensors: Mapping[str, Any]) -> None:
    for device in {x.device for x in tensors.values() if getattr(x, "is_cuda", False)}:
        import torch

        torch.cuda.synchronize(device)
