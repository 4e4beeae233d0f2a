"""Resizing and rearranging images, and choosing among boxes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from planish.errors import ModelError
from planish.frontends.tensorflow.operators.layers import Layout
from planish.frontends.tensorflow.registry import family, operator
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.ops import blocks, indexing, resize, special, suppression, views
from planish.ops.builder import Tensor
from planish.ops.checks import only_element, only_size, require_rank, same_shape
from planish.ops.elementwise import cast
from planish.ops.resize import Alignment, Scaling

_CUBIC_STEPS = 1024
"""TensorFlow looks the weights of a cubic filter up in a table with so many entries a pixel."""


def _scalings(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> dict[int, Scaling]:
    require_rank(x, 4, 4)
    same_shape(x.graph, size.shape, [2], "the shape of the new size and [2]")
    if align_corners and half_pixel_centers:
        raise ModelError("align_corners and half_pixel_centers exclude each other")
    otherwise = Alignment.half_pixel if half_pixel_centers else Alignment.asymmetric
    alignment = Alignment.align_corners if align_corners else otherwise
    return {
        axis: replace(resize.to_size(x.graph, x.shape[axis], new), alignment=alignment)
        for axis, new in enumerate(x.graph.sizes(size), 1)
    }


@operator("ResizeBilinear")
def resize_bilinear(x: Tensor, size: Tensor, **alignment: bool) -> Tensor:
    scalings = _scalings(x, size, **alignment)
    return resize.interpolate(cast(x, DType.float32), scalings, resize.LINEAR)


@operator("ResizeBicubic")
def resize_bicubic(x: Tensor, size: Tensor, **alignment: bool) -> Tensor:
    scalings = _scalings(x, size, **alignment)
    is_centered = scalings[1].alignment is Alignment.half_pixel
    exact = resize.cubic(-0.5 if is_centered else -0.75)
    tabled = replace(
        exact, weight=lambda d: exact.weight(expr.apply(Op.rint, d * _CUBIC_STEPS) / _CUBIC_STEPS)
    )
    return resize.interpolate(cast(x, DType.float32), scalings, tabled, exclude_outside=is_centered)


@operator("ResizeNearestNeighbor")
def resize_nearest(x: Tensor, size: Tensor, **alignment: bool) -> Tensor:
    for axis, scaling in _scalings(x, size, **alignment).items():
        repeats = scaling.down == 1 and scaling.up in (1, 2, 4, 8, 16, 32)
        if repeats and scaling.alignment is not Alignment.align_corners:
            plain = replace(scaling, alignment=Alignment.asymmetric)
            x = resize.nearest(x, {axis: plain}, resize.Rounding.floor)
        else:
            x = indexing.gather(x, _nearest_pixels(x, scaling), axis)
    return x


def _nearest_pixels(x: Tensor, scaling: Scaling) -> Tensor:
    """TensorFlow finds them in float32, and its rounding errors decide the ties."""
    corners = int(scaling.alignment is Alignment.align_corners)
    scale = expr.as_expr(scaling.old - corners, DType.float32) / dims.maximum(
        scaling.new - corners, 1
    )

    def pixel(i: Dim) -> expr.Expr:
        at = (
            expr.as_expr(i, DType.float32) + 0.5 * (scaling.alignment is Alignment.half_pixel)
        ) * scale
        whole = expr.cast(special.round_half_away(at) if corners else at, DType.int64)
        return expr.minimum(whole, scaling.old - 1)

    return x.graph.map([scaling.new], DType.int64, pixel)


@family({"DepthToSpace": views.depth_to_space, "SpaceToDepth": views.space_to_depth})
def rearrange_depth(
    build: Callable[..., Tensor], x: Tensor, *, block_size: int, data_format: str = "NHWC"
) -> Tensor:
    layout = Layout.named(data_format)
    return layout.leave(build(layout.enter(x), block_size, depth_first=True))


@operator("ExtractImagePatches")
def extract_patches(
    x: Tensor, *, ksizes: Sequence[int], strides: Sequence[int], rates: Sequence[int], padding: str
) -> Tensor:
    layout = Layout(-1)
    taps = layout.spatial("ksizes", ksizes, x.rank)
    windows = layout.windows(x.shape[1:-1], taps, strides=strides, padding=padding, dilations=rates)
    return blocks.patches(x, windows)


@operator("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def non_max_suppression(
    boxes: Tensor, scores: Tensor, most: Tensor, overlap: Tensor, least_score: Tensor | None = None
) -> Tensor:
    kept = suppression.non_max_suppression(
        views.unsqueeze(boxes, [0]),
        views.unsqueeze(scores, [0, 1]),
        only_size(most),
        only_element(overlap),
        None if least_score is None else only_element(least_score),
    )
    return cast(views.item_at(kept, 1, 2), DType.int32)
