"""Keeps copies of weights few: programs read PyTorch's own tensors, and share what they pack."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch

from planish.frontends.torch.region import TensorInput
from planish.frontends.torch.tensors import as_array, dtype_of, tensor_at
from planish.ir.dtypes import Array, DType
from planish.ir.graph import Segment
from planish.runtime.device import Device, Tensors

_GPU_ALIGNMENT = 16
_SAMPLES_IN_A_KEY = 16
_POOL: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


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


def pooled(tensor: Any) -> Any:
    """Return an equal array or tensor that another program holds, or else this one.

    Nothing may ever write to it. Dynamo makes several graphs of a model, such as for prefill and
    for decoding, and each would otherwise hold its own packed copy of every weight.
    """
    if not tensor.nbytes:
        return tensor
    words = _words_of(tensor)
    samples = words[:: -(-len(words) // _SAMPLES_IN_A_KEY)].tolist()
    key = type(tensor), words.device, tensor.dtype, tuple(tensor.shape), *samples
    known = _POOL.get(key)
    if known is None or not torch.equal(_words_of(known), words):
        known = _POOL[key] = tensor
    return known


def _words_of(tensor: Any) -> Any:
    if isinstance(tensor, np.ndarray):
        tensor = tensor_at(tensor.ctypes.data, "cpu", DType.uint8, [tensor.nbytes])
    return tensor.view(-1).view(torch.uint8).view(torch.uint8 if tensor.nbytes % 8 else torch.int64)


class SharingDevice:
    """A device that pools the weights it makes, and uploads none whose original it has."""

    def __init__(self, device: Device) -> None:
        self._device, self.name, self.adopt = device, device.name, device.adopt
        self._originals: dict[int, tuple[Any, Array]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def host_copy(self, weight: Any, original: Any) -> Array:
        """Return a weight as an array. `original` is what kernels may read in its place."""
        shared = as_array(weight) if weight.is_cpu else pooled(as_array(weight))
        array = shared.view()  # Equal weights have different originals.
        self._originals[id(array)] = original, shared
        weakref.finalize(array, self._originals.pop, id(array))
        return array

    def upload(self, array: Array) -> Any:
        original, _ = self._originals.get(id(array), (None, None))
        return pooled(self._device.upload(array)) if original is None else original

    def load(self, segment: Segment, code: Any, weights: Tensors) -> Any:
        runner = self._device.load(segment, code, weights)
        return (lambda *given: [*map(pooled, runner(*given))]) if segment.prepares else runner
