"""Lets programs read weights where PyTorch keeps them, without keeping that memory alive."""

from __future__ import annotations

import weakref
from typing import Any

from planish.frontends.torch.region import TensorInput
from planish.frontends.torch.tensors import dtype_of, tensor_at
from planish.ir.dtypes import Array
from planish.runtime.device import Device

_GPU_ALIGNMENT = 16


def lent(port: TensorInput, weight: Any, place: Any) -> Any:
    """Return a tensor at the weight's address, or None if kernels cannot read it there."""
    if not port.admits(weight) or weight.is_conj():
        return None
    x = port.feed(weight)
    is_aligned = x.is_cpu or x.data_ptr() % _GPU_ALIGNMENT == 0
    if not (x.device == place and x.is_contiguous() and x.data_ptr() and is_aligned):
        return None
    storage = x.untyped_storage()  # All of it, for an allocator knows only where that starts.
    count, start = storage.nbytes() // x.itemsize, x.storage_offset()
    whole = tensor_at(storage.data_ptr(), x.device, dtype_of(x.dtype), [count])
    return whole[start : start + x.numel()].view(x.shape)


class LendingDevice:
    """A device that does not upload an array whose original it already has."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._originals: dict[int, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def note(self, array: Array, original: Any) -> None:
        self._originals[id(array)] = original
        weakref.finalize(array, self._originals.pop, id(array))

    def upload(self, array: Array) -> Any:
        original = self._originals.get(id(array))
        return self._device.upload(array) if original is None else original
