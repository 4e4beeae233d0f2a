"""The GPU as the runtime sees it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from planish.backends.backend import Backend
from planish.backends.gpu import tensors
from planish.backends.gpu.choices import Choices
from planish.backends.gpu.hardware import Hardware
from planish.backends.gpu.lowering import lowered
from planish.backends.gpu.lowering.slices import SlicedLaunch
from planish.backends.gpu.pipeline import pipeline
from planish.backends.gpu.runner import GpuCode
from planish.errors import InputError
from planish.executable.executable import Code, Executable
from planish.ir.dtypes import Array, DType
from planish.ir.graph import Segment
from planish.numerics.precision import Precision
from planish.rewrite.driver import Pipeline
from planish.runtime.binding import Binder, bind
from planish.runtime.device import Runner, Tensors
from planish.system.disk import release_pages

_Exported = tuple[str, Sequence[SlicedLaunch], dict[str, bytes]]


class GpuBackend(Backend):
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware

    def pipeline(self, precision: Precision | None = None) -> Pipeline:
        return pipeline(precision)

    def compile(self, segments: Sequence[Segment]) -> Sequence[Code]:
        groups = [*map(lowered, segments)]
        choices = Choices((x.kernel for group in groups for x in group), self.hardware, {})
        return [
            GpuCode(segment, group, choices, self.hardware)
            for segment, group in zip(segments, groups, strict=True)
        ]


class GpuDevice:
    multiplies_narrow = True

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.name = f"cuda:{hardware.place.index or 0}"

    def load(self, segment: Segment, code: GpuCode, weights: Tensors) -> Runner:
        return code.bind(weights)

    def binder(self, executable: Executable) -> Binder:
        return partial(bind, executable)

    def export(self, code: Code) -> _Exported:
        assert isinstance(code, GpuCode)
        entries = code.choices.entries({launch.kernel for launch in code.launches})
        return repr(self.hardware.target), code.launches, entries

    def restore(self, segment: Segment, exported: _Exported) -> Code | None:
        """Under another release of Triton, no entry is found, and the kernels are compiled."""
        target, group, entries = exported
        if target != repr(self.hardware.target):
            return None
        choices = Choices((launch.kernel for launch in group), self.hardware, entries)
        return GpuCode(segment, group, choices, self.hardware)

    def restore_weight(self, array: Array) -> Any:
        tensor = self.upload(array)
        release_pages(array)
        return tensor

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

    def adopt(self, foreign: Any) -> tuple[Any, np.dtype[Any]]:
        try:
            tensor = foreign if isinstance(foreign, torch.Tensor) else torch.from_dlpack(foreign)
        except (BufferError, RuntimeError, TypeError) as error:
            raise InputError(f"cannot read a {type(foreign).__name__}: {error}") from None
        dtype = tensors.OUR_TYPES.get(tensor.dtype)
        if dtype is None or tensor.layout is not torch.strided:
            raise InputError(f"a {tensor.layout} tensor of {tensor.dtype} is not supported")
        if tensor.requires_grad or tensor.is_neg():
            tensor = tensor.detach().resolve_neg()
        if not tensor.is_contiguous() or tensor.data_ptr() % tensors.ALIGNMENT:
            with tensors.reporting_memory():
                tensor = tensor.clone(memory_format=torch.contiguous_format)
        if tensor.device == self.hardware.place:
            return tensor, dtype.numpy
        if not tensor.is_cpu:
            raise InputError(f"a tensor is on {tensor.device}, but the program is on {self.name}")
        return tensors.on_host(tensor, dtype), dtype.numpy
