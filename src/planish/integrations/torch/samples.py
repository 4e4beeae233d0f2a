"""Notices that much of a weight has changed, by reading a few words of it on every call.

PyTorch's version counters miss writes through `.data`, fused optimisers and batch statistics.
The words of all the weights on a device are read by one gather, from one array that spans them.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from planish.frontends.torch.tensors import as_array, tensor_at
from planish.ir.dtypes import Array, DType
from planish.runtime.gpu import open_gpu

_WORD = 8
_FEWEST, _MOST = 8, 64
_BYTES_PER_SAMPLE = 1 << 17
"""A sample costs a cache miss, which is far below 1% of the time to read this much."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Samples:
    """Words of some tensors on one device. It may be used only while they lie where they did."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        words, masks = (np.concatenate(x) for x in zip(*map(_words_of, tensors), strict=True))
        first, device = int(words.min()), tensors[0].device
        span = tensor_at(first * _WORD, device, DType.int64, [int(words.max()) - first + 1])
        self._masks = masks
        self._gather = (_HostGather if span.is_cpu else _GpuGather)(span, words - first)
        self.start()
        self._words = self._gather.finish().tobytes()

    def start(self) -> None:
        """Begin to read the words."""
        self._gather.start()

    def are_same(self) -> bool:
        """Tell whether the words that `start` has read are as they were."""
        words = self._gather.finish()
        if self._words.startswith(words.data):  # It compares them without a copy.
            return True
        new, old = (np.frombuffer(each, np.uint8) for each in (words.data, self._words))
        return not (new != old)[self._masks].any()


def samples_of(weights: Sequence[Any]) -> list[Samples]:
    filled = [x for x in weights if x.numel()]
    return [Samples([x for x in filled if x.device == at]) for at in {x.device for x in filled}]


def _words_of(tensor: Any) -> tuple[Array, Array]:
    """Return the numbers of some words of memory, and which of their bytes are the tensor's."""
    size, start, strides = tensor.itemsize, tensor.data_ptr(), tensor.stride()
    count = min(max(tensor.nbytes // _BYTES_PER_SAMPLE, _FEWEST), _MOST)
    places, last = _layout_of(tuple(tensor.shape), strides, count)
    words = np.unique((start + places * size) // _WORD)
    addresses = (words[:, None] * _WORD + np.arange(_WORD)).ravel()
    return words, (start <= addresses) & (addresses < start + (last + 1) * size)


@cache
def _layout_of(shape: tuple[int, ...], strides: tuple[int, ...], count: int) -> tuple[Array, int]:
    """Return the offsets of elements that are spread over rows and columns, and of the last."""
    shape, strides = (1, *shape), (0, *strides)
    steps, total = np.arange(count), np.prod(shape)
    flat = np.append((steps + 0.5) * (total / count), total - 1).astype(np.int64)
    *rows, _ = np.unravel_index(flat, shape)
    columns = np.append((steps * _GOLDEN_RATIO % 1 * shape[-1]).astype(np.int64), shape[-1] - 1)
    index = (*rows, columns) if total > shape[-1] else np.unravel_index(flat, shape)
    offsets = np.dot(strides, index)
    return offsets[:-1], int(offsets[-1])


class _HostGather:
    def __init__(self, span: Any, offsets: Array) -> None:
        self._span, self._offsets = as_array(span), offsets

    def start(self) -> None:
        """There is nothing to wait for."""

    def finish(self) -> Array:
        return self._span.take(self._offsets)


class _GpuGather:
    """One kernel writes the words straight to pinned memory, ahead of the model's own kernels.

    So the host waits only for earlier work, and does so while the GPU has this call to run.
    """

    def __init__(self, span: Any, offsets: Array) -> None:
        self._span, self._offsets = span, torch.from_numpy(offsets).to(span.device)
        self._pinned = torch.empty(len(offsets), dtype=torch.int64, device="cpu", pin_memory=True)
        self._host: Array = self._pinned.numpy()
        with torch.inference_mode(False):
            self._mapped = tensor_at(
                self._pinned.data_ptr(), span.device, DType.int64, offsets.shape
            )
        hardware = open_gpu(span.get_device()).hardware
        gather = partial(torch.index_select, span, 0, self._offsets, out=self._mapped)
        gather()  # Its module cannot be loaded during a capture.
        self._timeline = hardware.timeline()
        self._replay = hardware.capture(gather, self._timeline)
        self._lock = threading.Lock()

    def start(self) -> None:
        with self._lock:
            self._timeline.follow([self._offsets])
            self._replay()

    def finish(self) -> Array:
        self._timeline.wait()
        return self._host
