"""Decoders of Resize and Upsample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from planish.errors import ModelError
from planish.frontends.onnx.registry import operator
from planish.ir import dims, expr
from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import axes_of, choice, float_dtype, one_of, same_shape
from planish.ops.core.elementwise import pointwise
from planish.ops.nn import resize
from planish.ops.nn.resize import Alignment, Rounding, Scaling

_CROP = "tf_crop_and_resize"


@operator("Resize", since=11)
def resize_(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    axes = axes_of(axes or range(x.rank), x.rank)
    if sizes is not None and sizes.size != 0:
        if scales is not None:
            x.graph.require(expr.equal(scales.size, 0), "scales and sizes cannot both be given")
        scalings = _to_sizes(x, axes, sizes, keep_aspect_ratio_policy)
    elif scales is not None:
        scalings = _by_scales(x, axes, scales)
    else:
        raise ModelError("one of scales and sizes must be given")
    alignments = {**Alignment.__members__, _CROP: None}
    if alignment := choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, alignments
    ):
        scalings = {axis: replace(each, alignment=alignment) for axis, each in scalings.items()}
    else:
        scalings = _cropped(scalings, roi)
    kernels = {"nearest": None, "linear": resize.LINEAR, "cubic": resize.cubic(cubic_coeff_a)}
    if kernel := choice("mode", mode, kernels):
        result = resize.interpolate(
            x, scalings, kernel, antialias=bool(antialias), exclude_outside=bool(exclude_outside)
        )
    else:
        rounding = choice("nearest_mode", nearest_mode, Rounding.__members__)
        result = resize.nearest(x, scalings, rounding)
    return result if alignment else resize.extrapolate(result, scalings, extrapolation_value)


def _to_sizes(x: Tensor, axes: Sequence[int], sizes: Tensor, policy: str) -> dict[int, Scaling]:
    graph = x.graph
    same_shape(graph, sizes.shape, [len(axes)], "the numbers of sizes and of axes")
    pairs = zip(axes, graph.sizes(sizes), strict=True)
    scalings = {axis: resize.to_size(graph, x.shape[axis], size) for axis, size in pairs}
    policies = {"stretch": None, "not_larger": Op.min, "not_smaller": Op.max}
    op = choice("keep_aspect_ratio_policy", policy, policies)
    return scalings if op is None else resize.keeping_aspect(graph, scalings, op)


def _by_scales(x: Tensor, axes: Sequence[int], scales: Tensor) -> dict[int, Scaling]:
    graph = x.graph
    float_dtype(scales)
    same_shape(graph, scales.shape, [len(axes)], "the numbers of scales and of axes")
    if scales.elements is None:  # Which axes are scaled at all decides the structure.
        scales = graph.constant(graph.array(scales))
    return {axis: resize.by_scale(graph, x.shape[axis], scales[k]) for k, axis in enumerate(axes)}


def _cropped(scalings: dict[int, Scaling], roi: Tensor | None) -> dict[int, Scaling]:
    if roi is None:
        raise ModelError(f"{_CROP} needs a roi")
    count = len(scalings)
    same_shape(roi.graph, roi.shape, [2 * count], "the shape of roi and twice the number of axes")
    fixed = pointwise(
        lambda a: expr.cast(a * resize.FIXED_POINT_ONE, DType.int64), roi, dtype=DType.int64
    )
    edges = roi.graph.sizes(fixed)
    return {
        axis: replace(each, crop=(edges[k], edges[count + k]))
        for k, (axis, each) in enumerate(scalings.items())
    }


@operator("Resize", since=10)
@operator("Upsample", since=9)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    one_of("mode", mode, "nearest", "linear", "bilinear")
    scalings = {
        axis: replace(each, alignment=Alignment.asymmetric)
        for axis, each in _by_scales(x, range(x.rank), scales).items()
    }
    if mode != "nearest":
        return resize.interpolate(x, scalings, resize.LINEAR)
    # These opsets do not say how to round. ONNX Runtime rounds up along an axis that shrinks.
    shrinking = {axis: s for axis, s in scalings.items() if dims.at_most(s.up + 1, s.down)}
    growing = {axis: s for axis, s in scalings.items() if axis not in shrinking}
    return resize.nearest(resize.nearest(x, shrinking, Rounding.ceil), growing, Rounding.floor)


@operator("Upsample")
def upsample_by_attribute(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return upsample(x, x.graph.constant(scales, DType.float32), mode=mode)
