"""PyTorch's tensors: their types, their layouts, and their memory as NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from planish.errors import ModelError
from planish.ir.dtypes import Array, DType

_TORCH_TYPES: dict[DType, Any] = {
    dtype: getattr(torch, dtype.name)
    for dtype in DType
    if dtype is DType.bool or (dtype.bits >= 8 and dtype is not DType.string)
}
_OUR_TYPES = {theirs: ours for ours, theirs in _TORCH_TYPES.items()}


def dtype_of(dtype: Any) -> DType:
    if dtype not in _OUR_TYPES:
        raise ModelError(f"tensors of {dtype} are not supported")
    return _OUR_TYPES[dtype]


def check_tensor(tensor: Any) -> None:
    """Refuse a tensor whose memory does not simply hold its elements."""
    if tensor.dtype not in (torch.complex64, torch.complex128):
        dtype_of(tensor.dtype)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise ModelError("sparse, nested and lazily negated tensors are not supported")


def declared_size(size: Any) -> int | str:
    """Return a traced size as a number, or as a name that equal sizes share."""
    if isinstance(size, int):
        return size
    formula = size.node.expr
    return int(formula) if formula.is_number else str(formula)


def declared_shape(tensor: Any) -> list[int | str]:
    return getattr(tensor, "declared_shape", None) or [*map(declared_size, tensor.shape)]


def stand_in(
    dtype: Any, shape: Sequence[int | str], example: Sequence[int], order: Sequence[int] | None
) -> Any:
    """Return a tensor without data, of which this module says what it did of a traced one.

    `order` is the memory order of one that is dense, and None for any other.
    """
    if order is None:
        tensor = torch.empty([2, *example], dtype=dtype, device="meta")[1]
    else:
        tensor = torch.empty_permuted(example, order, dtype=dtype, device="meta")
    vars(tensor)["declared_shape"] = list(shape)
    return tensor


def traced_size(size: Any, unknown: int = 1 << 20) -> int:
    """Return what a size was when it was traced. Unlike `int`, this adds no guard."""
    hint = size if isinstance(size, int) else size.node.hint
    return unknown if hint is None else int(hint)


def memory_order(tensor: Any) -> list[int]:
    """Return the axes from outermost to innermost. One whose stride means nothing stays put."""
    strides = [*map(traced_size, tensor.stride())]
    moving = [a for a, n in enumerate(declared_shape(tensor)) if strides[a] and n != 1]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(ordered) if axis in moving else axis for axis in range(tensor.ndim)]


def is_dense(tensor: Any) -> bool:
    """Tell whether the elements fill the start of the tensor's storage, each in its own place."""
    step = 1
    for axis in reversed(memory_order(tensor)):
        size = traced_size(tensor.shape[axis])
        if size != 1 and traced_size(tensor.stride()[axis]) != step:
            return False
        step *= max(size, 1)
    return traced_size(tensor.storage_offset()) == 0


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def tensor_at(address: int, device: Any, dtype: DType, shape: Sequence[int]) -> Any:
    """Return a contiguous tensor over memory that it does not keep alive."""
    size = math.prod(shape) * dtype.itemsize
    memory = torch._C._construct_storage_from_data_pointer(address, torch.device(device), size)
    return torch.empty(0, dtype=_TORCH_TYPES[dtype], device=device).set_(memory, 0, tuple(shape))


class _Memory:
    """Unlike `Tensor.numpy`, this takes every type and leaves the storage resizable."""

    def __init__(self, tensor: Any, is_writable: bool) -> None:
        self.storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), not is_writable),
            "shape": tuple(tensor.shape),
            "typestr": f"u{tensor.itemsize}",
            "version": 3,
        }


def as_reals(tensor: Any) -> Any:
    """Return a tensor as it is, or a complex one with a last axis for its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_array(tensor: Any, *, writable: bool = False) -> Array:
    """Return a C-contiguous array, which shares the memory of a contiguous CPU tensor."""
    dtype = dtype_of(tensor.dtype).numpy
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    return np.asarray(_Memory(tensor.cpu().contiguous(), writable)).view(dtype)


def as_tensor(array: Array) -> Any:
    """Return a tensor that shares an array's memory."""
    dtype, bits = _types_for(array.dtype)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(array.view(bits)).view(dtype) if bits else torch.from_numpy(array)


@cache
def _types_for(dtype: np.dtype[Any]) -> tuple[Any, str | None]:
    """Return PyTorch's type, and for one of ml_dtypes an integer type that can stand in for it."""
    is_numpys_own = dtype.type.__module__ == "numpy"
    return _TORCH_TYPES[DType.of(dtype)], None if is_numpys_own else f"u{dtype.itemsize}"
