"""Tensors on the GPU, which are PyTorch's. One of a type that PyTorch lacks is held as bytes."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from planish.errors import ExecutionError
from planish.ir.dtypes import Array, DType

# PyTorch names types narrower than a byte, but cannot copy them.
TORCH_TYPES: dict[DType, Any] = {
    dtype: getattr(torch, dtype.name)
    for dtype in DType
    if dtype is DType.bool or (dtype.bits >= 8 and dtype is not DType.string)
}
OUR_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}


ON_HOST = np.ndarray, np.generic
_MOST_BYTES_STAGED = 1 << 16


def out_of_memory(error: Exception) -> ExecutionError:
    return ExecutionError(f"out of GPU memory: {str(error).splitlines()[0]}")


@contextlib.contextmanager
def reporting_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise out_of_memory(error) from None


def empty(dtype: DType, shape: Sequence[int], place: Any) -> Any:
    return torch.empty(shape, dtype=TORCH_TYPES.get(dtype, torch.uint8), device=place)


def carve(arena: Any, offset: int, dtype: DType, shape: Sequence[int]) -> Any:
    """Return a part of an arena of bytes as a tensor."""
    part = arena[offset : offset + int(np.prod(shape)) * dtype.itemsize]
    return part.view(TORCH_TYPES.get(dtype, torch.uint8)).view(shape)


def fill(tensor: Any, source: Array) -> None:
    """Copy a C-contiguous array into a tensor of the same size."""
    if source.size:
        # The driver stages a small copy from pageable memory, so that need not wait for the stream.
        is_small = source.nbytes <= _MOST_BYTES_STAGED
        # As bytes, for PyTorch knows neither ml_dtypes nor read-only arrays.
        memory = bytearray(source.tobytes()) if is_small else _in_place(source)
        data = torch.frombuffer(memory, dtype=torch.uint8)
        tensor.view(-1).view(torch.uint8).copy_(data, non_blocking=is_small)


def _in_place(source: Array) -> Any:
    return (ctypes.c_char * source.nbytes).from_address(source.ctypes.data)


def on_device(tensor: Any, place: Any) -> Any:
    """Return a tensor as it is, and a copy of a NumPy array."""
    if not isinstance(tensor, ON_HOST):
        return tensor
    array = np.asarray(tensor, order="C")
    result = empty(DType.of(array.dtype), array.shape, place)
    fill(result, array)
    return result


def on_host(tensor: Any, dtype: DType) -> Array:
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype.numpy)
    raw: Array = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).cpu().numpy()
    return raw.view(dtype.numpy).reshape(tuple(tensor.shape))


def viewed(view: Any, buffers: Sequence[Any]) -> Any:
    """Return a `View` of known sizes as a tensor. Axes of one element count as outermost."""
    whole = buffers[view.slot].view(-1).view(TORCH_TYPES[view.dtype])
    axes = [*zip(view.shape, view.strides, strict=True)]
    reach = max(size * stride for size, stride in axes)
    strides = [stride if size > 1 else reach for size, stride in axes]
    return whole.as_strided(view.shape, strides, whole.storage_offset() + view.start)


def has_strides(tensor: Any, strides: Sequence[int]) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(a == b for size, a, b in axes if size > 1)


def deliver(result: Any, view: Any, buffers: list[Any]) -> None:
    """Put a tensor that a library has allocated in the place of its buffer, or else copy it."""
    buffer = buffers[view.slot]
    if has_strides(result, view.strides) and result.nbytes == buffer.nbytes:
        flat = result.as_strided([result.numel()], [1])
        buffers[view.slot] = flat.view(buffer.dtype).view(buffer.shape)
    else:
        viewed(view, buffers).copy_(result)
