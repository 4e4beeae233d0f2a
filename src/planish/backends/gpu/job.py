"""What a schedule is given: a kernel, and the GPU to generate it for."""

from __future__ import annotations

from dataclasses import dataclass

from planish.backends.kernel import Kernel
from planish.executable.gpu.target import Target
from planish.ir.dtypes import DType


@dataclass(frozen=True)
class KernelJob:
    """With `wide`, the kernel's index arithmetic takes 64 bits."""

    kernel: Kernel
    target: Target
    wide: bool

    @property
    def index_type(self) -> DType:
        return DType.int64 if self.wide else DType.int32
