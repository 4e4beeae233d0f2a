"""Spells out matmuls with int4 and int8 weights in PyTorch's packed layouts.

The int4 layouts depend on the machine, so they are settled when a graph is traced, and a saved
program does not depend on where it is loaded.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

aten = torch.ops.aten


@cache
def packed_matmuls() -> dict[Any, Callable[..., Any]]:
    return {
        aten._weight_int8pack_mm.default: _int8_matmul,
        aten._weight_int4pack_mm_for_cpu.default: _int4_matmul_on_cpu,
        aten._weight_int4pack_mm.default: _int4_matmul_on_gpu,
    }


def _int8_matmul(x: Any, codes: Any, scales: Any) -> Any:
    return x @ (codes.float() * scales.float()[:, None]).to(x.dtype).t()


def _int4_matmul(x: Any, codes: Any, group: int, scales_and_offsets: Any) -> Any:
    """`codes` is [outputs, inputs], and `scales_and_offsets` is [groups, outputs, 2]."""
    scales, offsets = scales_and_offsets.float().permute(2, 1, 0)[..., None]
    weights = (codes.unflatten(1, (-1, group)).float() - 8) * scales + offsets
    return x @ weights.flatten(1).to(x.dtype).t()


def _fields(words: Any, count: int) -> Any:
    """Return the 4-bit fields of each word along a new last axis, the lowest first."""
    shifts = torch.arange(0, 4 * count, 4, device=words.device).to(words.dtype)
    return (words[..., None] >> shifts) & 15


def _int4_matmul_on_cpu(x: Any, packed: Any, *quantization: Any) -> Any:
    """Outputs come in blocks, each stored input by input.

    With x86 vectors, a byte of a whole block pairs its two halves. Any other pairs neighbours.
    """
    outputs, inputs = packed.shape[0], x.shape[1]
    vectors = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability())
    block = vectors or 32
    whole, parts = outputs // block * block, []
    if whole:
        fields = _fields(packed[:whole].reshape(-1, inputs, block // 2), 2)
        parts.append(fields.permute((0, 3, 2, 1) if vectors else (0, 2, 3, 1)).reshape(-1, inputs))
    if whole < outputs:
        parts.append(_fields(packed[whole:].reshape(inputs, -1), 2).flatten(1).t())
    return _int4_matmul(x, torch.cat(parts), *quantization)


def _int4_matmul_on_gpu(x: Any, packed: Any, *quantization: Any) -> Any:
    """Each word holds what one lane of a warp gives to two tensor-core tiles of 8 by 16."""
    if torch.version.hip or not x.is_cuda:
        return NotImplemented
    tiles, spans, _, words = packed.shape
    # By tile, span, output, the lane's place among four, word, odd input, and octet of inputs.
    fields = _fields(packed, 8).reshape(tiles, spans, 8, 4, words, 2, 4)
    codes = fields.permute(0, 2, 1, 4, 6, 3, 5).reshape(8 * tiles, -1)
    return _int4_matmul(x, codes, *quantization)
