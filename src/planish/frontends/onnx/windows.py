"""Decodes the kernel, stride, dilation and padding attributes of convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from planish.errors import ModelError
from planish.ir.dims import Dim
from planish.ops.builder import Tensor
from planish.ops.checks import one_of, require_rank, same_shape
from planish.ops.core.linear import Window


def per_axis(name: str, values: Sequence[int], count: int, default: int) -> Sequence[int]:
    if values and len(values) != count:
        raise ModelError(f"{name} must have {count} values, not {len(values)}")
    return values or [default] * count


def windows_of(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    kernel_shape: Sequence[Dim] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **unknown: object,
) -> list[Window]:
    """Return a window for each spatial axis of `x`; `weight`, if there is one, has their sizes."""
    if unknown:
        raise ModelError(f"unknown attributes {list(unknown)}")
    one_of("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    require_rank(x, 3)
    rank = x.rank - 2
    if weight is not None:
        taps = weight.shape[2:]
        same_shape(x.graph, kernel_shape or taps, taps, "kernel_shape and that of the weights")
        kernel_shape = taps
        if any(pads) and auto_pad not in ("NOTSET", ""):
            raise ModelError("pads and auto_pad cannot both be given")
    if len(kernel_shape) != rank or any(isinstance(n, int) and n < 1 for n in kernel_shape):
        raise ModelError(f"a kernel of {list(kernel_shape)} does not suit {list(x.shape)}")
    strides = per_axis("strides", strides, rank, 1)
    dilations = per_axis("dilations", dilations, rank, 1)
    windows = list(map(Window, kernel_shape, strides, dilations))
    if auto_pad.startswith("SAME"):
        pairs = zip(windows, x.shape[2:], strict=True)
        return [w.covering(size, odd_first=auto_pad == "SAME_LOWER") for w, size in pairs]
    pads = per_axis("pads", () if auto_pad == "VALID" else pads, 2 * rank, 0)
    if min(pads) < 0:
        raise ModelError(f"pads {list(pads)} cannot be negative")
    return [
        replace(window, before=pads[axis], after=pads[rank + axis], overhang=bool(ceil_mode))
        for axis, window in enumerate(windows)
    ]
