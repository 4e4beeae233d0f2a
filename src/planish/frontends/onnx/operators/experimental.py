"""Decoders of the experimental operators that ONNX dropped after opset 9."""

from __future__ import annotations

from collections.abc import Sequence

from planish.frontends.onnx.named_activations import named_activation
from planish.frontends.onnx.operators.views import slice_
from planish.frontends.onnx.registry import operator
from planish.ir import expr
from planish.ops.builder import Tensor
from planish.ops.checks import require_rank
from planish.ops.core import linear, views
from planish.ops.nn import activations

operator("DynamicSlice")(slice_)


@operator("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return activations.activate(lambda a: a * alpha + beta, x)


@operator("Scale")
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return activations.activate(lambda a: a * scale, x)


@operator("ImageScaler")
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Tensor:
    offsets = x.graph.constant(bias, x.dtype) if bias else None
    return linear.add_bias(scaled(x, scale=scale), offsets)


@operator("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return activations.activate(named_activation("ScaledTanh", iter([alpha]), iter([beta])), x)


@operator("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return activations.activate(lambda a: activations.softplus(a * beta) * alpha, x)


@operator("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`scale`, if given, is the height and the width to keep."""
    require_rank(x, 4, 4)
    (left, top, right, bottom), (rows, columns) = border, x.shape[2:]
    height, width = scale or (rows - top - bottom, columns - left - right)
    bounds = [top, height, top + height, left, width, left + width]
    fits = expr.in_range(bounds, [rows + 1] * 3 + [columns + 1] * 3)
    x.graph.require(fits, "cannot crop {} to {} from {}", x.shape, (height, width), (top, left))
    return views.strided(x, {2: (top, height, 1), 3: (left, width, 1)})
