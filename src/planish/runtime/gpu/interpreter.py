"""Kernels in Triton's interpreter, on CPU tensors, for testing where there is no GPU.

The interpreter has no libdevice, and reduces one element at a time, so both get stand-ins. So do
cuBLASLt and cuDNN.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from planish.executable.gpu.candidates import TritonSource
from planish.executable.gpu.libraries import Attention, Convolution, LibraryCall, Matmul, View
from planish.ir import scalar
from planish.ir.dtypes import Array
from planish.ir.scalar import Op
from planish.runtime.gpu.tensors import TORCH_TYPES, deliver, viewed

_one_at_a_time = threading.Lock()


def _lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*tiles: Any) -> Any:
        dtype, arrays = tiles[0].dtype, [tile.handle.data for tile in tiles]
        result = np.array(function(*arrays), arrays[0].dtype, ndmin=1)
        is_tile = result.ndim == 2
        kind = tl.block_type(dtype, list(result.shape)) if is_tile else dtype
        return tl.tensor(TensorHandle(result, dtype), kind)

    return call


def _reduce(op: Op, x: Array) -> Any:
    return scalar.NUMPY_FUNCTIONS[op].reduce(x, axis=1, keepdims=True)


def _scan(op: Op, x: Array) -> Any:
    return scalar.NUMPY_FUNCTIONS[op].accumulate(x, axis=1)


_COMBINERS = (Op.add, Op.mul, Op.min, Op.max)
_MODULES = {
    "tl": tl,
    "libdevice": SimpleNamespace(
        **{op.name: _lifted(partial(scalar.compute, op)) for op in Op},
        fmod=_lifted(np.fmod),
        nearbyint=_lifted(np.rint),
    ),
    "lanes": SimpleNamespace(
        **{f"reduce_{op}": _lifted(partial(_reduce, op)) for op in _COMBINERS},
        **{f"scan_{op}": _lifted(partial(_scan, op)) for op in _COMBINERS},
        highest=_lifted(np.max),
        lowest=_lifted(np.min),
    ),
}


class Interpreted:
    def __init__(self, source: TritonSource) -> None:
        self._types = [TORCH_TYPES[dtype] for dtype in source.pointers]
        self._function = InterpretedFunction(source.function(_MODULES))

    def __call__(self, programs: int, tensors: Sequence[Any], sizes: Sequence[Any]) -> None:
        pointers = [
            tensor.view(-1).view(dtype) if tensor.numel() else torch.empty(1, dtype=dtype)
            for tensor, dtype in zip(tensors, self._types, strict=True)
        ]
        with _one_at_a_time, np.errstate(all="ignore"):
            self._function[(programs,)](*pointers, *sizes)


def imitate(call: LibraryCall, tensors: list[Any]) -> None:
    x = {k: viewed(v, tensors).float() for k, v in vars(call).items() if isinstance(v, View)}
    functions = torch.nn.functional
    match call:
        case Matmul():
            y = x["left"] @ x["right"] * call.scale
            y = y * x["row_scales"][:, None] * x["column_scales"] if call.row_scales else y
            y = y + x.get("bias", 0) + x.get("addend", 0)
            y = functions.gelu(y, approximate="tanh") if call.gelu else y
        case Convolution():
            window = call.strides, call.padding, call.dilations, call.groups
            y = getattr(functions, f"conv{len(call.strides)}d")(
                x["image"], x["filters"], None, *window
            )
        case Attention():
            y = functions.scaled_dot_product_attention(
                x["query"],
                x["key"],
                x["value"],
                None,
                0,
                call.causal,
                scale=call.scale,
                enable_gqa=True,
            )
    deliver(torch.empty_like(viewed(call.out, tensors)).copy_(y), call.out, tensors)
