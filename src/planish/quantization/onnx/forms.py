"""Builds the standard ONNX nodes that replace a layer in each low-precision form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from planish.frontends.onnx.tensors import element_type_of
from planish.ir.dtypes import Array, DType
from planish.quantization.onnx import rounding
from planish.quantization.onnx.draft import Nodes, attribute_of
from planish.quantization.onnx.layers import Layer
from planish.quantization.onnx.smoothing import Smoothing

Grid = tuple[Array, Array]
"""The scale and the zero point of an activation."""

_LARGEST_BIAS = 2**30
"""In steps. It leaves half of an int32 for the matmul's sums."""
_LEAST_STEP = np.array(1e-36, np.float32)
"""That of a row of zeros. Its reciprocal is finite."""


def _type_of(array: Array) -> int:
    return element_type_of(DType.of(array.dtype))


def _scaled_weight(layer: Layer, smoothing: Smoothing | None) -> Array:
    if smoothing is None:
        return layer.weight
    factor = np.expand_dims(smoothing.factor, layer.channel_axis)
    scaled: Array = np.multiply(layer.weight, factor, dtype=np.float32)
    return scaled


def _smoothed(nodes: Nodes, x: str, smoothing: Smoothing | None, dtype: np.dtype[Any]) -> str:
    if smoothing is None:
        return x
    x = nodes.add("Sub", x, smoothing.shift.astype(dtype)) if smoothing.shift.any() else x
    return nodes.add("Mul", x, (1 / smoothing.factor).astype(dtype))


def _unshifted(
    nodes: Nodes, y: str, weight: Array, smoothing: Smoothing | None, dtype: np.dtype[Any]
) -> str:
    """Add back what the shift took out, which the unrounded weights give exactly."""
    if smoothing is None or not (shifted := np.flatnonzero(smoothing.shift)).size:
        return y
    shift = smoothing.shift[shifted].astype(dtype).astype(np.float64)
    return nodes.add("Add", y, (shift @ weight[shifted].astype(np.float64)).astype(dtype))


def table(nodes: Nodes, layer: Layer, smoothing: Smoothing | None = None) -> None:
    """An embedding in int8, with a scale for each row. Only the rows that are read are decoded."""
    codes, scale = rounding.per_channel(
        _scaled_weight(layer, smoothing), 0, DType.int8, layer.dtype
    )
    rows = nodes.add("Cast", nodes.repeat(layer.node, codes), to=_type_of(scale))
    rows = nodes.add("Mul", rows, nodes.add("Gather", scale[:, None], layer.node.input[1]))
    _smoothed(nodes, rows, smoothing, layer.dtype)


def _stored(nodes: Nodes, layer: Layer, codes: Array, axis: int) -> str | Array:
    """Weights that are shared, with an embedding or another layer, are stored once."""
    if layer.is_tied and axis:
        return nodes.add("Transpose", codes.T, perm=[1, 0])
    if layer.repeats and codes.dtype == np.int8:
        # ONNX Runtime's exact mode fails unless each layer has an int8 tensor of its own. It gets
        # one from a slice that takes everything, and is spelled like no other.
        return nodes.add("Slice", codes, np.array([0]), np.array([len(codes) + layer.repeats]))
    return codes


def _decoded(nodes: Nodes, layer: Layer, *operands: str | Array, **attributes: int) -> str:
    """ONNX Runtime fails on a DequantizeLinear whose weights are not in its own graph."""
    names = (x if isinstance(x, str) else nodes.constant(x, layer.scope) for x in operands)
    return nodes.add("DequantizeLinear", *names, **attributes)


def _dequantized(
    nodes: Nodes, layer: Layer, dtype: DType, least_scale: Array | float = 0
) -> tuple[str, Array]:
    axis = layer.channel_axis
    codes, scale = rounding.per_channel(layer.weight, axis, dtype, layer.dtype, least_scale)
    return _decoded_channels(nodes, layer, codes, scale, axis), scale


def _decoded_channels(nodes: Nodes, layer: Layer, codes: Array, scale: Array, axis: int) -> str:
    # ONNX Runtime's exact mode fails on an int8 zero point that is left out or shared.
    zero = [nodes.constant(np.zeros(len(scale), np.int8), layer)] * (codes.dtype == np.int8)
    if not (layer.is_matmul and codes.ndim > 2):
        stored = _stored(nodes, layer, codes, axis)
        return _decoded(nodes, layer, stored, scale, *zero, axis=axis)
    # ONNX Runtime would fuse a stack of matrices into a matmul that fails on a scale per column.
    stored = _stored(nodes, layer, codes.reshape(-1, len(scale)), 1)
    matrix = _decoded(nodes, layer, stored, scale, *zero, axis=1)
    return nodes.add("Reshape", matrix, np.array(codes.shape))


def weights_only(nodes: Nodes, layer: Layer, dtype: DType) -> None:
    nodes.repeat(layer.node, *layer.inputs, _dequantized(nodes, layer, dtype)[0])


def smoothed_weights(nodes: Nodes, layer: Layer, smoothing: Smoothing) -> None:
    """Int8 weights times float activations, whose outliers would magnify the weights' rounding."""
    x, weight = _operands(nodes, layer)
    decoded = _decoded_channels(nodes, layer, *_int8_columns(layer, smoothing), 1)
    x = _smoothed(nodes, x, smoothing, layer.dtype)
    y = nodes.add("MatMul", x, decoded, name=layer.node.name)
    _finish(nodes, layer, _unshifted(nodes, y, weight, smoothing, layer.dtype))


def _int8_columns(layer: Layer, smoothing: Smoothing | None) -> tuple[Array, Array]:
    weight = np.moveaxis(_scaled_weight(layer, smoothing), layer.channel_axis, 1)
    return rounding.per_channel(weight, 1, DType.int8, layer.dtype)


def calibrated(nodes: Nodes, layer: Layer, dtype: DType, grids: Mapping[str, Grid]) -> None:
    """Quantise and dequantise around the layer: engines fuse the pairs into their kernels."""

    def rounded(x: str, grid: Grid) -> str:
        if dtype.is_integer:
            return nodes.add("DequantizeLinear", nodes.add("QuantizeLinear", x, *grid), *grid)
        # Given a float8 zero point, ONNX Runtime would drop a Relu that comes before.
        codes = nodes.add("QuantizeLinear", x, grid[0], output_dtype=element_type_of(dtype))
        return nodes.add("DequantizeLinear", codes, grid[0])

    inputs = [rounded(x, grids[x]) for x in layer.inputs]
    if layer.has_weight:
        step, bias = grids[layer.inputs[0]][0], layer.bias
        has_codes = (
            dtype.is_integer and step.dtype == np.float32 and layer.operator != "ConvTranspose"
        )
        if bias is not None and has_codes:
            weight, scale = _dequantized(nodes, layer, dtype, np.abs(bias) / step / _LARGEST_BIAS)
            scale = rounding.storable(scale * step, bias.dtype)
            codes = np.rint(bias / scale.astype(np.float64)).astype(np.int32)
            inputs += [weight, _decoded(nodes, layer, codes, scale, axis=0)]
        else:
            inputs.append(_dequantized(nodes, layer, dtype)[0])
    result = nodes.repeat(layer.node, *inputs)
    if layer.clamp:
        result = nodes.repeat(layer.clamp, result)
    if layer.gives_codes:
        rounded(result, grids[layer.output])


def dynamic(nodes: Nodes, layer: Layer, smoothing: Smoothing | None) -> None:
    """An integer matmul that finds a range for each row of its input, on each call."""
    x, weight = _operands(nodes, layer)
    codes, scale = _int8_columns(layer, smoothing)
    wide = np.dtype(np.float32)
    x = x if layer.dtype == wide else nodes.add("Cast", x, to=TensorProto.FLOAT)
    x, step, zero = _quantized_rows(nodes, _smoothed(nodes, x, smoothing, wide))
    sums = nodes.add("MatMulInteger", x, _stored(nodes, layer, codes, 1), name=layer.node.name)
    # MatMulInteger may take a zero point for each row, but ONNX Runtime's does not.
    excess = nodes.add("Mul", zero, codes.sum(0, np.int64).astype(wide))
    y = nodes.add("Sub", nodes.add("Cast", sums, to=TensorProto.FLOAT), excess)
    y = nodes.add("Mul", nodes.add("Mul", y, scale.astype(wide)), step)
    y = _unshifted(nodes, y, weight, smoothing, wide)
    _finish(nodes, layer, y if layer.dtype == wide else nodes.add("Cast", y, to=_type_of(weight)))


def _quantized_rows(nodes: Nodes, x: str) -> tuple[str, str, str]:
    """Return uint8 values, and each row's scale and zero point, both as floats."""
    none, one, share = (np.array(number, np.float32) for number in (0, 1, 1 / 255))
    low = nodes.add("Mul", nodes.add("Min", nodes.reduce_rows("ReduceMin", x), none), share)
    high = nodes.add("Mul", nodes.add("Max", nodes.reduce_rows("ReduceMax", x), none), share)
    step = nodes.add("Max", nodes.add("Sub", high, low), _LEAST_STEP)
    zero = nodes.add("Round", nodes.add("Mul", nodes.add("Div", low, step), -255 * one))
    steps = nodes.add("Add", nodes.add("Mul", x, nodes.add("Reciprocal", step)), zero)
    return nodes.add("QuantizeLinear", steps, one, np.zeros((), np.uint8)), step, zero


def blocked(nodes: Nodes, layer: Layer, dtype: DType, size: int, energy: Array | None) -> None:
    x, weight = _operands(nodes, layer)
    operands = rounding.in_blocks(weight, size, dtype, energy)
    decoded = _decoded(nodes, layer, *operands, axis=weight.ndim - 2, block_size=size)
    _finish(nodes, layer, nodes.add("MatMul", x, decoded, name=layer.node.name))


def _operands(nodes: Nodes, layer: Layer) -> tuple[str, Array]:
    """Return a layer's operands as a MatMul's, which engines have low-precision kernels for."""
    x = layer.inputs[0]
    x = nodes.add("Transpose", x, perm=[1, 0]) if layer.is_transposed else x
    return x, np.moveaxis(layer.weight, layer.channel_axis, -1)


def _finish(nodes: Nodes, layer: Layer, y: str) -> None:
    """Add what a Gemm does after its matmul."""

    def scaled(x: str, factor: str) -> str:
        by = attribute_of(layer.node, factor, 1)
        return x if by == 1 else nodes.add("Mul", x, np.asarray(by, layer.weight.dtype))

    y = scaled(y, "alpha")
    if any(layer.node.input[2:]) and attribute_of(layer.node, "beta", 1):
        nodes.add("Add", y, scaled(layer.node.input[2], "beta"))


def half(nodes: Nodes, layer: Layer, is_computed_wide: bool) -> None:
    """Float16 weights. Whatever lies between the layers keeps its type."""
    wide, weight = _type_of(layer.weight), layer.weight.astype(np.float16)
    weight_name = _stored(nodes, layer, weight, layer.channel_axis)
    if is_computed_wide:
        nodes.repeat(layer.node, *layer.inputs, nodes.add("Cast", weight_name, to=wide))
        return
    inputs: list[str | Array] = [nodes.add("Cast", x, to=TensorProto.FLOAT16) for x in layer.inputs]
    inputs.append(weight_name)
    if layer.bias is not None:
        inputs.append(layer.bias.astype(np.float16))
    elif any(layer.node.input[2:]):
        inputs.append(nodes.add("Cast", layer.node.input[2], to=TensorProto.FLOAT16))
    nodes.add("Cast", nodes.repeat(layer.node, *inputs), to=wide)


def scaled_half(nodes: Nodes, layer: Layer, peak: float) -> None:
    """A float16 matmul that cannot overflow: each row is scaled to `peak`, and its sums back."""
    x, weight = _operands(nodes, layer)
    unit = nodes.reduce_rows("ReduceMax", nodes.add("Abs", x))
    unit = nodes.add("Mul", unit, np.array(1 / peak, layer.dtype))
    unit = nodes.add("Max", unit, _LEAST_STEP.astype(layer.dtype))
    x = nodes.add("Cast", nodes.add("Div", x, unit), to=TensorProto.FLOAT16)
    stored = _stored(nodes, layer, weight.astype(np.float16), 1)
    y = nodes.add("Cast", nodes.add("MatMul", x, stored, name=layer.node.name), to=_type_of(weight))
    _finish(nodes, layer, nodes.add("Mul", y, unit))
