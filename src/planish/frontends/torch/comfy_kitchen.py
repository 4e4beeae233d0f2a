"""Reads the custom operators of comfy-kitchen, ComfyUI's library of kernels.

Left to PyTorch, they would cut a diffusion transformer at every block. The library also defines
each in plain PyTorch, and those definitions are traced instead.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_DEFINITIONS = "comfy_kitchen.backends.eager"
_SHAPED_LIKE_INPUTS = """
    adaln rms_adaln apply_rope apply_rope1 apply_rope_split_half apply_rope_split_half1
    rms_rope rms_rope1 rms_rope_split_half rms_rope_split_half1
"""


def definition_of(target: Any) -> Callable[..., Any] | None:
    """Return what may replace a call in Dynamo's graph, where it is free to work in place."""
    library, _, name = str(getattr(target, "overloadpacket", target)).partition(".")
    if library != "comfy_kitchen" or name not in _SHAPED_LIKE_INPUTS.split():
        return None
    define: Any = getattr(sys.modules.get(_DEFINITIONS), name, None)

    def laid_out(*arguments: Any, **keywords: Any) -> Any:
        """The rest of the graph was traced with results that have their inputs' strides."""
        results = define(*arguments, **keywords)
        if isinstance(results, torch.Tensor):
            return torch.empty_like(arguments[0]).copy_(results)
        return [torch.empty_like(x).copy_(y) for x, y in zip(arguments, results, strict=False)]

    return laid_out if define else None


def float8_decompositions() -> dict[Any, Callable[..., Any]]:
    """Quantised tensors call these as they are dispatched, where Dynamo does not see it."""
    types = getattr(sys.modules.get(f"{_DEFINITIONS}.quantization"), "DTYPE_CODE_TO_DTYPE", None)
    if types is None:
        return {}
    return {
        torch.ops.comfy_kitchen.quantize_fp8.default: partial(_quantize, types),
        torch.ops.comfy_kitchen.dequantize_fp8.default: partial(_dequantize, types),
    }


def _quantize(types: dict[int, Any], x: Any, scale: Any, code: int) -> Any:
    largest = torch.finfo(types[code]).max
    return (x * (1 / scale).to(x.dtype)).clamp(-largest, largest).to(types[code])


def _dequantize(types: dict[int, Any], x: Any, scale: Any, code: int) -> Any:
    return x.to(types[code]) * scale.to(types[code])
