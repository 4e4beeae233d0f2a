"""A GPU's memory as `runtime/state.py` needs it: torch tensors, and blocks that are storages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from planish.executable.gpu.candidates import ALIGNMENT
from planish.runtime.gpu import tensors


@dataclass(frozen=True)
class GpuMemory:
    place: Any

    def holds(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor)

    def span(self, x: Any) -> tuple[int, int] | None:
        is_dense = isinstance(x, torch.Tensor) and x.is_contiguous()
        return (x.data_ptr(), x.nbytes) if is_dense else None

    def is_writable(self, x: Any) -> bool:
        return not x.data_ptr() % ALIGNMENT

    def dense(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return np.asarray(x, order="C") if isinstance(x, np.ndarray) else x
        return x if x.is_contiguous() and not x.data_ptr() % ALIGNMENT else self.copy(x)

    def copy(self, x: Any) -> Any:
        with tensors.reporting_memory():
            if isinstance(x, torch.Tensor):
                return x.clone(memory_format=torch.contiguous_format)
            return tensors.on_device(x, self.place)

    def reserve(self, count: int) -> Any:
        with tensors.reporting_memory():
            return torch.zeros(count, dtype=torch.uint8, device=self.place).untyped_storage()

    def block_of(self, x: Any) -> Any:
        storage = x.untyped_storage()
        return storage if hasattr(storage, "capacity") else None

    def viewed(self, block: Any, dtype: Any, shape: Sequence[int]) -> Any:
        return torch.empty(0, dtype=dtype, device=self.place).set_(block, 0, shape)
