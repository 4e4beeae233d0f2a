"""Decoders of Pad, CenterCropPad, Tile and Trilu."""

from __future__ import annotations

from collections.abc import Sequence

from planish.errors import ModelError
from planish.frontends.onnx.registry import operator
from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Operand
from planish.ops.builder import Tensor
from planish.ops.checks import axes_of, one_of, only_element, same_shape
from planish.ops.core import padding
from planish.ops.core.padding import Border


def _pad(x: Tensor, axes: Sequence[int], pads: Sequence[Dim], mode: str, fill: Operand) -> Tensor:
    if len(pads) != 2 * len(axes):
        raise ModelError(f"{len(pads)} pads for {len(axes)} axes")
    ends = {axis: (pads[k], pads[len(axes) + k]) for k, axis in enumerate(axes_of(axes, x.rank))}
    one_of("mode", mode, "constant", "edge", "reflect", "wrap")
    return padding.pad(x, ends, Border[mode], fill)


@operator("Pad")
def pad_by_attributes(
    x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return _pad(x, range(x.rank), pads, mode, value)


@operator("Pad", since=11)
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    named = range(x.rank) if axes is None else x.graph.ints(axes)
    fill = 0 if value is None or value.size == 0 else only_element(value)
    return _pad(x, named, x.graph.sizes(pads), mode, fill)


@operator("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    axes = axes_of(axes or range(x.rank), x.rank)
    same_shape(x.graph, shape.shape, [len(axes)], "the numbers of sizes and of axes")
    return padding.center_crop_or_pad(x, dict(zip(axes, x.graph.sizes(shape), strict=True)))


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return padding.tile(x, x.graph.sizes(repeats))


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal = expr.position(0) if k is None else expr.cast(only_element(k), DType.int64)
    return padding.triangle(x, diagonal, upper=bool(upper))
