"""Decoders of the com.microsoft operators that ONNX Runtime's quantisers write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from planish.errors import ModelError
from planish.frontends.onnx.operators.microsoft_fused import (
    add_given,
    embed_layer_norm,
    in_layout,
    microsoft,
)
from planish.frontends.onnx.operators.pooling import average_pool, global_average_pool
from planish.frontends.onnx.operators.quantization import matmul_integer, quantized_conv
from planish.frontends.onnx.operators.recurrent import lstm
from planish.ir import expr
from planish.ir.dims import with_item
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Fault
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, choice, one_of, require_rank
from planish.ops.core import elementwise, linear, reduction, views
from planish.ops.core.elementwise import broadcast_to, pointwise
from planish.ops.core.indexing import gather
from planish.ops.core.views import reshape, transpose
from planish.ops.nn import activations
from planish.ops.quant import packed
from planish.ops.quant.integer_matmul import requantize, rescale
from planish.ops.quant.quantization import dequantize, quantize, quantize_dynamically, to_steps

# Float operators between a dequantisation and a quantisation


def _unary(
    function: Callable[..., Tensor],
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    return quantize(function(dequantize(x, x_scale, x_zero), **attributes), scale, zero, x.dtype)


def _binary(
    op: Op,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    result = elementwise.apply(op, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return quantize(result, scale, zero, a.dtype)


def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return activations.activate(activations.leaky_relu, x, alpha=alpha)


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    return reduction.softmax(x, [axis] if opset >= 13 else range(axis_of(axis, x.rank), x.rank))


def _mean(x: Tensor, *, axes: Sequence[int], keepdims: int) -> Tensor:
    return reduction.mean(x, axes, keep=bool(keepdims))


def _pool(
    function: Callable[..., Tensor], x: Tensor, *, channels_last: int = 0, **window: Any
) -> Tensor:
    return in_layout(channels_last, partial(function, **window), x)


_UNARY: dict[str, Callable[..., Tensor]] = {
    "QLinearAveragePool": partial(_pool, average_pool),
    "QLinearGlobalAveragePool": partial(_pool, global_average_pool),
    "QLinearLeakyRelu": _leaky_relu,
    "QLinearReduceMean": _mean,
    "QLinearSigmoid": partial(activations.activate, activations.sigmoid),
    "QLinearSoftmax": _softmax,
}
for _name, _function in _UNARY.items():
    microsoft(_name)(partial(_unary, _function))
microsoft("QLinearAdd")(partial(_binary, Op.add))
microsoft("QLinearMul")(partial(_binary, Op.mul))


@microsoft("QLinearConcat")
def concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if not triples or len(triples) % 3:
        raise ModelError("each part needs a scale and a zero point")
    parts = [dequantize(*triples[first : first + 3]) for first in range(0, len(triples), 3)]
    return views.concat([quantize(part, scale, zero, zero.dtype) for part in parts], axis)


@microsoft("QLinearWhere")
def where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    sides = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)
    return quantize(elementwise.where(condition, *sides), scale, zero, a.dtype)


@microsoft("QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Tensor, segment_ids: Tensor | None, *others: Any, epsilon: float = 1e-12
) -> list[Tensor]:
    """Five tables come first, then the mask, then the tables' scales and their zero points."""
    codes, mask, scales, zeros = others[:5], others[5], others[6:11], others[11:]
    tables = [x and dequantize(x, *rest) for x, *rest in zip(codes, scales, zeros, strict=True)]
    words, positions, segments, scale, shift = tables
    inputs = ids, segment_ids, words, positions, segments, scale, shift, mask
    return embed_layer_norm(*inputs, epsilon=epsilon)[:2]


@microsoft("DynamicQuantizeLSTM")
def quantized_lstm(x: Tensor, *others: Any, **plain: Any) -> list[Tensor]:
    """The activations stay floats, which is nearer the model than quantising them at each step."""
    weight, recurrence, *optional, weight_scale, weight_zero, scale, zero = others

    def decoded(codes: Tensor, step: Tensor, offset: Tensor) -> Tensor:
        step, offset = (reshape(each, (codes.shape[0], 1, -1)) for each in (step, offset))
        steps = to_steps(codes, offset, step.dtype)
        return transpose(elementwise.apply(Op.mul, steps, step), [0, 2, 1])

    weights = decoded(weight, weight_scale, weight_zero), decoded(recurrence, scale, zero)
    return lstm(x, *weights, *optional, **plain)


# Integer matmuls and convolutions


@microsoft("QLinearConv")
def conv(x: Tensor, *others: Tensor, channels_last: int = 0, **plain: Any) -> Tensor:
    return in_layout(channels_last, lambda image: quantized_conv(image, *others, **plain), x)


@microsoft("QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = (transpose(x, [1, 0] if swap else [0, 1]) for x, swap in ((a, transA), (b, transB)))
    sums = add_given(matmul_integer(a, b, a_zero, b_zero), bias)
    scales = [pointwise(lambda step: step * alpha, a_scale), b_scale]
    if scale is None or zero is None:
        return rescale(sums, *scales)
    return requantize(sums, scales, scale, zero)


@microsoft("MatMulIntegerToFloat")
def matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero)
    return add_given(rescale(sums, a_scale, b_scale, dtype=a_scale.dtype), bias)


@microsoft("DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, a_scale, a_zero = quantize_dynamically(a)
    return matmul_to_float(codes, b, a_scale, b_scale, a_zero, b_zero, bias)


# Weights of a few bits


def _by_group(parameter: Tensor, groups: Tensor) -> Tensor:
    """Like `gather`, but the groups are checked by themselves, so that the result is a view."""
    graph, (columns, count) = parameter.graph, parameter.shape

    def checked(group: Expr) -> Expr:
        ok = expr.in_range([group], [count])
        return expr.check(ok, expr.select(ok, group, 0), Fault.index_out_of_range)

    safe = pointwise(checked, groups)
    return graph.map(
        (columns, groups.size),
        parameter.dtype,
        lambda column, k: parameter[column, expr.computed(safe[k], count)],
    )


@microsoft("MatMulNBits")
def matmul_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    one_of("weight_prepacked", weight_prepacked, 0)
    if min(K, N, block_size) < 1:
        raise ModelError("K, N and block_size must be positive")
    blocks = -(-K // block_size)
    codes = packed.unpack(reshape(b, (N, blocks * block_size * bits // 8)), bits, K)
    scales = reshape(scales, (N, blocks))
    if zeros is None:
        zeros = a.graph.constant(1 << bits - 1, DType.uint8)
    elif zeros.dtype is DType.uint8:
        zeros = packed.unpack(reshape(zeros, (N, -1)), bits, blocks)
    else:
        zeros = reshape(zeros, (N, blocks))
    if groups is not None:
        groups, block_size = views.strided(reshape(groups, [-1]), {0: (0, K, 1)}), 1
        scales, zeros = (_by_group(x, groups) if x.rank else x for x in (scales, zeros))
    weight = dequantize(codes, scales, zeros, axis=1, block_size=block_size)
    # Level 4 permits int8 activations. The 16-bit ones of levels 2 and 3 would gain nothing.
    y = linear.matmul(a, transpose(weight, [1, 0]), may_round=accuracy_level == 4)
    return add_given(y, bias)


@microsoft("MatMulBnb4")
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    peaks: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    levels = choice("quant_type", quant_type, {0: packed.FLOAT4, 1: packed.NORMAL_FLOAT4})
    codes = packed.unpack(reshape(b, [-1]), 4, N * K, high_first=True)
    values = packed.look_up(levels, codes)
    weight = reshape(dequantize(values, peaks, axis=0, block_size=block_size), (N, K))
    return linear.matmul(a, transpose(weight, [1, 0]) if transB else weight)


@microsoft("GatherBlockQuantized")
def gather_blocks(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    require_rank(scales, data.rank, data.rank)
    graph = data.graph
    along, across = axis_of(gather_axis, data.rank), axis_of(quantize_axis, data.rank)
    block_size = block_size or graph.static(data.shape[across])

    def rows(table: Tensor) -> Tensor:
        return gather(table, indices, along, or_zero=True)

    def decoded(codes: Tensor, steps: Tensor, zero: Tensor | None, axis: int) -> Tensor:
        if codes.dtype is DType.uint8:
            codes = packed.unpack(codes, bits)
            middle = graph.constant(1 << bits - 1, DType.uint8)
            zero = middle if zero is None else packed.unpack(zero, bits, steps.shape[-1])
        steps = broadcast_to(steps, with_item(codes.shape, axis, steps.shape[axis]))
        return dequantize(codes, steps, zero, axis=axis, block_size=block_size)

    if along in (across, data.rank - 1):
        return rows(decoded(data, scales, zeros, across))
    # Rows are taken first, so that the table is never dequantised whole.
    scales = broadcast_to(scales, with_item(scales.shape, along, data.shape[along]))
    moved = across + (indices.rank - 1) * (across > along)
    return decoded(rows(data), rows(scales), zeros and rows(zeros), moved)
