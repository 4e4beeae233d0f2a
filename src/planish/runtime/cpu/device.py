"""The CPU as a device."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.executable.cpu.code import CpuCode
from planish.executable.cpu.target import Target, host_target
from planish.executable.executable import Executable
from planish.ir.dtypes import Array
from planish.ir.graph import Segment
from planish.runtime.binding import Binder, bind
from planish.runtime.cpu.guards import NativeBinder
from planish.runtime.cpu.memory import Allocator, empty
from planish.runtime.cpu.segment import SegmentRunner
from planish.runtime.cpu.state import HostMemory
from planish.runtime.device import Memory, Runner, Tensors
from planish.system.cores import usable_cores, usable_memory


class CpuDevice:
    multiplies_narrow = False
    name = "cpu"
    memory: Memory = HostMemory()

    def __init__(self, threads: int | None = None, target: Target | None = None) -> None:
        self.threads = threads or usable_cores()
        self.target = target or host_target()
        self._allocator = Allocator()

    def load(self, segment: Segment, code: CpuCode, weights: Tensors) -> Runner:
        return SegmentRunner(segment, code, weights, self.threads, self._allocator)

    def binder(self, executable: Executable) -> Binder:
        code = executable.guard_code
        is_native = code is not None and code.image.target.runs_here
        return NativeBinder(executable, code) if is_native else partial(bind, executable)

    def export(self, code: CpuCode) -> CpuCode:
        return code._replace(sources=())

    def restore(self, segment: Segment, code: CpuCode) -> CpuCode | None:
        return code if code.image.target.runs_here else None

    def restore_weight(self, array: Array) -> Array:
        return array

    def memory_bytes(self) -> int:
        return usable_memory()

    def upload(self, array: Array) -> Array:
        copy = empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def download(self, tensor: Array) -> Array:
        return tensor

    def copy(self, tensor: Array) -> Array:
        return tensor.copy()

    def takes(self, _x: Any, _dtype: np.dtype[Any] | None, /, *, keep_strides: bool) -> bool:
        return False

    def adopt(self, foreign: Any, *, keep_strides: bool = False) -> tuple[Array, np.dtype[Any]]:
        try:
            # DLPack drops the flag by which PyTorch negates a tensor lazily.
            plain = foreign.resolve_neg() if hasattr(foreign, "resolve_neg") else foreign
            array = np.asarray(np.from_dlpack(plain), order=None if keep_strides else "C")
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"a tensor cannot be read on the CPU: {error}") from None
        return array, array.dtype
