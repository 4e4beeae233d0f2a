"""Replaces the functions that PyTorch traces differently from how eager mode runs them.

PyTorch takes these apart before any decoder could see them. Dynamo's graph holds them as Python
functions, and an exported program as ATen operators.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from planish.frontends.torch.comfy_kitchen import definition_of

aten = torch.ops.aten

_RESIZES = {
    aten.upsample_nearest2d.vec: ("nearest", False),
    aten.upsample_nearest3d.vec: ("nearest", False),
    aten._upsample_nearest_exact2d.vec: ("nearest-exact", False),
    aten.upsample_linear1d.vec: ("linear", False),
    aten.upsample_bilinear2d.vec: ("bilinear", False),
    aten.upsample_trilinear3d.vec: ("trilinear", False),
    aten.upsample_bicubic2d.vec: ("bicubic", False),
    aten._upsample_bilinear2d_aa.vec: ("bilinear", True),
    aten._upsample_bicubic2d_aa.vec: ("bicubic", True),
}
_EXACT_SCALES = (1, 2, 4, 8)
_SMALL_IMAGE = 128
"""Up to this sum of height and width, the CPU resizes an image with its channels-last kernel."""


def correct_calls(module: Any) -> None:
    """Change a graph of Dynamo's in place."""
    replacements = {functional.interpolate: interpolate, functional.one_hot: one_hot}
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            calls = [node for node in each.graph.nodes if node.op == "call_function"]
            new = {n: replacements.get(n.target) or definition_of(n.target) for n in calls}
            if any(new.values()):
                for node in calls:
                    node.target = new[node] or node.target
                each.recompile()


def corrected_decompositions(table: dict[Any, Any]) -> dict[Any, Callable[..., Any]]:
    """Return a table of decompositions for an exported program."""
    resizes = {op: partial(_resize, table[op], *_RESIZES[op]) for op in _RESIZES if op in table}
    return table | resizes | {aten.one_hot.default: one_hot}


def one_hot(tensor: Any, num_classes: Any = -1) -> Any:
    """The look-up refuses a class that is out of range, where PyTorch's tracing gives zeros."""
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = tensor.max().item() + 1
    classes = torch.arange(num_classes, device=tensor.device)
    return (torch.embedding(classes[:, None], tensor) == classes).long()


def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    if scale_factor is not None and not recompute_scale_factor:
        is_each = isinstance(scale_factor, list | tuple)
        scales = scale_factor if is_each else [scale_factor] * (input.ndim - 2)
        scale_factor = _scales_used(input, scales, mode, antialias)
    settings = mode, align_corners, recompute_scale_factor, antialias
    resized = functional.interpolate(input, size, scale_factor, *settings)
    return _as_repeats(resized, input, scale_factor, mode)


def _resize(spell: Callable[..., Any], mode: str, antialias: bool, x: Any, *rest: Any) -> Any:
    *settings, scales = rest
    scales = scales and _scales_used(x, scales, mode, antialias)
    return _as_repeats(spell(x, *settings, scales), x, scales, mode)


def _as_repeats(resized: Any, x: Any, scales: Any, mode: str) -> Any:
    """PyTorch gathers at indices that it works out in floats, which no pass could see through.

    With a power of two those are exact, so each pixel is only repeated.
    """
    if not (mode.startswith("nearest") and isinstance(scales, list | tuple)):
        return resized
    if not all(isinstance(scale, int | float) and scale in _EXACT_SCALES for scale in scales):
        return resized
    for axis, scale in enumerate(scales, 2):
        x = x.repeat_interleave(int(scale), axis)
    return torch.empty_like(resized).copy_(x)


def _scales_used(x: Any, scales: Sequence[Any], mode: str, antialias: bool) -> Sequence[Any]:
    """Some of eager mode's kernels ignore a scale that leaves a size as it is, or doubles it."""
    if not all(isinstance(scale, int | float | torch.SymFloat) for scale in scales):
        return scales
    scales, sizes = [*map(float, scales)], x.shape[2:]

    def rounded(*factors: int) -> list[float]:
        return [*map(partial(_rounded, factors), scales, sizes)]

    is_nearest = mode.startswith("nearest")
    if not x.is_cpu:
        if is_nearest or antialias or mode == "area":
            return rounded(1) if is_nearest and x.ndim == 4 else scales
        return rounded(1) if set(rounded(1)) == {1} else scales
    if mode == "nearest" and rounded(1, 2) != scales and _takes_channels_last_kernel(x, scales):
        return rounded(1, 2)
    return rounded(1) if antialias or mode.endswith("linear") else scales


def _rounded(factors: Sequence[int], scale: float, size: Any) -> float:
    """Return the scale's whole part, if that is among `factors` and gives the same size."""
    whole = math.floor(scale)
    if whole not in factors or whole == scale:
        return scale
    guess = int(1 / (scale - whole))
    sizes = range(max(guess - 1, 1), guess + 2)
    first_to_differ = next((n for n in sizes if int(n * scale) > n * whole), guess)
    return float(whole) if first_to_differ > 2 and _holds(size < first_to_differ) else scale


def _takes_channels_last_kernel(x: Any, scales: Sequence[float]) -> bool:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    if layout and x.is_contiguous(memory_format=layout) and _holds(x.shape[1] > 3):
        return True
    sizes = [torch.sym_int(size * scale) for size, scale in zip(x.shape[2:], scales, strict=True)]
    return x.ndim == 4 and _holds(sizes[0] + sizes[1] <= _SMALL_IMAGE)


def _holds(condition: Any) -> bool:
    """Decide a condition on sizes. Dynamo guards it, and an exported program asserts it."""
    if isinstance(condition, bool):
        return condition
    sides = torch.sym_not(condition), condition
    holds = bool(condition)
    aten._assert_scalar(sides[holds], "interpolate takes another path at this size than it traced")
    return holds
