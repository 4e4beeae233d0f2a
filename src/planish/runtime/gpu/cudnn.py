"""Launches cuDNN's convolution and attention through PyTorch.

Each raises RuntimeError for what the library cannot do.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention

from planish.executable.gpu.libraries import Attention, Convolution
from planish.runtime.gpu.tensors import deliver, has_strides, viewed


def convolve(call: Convolution, tensors: list[Any]) -> None:
    layout = torch.channels_last if len(call.strides) == 2 else torch.channels_last_3d

    def channels_last(view: Any) -> Any:
        """PyTorch tells the layout from the strides, even from those of axes of one element."""
        tensor = viewed(view, tensors)
        strides = torch.empty(view.shape, device="meta", memory_format=layout).stride()
        if not has_strides(tensor, strides):
            raise RuntimeError("an operand is not dense with its channels last")
        return tensor.as_strided(view.shape, strides)

    image, filters, out = map(channels_last, (call.image, call.filters, call.out))
    window = call.padding, call.strides, call.dilations, call.groups
    options = {"benchmark": False, "deterministic": True, "allow_tf32": False}
    torch.ops.aten.cudnn_convolution.out(image, filters, *window, **options, out=out)


class AttentionStep:
    """It is checked once, for a call must not fail if PyTorch's switches have changed since."""

    def __init__(self, call: Attention) -> None:
        self._call, self._is_checked = call, False

    def __call__(self, tensors: list[Any]) -> None:
        call = self._call
        q, k, v = (viewed(view, tensors) for view in (call.query, call.key, call.value))
        if not self._is_checked:
            strides = [n for x in (q, k, v) for n in x.stride()[:-1]]
            if any(x.data_ptr() % 16 for x in (q, k, v)) or any(n % 8 or not n for n in strides):
                raise RuntimeError("an operand is broadcast, or is not aligned")
            shares_heads = k.size(1) < q.size(1)
            if not can_use_cudnn_attention(SDPAParams(q, k, v, None, 0, call.causal, shares_heads)):
                raise RuntimeError("PyTorch does not trust cuDNN with this attention")
            self._is_checked = True
        result, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, False, is_causal=call.causal, scale=call.scale
        )
        deliver(result, call.out, tensors)
