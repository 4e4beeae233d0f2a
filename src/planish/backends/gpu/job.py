"""What a schedule is given: a kernel, and the GPU to generate it for."""

from __future__ import annotations

from dataclasses import dataclass

from planish.backends.kernel import Kernel
from planish.executable.gpu.target import Target
from planish.ir.dims import Dim, Symbol
from planish.ir.dtypes import DType
from planish.ir.terms import variables_of


@dataclass(frozen=True)
class KernelJob:
    """With `wide`, the kernel's index arithmetic takes 64 bits."""

    kernel: Kernel
    target: Target
    wide: bool
    lengths: tuple[Symbol, ...] = ()
    """The sizes that it must read on the device, in their order there."""
    varying_extents: tuple[Dim, ...] = ()
    """Of the whole kernel's loops, those that depend on them."""

    def varies(self, dim: Dim) -> bool:
        return not variables_of(dim).isdisjoint(self.lengths)

    @property
    def index_type(self) -> DType:
        return DType.int64 if self.wide else DType.int32
