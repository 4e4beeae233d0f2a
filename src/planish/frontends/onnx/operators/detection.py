"""Decoders of NonMaxSuppression, RoiAlign and MaxRoiPool."""

from __future__ import annotations

from collections.abc import Sequence

from planish.frontends.onnx.registry import Context, operator
from planish.ir import expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice, only_element, only_size, require_rank
from planish.ops.core import views
from planish.ops.nn import nms, roi


@operator("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    return nms.non_max_suppression(
        boxes,
        scores,
        0 if most is None else only_size(most),
        expr.const(0, boxes.dtype) if iou_threshold is None else only_element(iou_threshold),
        None if score_threshold is None else only_element(score_threshold),
        centered=choice("center_point_box", center_point_box, {0: False, 1: True}),
    )


@operator("RoiAlign", since=10)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Context,
) -> Tensor:
    alignments = {"half_pixel": True, "output_half_pixel": False, None: node.opset >= 16}
    return roi.roi_align(
        x,
        rois,
        batch_indices,
        (output_height, output_width),
        scale=spatial_scale,
        samples=sampling_ratio,
        aligned=choice("coordinate mode", coordinate_transformation_mode, alignments),
        op=choice("mode", mode, {"avg": Op.add, "max": Op.max}),
    )


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    require_rank(rois, 2, 2)
    items, corners = views.split(rois, 1, [1, 4])
    items = views.squeeze(items, [1])
    return roi.roi_max_pool(x, corners, items, pooled_shape, scale=spatial_scale)
