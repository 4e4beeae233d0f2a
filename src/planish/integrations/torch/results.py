"""Gives a program's result the device, the type and the strides that PyTorch traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from planish.frontends.torch.tensors import (
    as_tensor,
    declared_size,
    inverse,
    is_dense,
    memory_order,
)


def restorer(traced: Any) -> Callable[[Any], Any]:
    """Return a function of an array or a tensor, whose axes are in memory order."""
    device, is_complex, arrange = traced.device, traced.is_complex(), _arranger(traced)

    def restore(stored: Any) -> Any:
        x = as_tensor(stored) if isinstance(stored, np.ndarray) else stored
        x = x if x.device == device else x.to(device)
        return arrange(torch.view_as_complex(x) if is_complex else x)

    return restore


def is_as_stored(traced: Any, device: Any) -> bool:
    """Tell whether a tensor that a program has made on this device needs no restoring."""
    return traced.device == device and not traced.is_complex() and _arranger(traced) is _unchanged


def _unchanged(stored: Any) -> Any:
    return stored


def _arranger(traced: Any) -> Callable[[Any], Any]:
    order = inverse(memory_order(traced))
    shape, strides = (tuple(map(declared_size, each)) for each in (traced.shape, traced.stride()))
    offset = declared_size(traced.storage_offset())
    if not all(isinstance(n, int) for n in (*shape, *strides, offset)):
        return lambda stored: stored.permute(order).detach()
    if not is_dense(traced) and traced.numel():
        capacity = declared_size(traced.untyped_storage().nbytes()) // traced.itemsize
        return lambda stored: (
            stored.new_zeros(capacity)
            .as_strided_(shape, strides, offset)
            .copy_(stored.permute(order))
        )
    if order == sorted(order) and strides == torch.empty(shape, device="meta").stride():
        return _unchanged
    # In place, so that the result is no view, and may be changed in place by autograd's rules.
    return lambda stored: stored.as_strided_(shape, strides)
