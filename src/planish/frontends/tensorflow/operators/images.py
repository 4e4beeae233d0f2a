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
from planish.ops.builder import Tensor
from planish.ops.checks import (
    as_shape,
    choice,
    one_of,
    only_element,
    only_size,
    require_rank,
    same_shape,
)
from planish.ops.core import creation, indexing, special, views
from planish.ops.core.elementwise import cast
from planish.ops.nn import blocks, nms, resize
from planish.ops.nn.resize import Alignment, Scaling

_CUBIC_STEPS = 1024
"""TensorFlow looks the weights of a cubic filter up in a table with so many entries a pixel."""
_IS_NEAREST = {"bilinear": False, "nearest": True}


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


@operator("CropAndResize")
def crop_and_resize(
    x: Tensor,
    boxes: Tensor,
    items: Tensor,
    size: Tensor,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0,
) -> Tensor:
    require_rank(x, 4, 4)
    same_shape(x.graph, boxes.shape, [items.size, 4], "the shapes of boxes and of their indices")
    height, width = as_shape(x.graph, x.graph.sizes(size))
    x, is_nearest = cast(x, DType.float32), choice("method", method, _IS_NEAREST)

    def place(box: Dim, axis: int, i: Dim, count: Dim) -> expr.Expr:
        start, end, last = boxes[box, axis], boxes[box, axis + 2], x.shape[axis + 1] - 1
        spread = start * last + (end - start) * last / (count - 1) * i
        return expr.select(expr.less(1, count), spread, (start + end) * 0.5 * last)

    def element(box: Dim, i: Dim, j: Dim, channel: Dim) -> expr.Expr:
        point = place(box, 0, i, height), place(box, 1, j, width)
        pairs = zip(point, x.shape[1:3], strict=True)
        inside = expr.all_of([(at >= 0) & (at <= length - 1) for at, length in pairs])

        def blend(*pixel: expr.Expr) -> expr.Expr:
            if len(pixel) == len(point):
                whole = (expr.cast(at, DType.int64) for at in pixel)
                return indexing.checked_load(x, [items[box], *whole, channel], from_end=False)
            at = point[len(pixel)]
            if is_nearest:
                return blend(*pixel, special.round_half_away(at))
            below, above = (expr.apply(op, at) for op in (Op.floor, Op.ceil))
            first, second = blend(*pixel, below), blend(*pixel, above)
            return first + (second - first) * (at - below)

        value = expr.branch(inside, blend(), extrapolation_value)
        _, is_item = indexing.resolve([items[box]], x.shape[:1], from_end=False)
        return expr.check(is_item, value, expr.Fault.index_out_of_range)

    return x.graph.map((items.size, height, width, x.shape[3]), x.dtype, element)


@operator("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def non_max_suppression(
    boxes: Tensor, scores: Tensor, most: Tensor, overlap: Tensor, least_score: Tensor | None = None
) -> Tensor:
    kept = nms.non_max_suppression(
        views.unsqueeze(boxes, [0]),
        views.unsqueeze(scores, [0, 1]),
        only_size(most),
        only_element(overlap),
        None if least_score is None else only_element(least_score),
    )
    return cast(views.item_at(kept, 1, 2), DType.int32)


@operator("NonMaxSuppressionV4", outputs=("selected_indices", "valid_outputs"))
def counted_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    *thresholds: Tensor,
    pad_to_max_output_size: bool = False,
) -> tuple[Tensor, Tensor]:
    kept = non_max_suppression(boxes, scores, most, *thresholds)
    count = creation.full(kept.graph, (), DType.int32, kept.size)
    if pad_to_max_output_size:
        shape = as_shape(kept.graph, [only_size(most)])
        return kept.graph.map(shape, kept.dtype, lambda i: kept.padded([i])), count
    return kept, count


@operator("NonMaxSuppressionV5", outputs=("selected_indices", "selected_scores", "valid_outputs"))
def scored_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    overlap: Tensor,
    least_score: Tensor,
    sigma: Tensor,
    *,
    pad_to_max_output_size: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    one_of("soft_nms_sigma", sigma.graph.array(sigma).item(), 0)
    kept, count = counted_suppression(
        boxes, scores, most, overlap, least_score, pad_to_max_output_size=pad_to_max_output_size
    )

    def score(i: Dim) -> expr.Expr:
        return expr.branch(count[()] > i, indexing.checked_load(scores, [kept[i]]), 0)

    return kept, kept.graph.map(kept.shape, scores.dtype, score), count
