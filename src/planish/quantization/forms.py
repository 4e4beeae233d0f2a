"""The standard nodes that stand for a layer in each low precision."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from planish.frontends.onnx.tensors import element_type_of
from planish.ir.dtypes import Array, DType
from planish.quantization import rounding
from planish.quantization.draft import Nodes, attribute_of
from planish.quantization.layers import Layer

Grid = tuple[Array, Array]
"""The scale and the zero point of an activation."""

_LARGEST_BIAS = 2**30
"""In steps. It leaves half of an int32 for the products."""


def _type_of(array: Array) -> int:
    return element_type_of(DType.of(array.dtype))


def table(nodes: Nodes, layer: Layer, least_scale: Array | float = 0) -> None:
    """An embedding in int8, with a scale for each row. Only the rows that are read are decoded."""
    codes, scale = rounding.per_channel(layer.weight, 0, DType.int8, least_scale)
    rows = nodes.add("Cast", nodes.repeat(layer.node, codes), to=_type_of(scale))
    nodes.add("Mul", rows, nodes.add("Gather", scale[:, None], layer.node.input[1]))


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
    codes, scale = rounding.per_channel(layer.weight, axis, dtype, least_scale)
    # ONNX Runtime's exact mode fails on an int8 zero point that is left out or shared.
    zero = [nodes.constant(np.zeros(len(scale), np.int8), layer)] if dtype.is_integer else []
    if not (layer.is_product and codes.ndim > 2):
        stored = _stored(nodes, layer, codes, axis)
        return _decoded(nodes, layer, stored, scale, *zero, axis=axis), scale
    # ONNX Runtime would fuse a stack of matrices into a product that fails on a scale per column.
    stored = _stored(nodes, layer, codes.reshape(-1, len(scale)), 1)
    matrix = _decoded(nodes, layer, stored, scale, *zero, axis=1)
    return nodes.add("Reshape", matrix, np.array(codes.shape)), scale


def weights_only(nodes: Nodes, layer: Layer, dtype: DType, least_scale: Array | float = 0) -> None:
    nodes.repeat(layer.node, *layer.inputs, _dequantized(nodes, layer, dtype, least_scale)[0])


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


def dynamic(nodes: Nodes, layer: Layer) -> None:
    x, weight = _operands(nodes, layer)
    codes, scale = rounding.per_channel(weight, 1, DType.int8)
    is_narrow = weight.dtype != np.float32
    x = nodes.add("Cast", x, to=TensorProto.FLOAT) if is_narrow else x
    x, step, offset = nodes.add_with_outputs(3, "DynamicQuantizeLinear", x)
    stored = _stored(nodes, layer, codes, 1)
    sums = nodes.add("MatMulInteger", x, stored, offset, name=layer.node.name)
    steps = nodes.add("Mul", step, scale.astype(np.float32))
    result = nodes.add("Mul", nodes.add("Cast", sums, to=TensorProto.FLOAT), steps)
    _finish(nodes, layer, nodes.add("Cast", result, to=_type_of(weight)) if is_narrow else result)


def blocked(nodes: Nodes, layer: Layer, dtype: DType, size: int, energy: Array | None) -> None:
    x, weight = _operands(nodes, layer)
    codes, scale, zero = rounding.in_blocks(weight, size, dtype, energy)
    zeros = [zero] * dtype.is_integer
    decoded = _decoded(nodes, layer, codes, scale, *zeros, axis=weight.ndim - 2, block_size=size)
    _finish(nodes, layer, nodes.add("MatMul", x, decoded, name=layer.node.name))


def _operands(nodes: Nodes, layer: Layer) -> tuple[str, Array]:
    """Those of a MatMul, which is the product that engines have low-precision kernels for."""
    x = layer.inputs[0]
    x = nodes.add("Transpose", x, perm=[1, 0]) if attribute_of(layer.node, "transA", 0) else x
    return x, np.moveaxis(layer.weight, layer.channel_axis, -1)


def _finish(nodes: Nodes, layer: Layer, product: str) -> None:
    """What a Gemm does after its product."""

    def scaled(x: str, factor: str) -> str:
        by = attribute_of(layer.node, factor, 1)
        return x if by == 1 else nodes.add("Mul", x, np.asarray(by, layer.weight.dtype))

    product = scaled(product, "alpha")
    if any(layer.node.input[2:]) and attribute_of(layer.node, "beta", 1):
        nodes.add("Add", product, scaled(layer.node.input[2], "beta"))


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
