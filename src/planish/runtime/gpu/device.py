"""The GPU as a device: its memory, and a runner for each compiled segment."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
import triton

from planish.errors import InputError
from planish.executable.executable import Executable
from planish.executable.gpu.candidates import ALIGNMENT
from planish.executable.gpu.code import GpuCode
from planish.ir.dtypes import Array, DType
from planish.ir.graph import Segment
from planish.runtime.binding import Binder, bind
from planish.runtime.device import Memory, Runner, Tensors
from planish.runtime.gpu import tensors
from planish.runtime.gpu.hardware import Hardware
from planish.runtime.gpu.runner import GpuRunner
from planish.runtime.gpu.state import GpuMemory
from planish.system.cores import usable_memory
from planish.system.disk import release_pages

_TORCH_TYPES: dict[Any, Any] = {ours.numpy: x for ours, x in tensors.TORCH_TYPES.items()}


class GpuDevice:
    multiplies_narrow = True

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self.target = hardware, hardware.target
        self.name = f"cuda:{hardware.place.index or 0}"
        self.memory: Memory = GpuMemory(hardware.place)

    def load(self, segment: Segment, code: GpuCode, weights: Tensors) -> Runner:
        with tensors.reporting_memory():
            return GpuRunner(segment, code, weights, self.hardware)

    def binder(self, executable: Executable) -> Binder:
        return partial(bind, executable)

    def export(self, code: GpuCode) -> GpuCode:
        return code

    def restore(self, _segment: Segment, code: GpuCode) -> GpuCode | None:
        return code if (code.target, code.triton) == (self.target, triton.__version__) else None

    def restore_weight(self, array: Array) -> Any:
        tensor = self.upload(array)
        release_pages(array)
        return tensor

    def memory_bytes(self) -> int:
        place = self.hardware.place
        return int(torch.cuda.mem_get_info(place)[1]) if place.type == "cuda" else usable_memory()

    def upload(self, array: Array) -> Any:
        if DType.of(array.dtype) not in tensors.TORCH_TYPES:
            return array.copy()
        with tensors.reporting_memory():
            return tensors.on_device(array, self.hardware.place)

    def download(self, tensor: Any) -> Array:
        if isinstance(tensor, torch.Tensor):
            return tensors.on_host(tensor, tensors.OUR_TYPES[tensor.dtype])
        array: Array = tensor
        return array

    def copy(self, tensor: Any) -> Any:
        with tensors.reporting_memory():
            return tensor.clone() if isinstance(tensor, torch.Tensor) else tensor.copy()

    def takes(self, x: Any, dtype: np.dtype[Any] | None, /, *, keep_strides: bool) -> bool:
        return (
            type(x) is torch.Tensor
            and x.dtype is _TORCH_TYPES.get(dtype)
            and x.device == self.hardware.place
            and x.layout is torch.strided
            and not (x.requires_grad or x.is_neg())
            and (keep_strides or (x.is_contiguous() and not x.data_ptr() % ALIGNMENT))
        )

    def adopt(self, foreign: Any, *, keep_strides: bool = False) -> tuple[Any, np.dtype[Any]]:
        try:
            tensor = foreign if isinstance(foreign, torch.Tensor) else torch.from_dlpack(foreign)
        except (BufferError, RuntimeError, TypeError) as error:
            raise InputError(f"cannot read a {type(foreign).__name__}: {error}") from None
        dtype = tensors.OUR_TYPES.get(tensor.dtype)
        if dtype is None or tensor.layout is not torch.strided:
            raise InputError(f"a {tensor.layout} tensor of {tensor.dtype} is not supported")
        if tensor.requires_grad or tensor.is_neg():
            tensor = tensor.detach().resolve_neg()
        if tensor.device == self.hardware.place:
            return tensor if keep_strides else self.memory.dense(tensor), dtype.numpy
        if not tensor.is_cpu:
            raise InputError(f"a tensor is on {tensor.device}, but the program is on {self.name}")
        return tensors.on_host(tensor.contiguous(), dtype), dtype.numpy
