import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from support.arrays import codes, noise
from support.one_node import OneNode

from planish import PlanishError
from planish.ops.quant import gguf

f32 = np.float32


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "block"),
    [
        (ml_dtypes.int2, (3, 7), 1, 4),
        (ml_dtypes.uint2, (5, 3), 0, 16),
        (ml_dtypes.int4, (2, 9, 3), -2, 2),
        (ml_dtypes.uint4, (7,), 0, 7),
        (np.int16, (3, 5), 1, 1),
    ],
)
def test_blocks_may_be_short_or_ragged(dtype, shape, axis, block):
    blocks = list(shape)
    blocks[axis] = -(-shape[axis] // block)
    scale = (2.0 ** (codes(np.uint8, *blocks) % 3 - 2.0)).astype(f32)
    zero = (codes(np.uint8, *blocks, seed=1) % 2).astype(dtype)
    x = np.round(noise(*shape) * 16) / 8
    steps, offsets = (np.take(p, np.arange(shape[axis]) // block, axis) for p in (scale, zero))
    limits = ml_dtypes.iinfo(dtype)
    want = np.clip(np.rint(x / steps) + offsets.astype(f32), limits.min, limits.max)
    settings = {"axis": axis, "block_size": block, "opset": 25, "free": [0]}

    [got] = OneNode("QuantizeLinear", x, scale, zero, **settings).run()
    assert got.dtype == dtype
    np.testing.assert_array_equal(got.astype(f32), want)
    [back] = OneNode("DequantizeLinear", got, scale, zero, **settings).run()
    np.testing.assert_array_equal(back, (want - offsets.astype(f32)) * steps)


def test_ties_round_before_the_zero_point_is_added_and_extremes_saturate():
    x = f32([0.5, 1.5, 2.5, -0.5, 3e9, -3e9, np.inf, -np.inf])
    [got] = OneNode("QuantizeLinear", x, f32(1), np.int8(3)).run()
    assert got.tolist() == [3, 5, 5, 3, 127, -128, 127, -128]


@pytest.mark.parametrize(("saturate", "large"), [(1, 448), (0, np.nan)])
@pytest.mark.parametrize("operator", ["Cast", "QuantizeLinear"])
def test_float8_saturates_on_request(operator, saturate, large):
    x, to = f32([17, 19, 460, 470, np.inf, np.nan]), TensorProto.FLOAT8E4M3FN
    inputs, target = (
        ([x], {"to": to}) if operator == "Cast" else ([x, f32(1)], {"output_dtype": to})
    )
    [got] = OneNode(operator, *inputs, saturate=saturate, **target).run()
    np.testing.assert_array_equal(got.astype(f32), [16, 20, 448, large, large, np.nan])


@pytest.mark.parametrize(
    ("mode", "saturate", "want"),
    [
        ("up", 1, [2**-127, 2**-126, 2, 2, 4, 2**127, 2**127, np.nan]),
        ("down", 1, [2**-127, 2**-127, 1, 1, 4, 2**127, 2**127, np.nan]),
        ("nearest", 0, [np.nan, 2**-127, 1, 2, 4, np.nan, np.nan, np.nan]),
    ],
)
def test_rounding_to_powers_of_two(mode, saturate, want):
    x = f32([0, 1.25 * 2**-127, 1.25, 1.5, 4, 3e38, np.inf, np.nan])
    to = TensorProto.FLOAT8E8M0
    [got] = OneNode("Cast", x, to=to, round_mode=mode, saturate=saturate, opset=24).run()
    np.testing.assert_array_equal(got.astype(f32), f32(want))


def test_int32_codes_do_not_wrap_when_the_zero_point_is_taken():
    [got] = OneNode("DequantizeLinear", np.int32([2**31 - 1]), f32(1), np.int32(-1)).run()
    assert got.tolist() == [2.0**31]


@pytest.mark.parametrize("x", [noise(3, 50), abs(noise(9)), -abs(noise(9)), np.zeros(4, f32)])
def test_dynamic_quantisation(x):
    OneNode("DynamicQuantizeLinear", x, outputs=3, free=[0]).check(1e-7, atol=0)


def test_scales_of_the_wrong_shape_are_named():
    with pytest.raises(PlanishError, match=r"need scales and zero points of shape \[2, 3\]"):
        OneNode("QuantizeLinear", noise(2, 9), noise(2, 2), block_size=4).run()


@pytest.mark.parametrize(
    ("left", "right", "free"),
    [((3, 1001), (1001, 5), []), ((2, 3, 777), (777, 4), [2]), ((600,), (2, 600, 3), [])],
)
def test_long_integer_matmuls_are_exact(left, right, free):
    a, b = codes(np.uint8, *left) | 0xF1, codes(np.int8, *right) | np.int8(0x71)
    b_zero = np.full(right[-1], -128, np.int8)
    b = np.maximum(b, 113)
    want = a.astype(np.int64) @ (b.astype(np.int64) + 128)
    assert want.min() > 2**24
    [got] = OneNode("MatMulInteger", a, b, np.uint8(0), b_zero, free=free).run()
    np.testing.assert_array_equal(got, want.astype(np.int32), strict=True)


def test_each_row_may_have_its_zero_point():
    a, b, zero = codes(np.uint8, 4, 4), codes(np.int8, 4, 4), codes(np.uint8, 4)
    [got] = OneNode("MatMulInteger", a, b, zero).run()
    np.testing.assert_array_equal(got, (a.astype(int) - zero[:, None]) @ b)


@pytest.mark.parametrize(("depth", "side", "group"), [(70, 3, 2), (2, 17, 1), (1, 3, 4)])
def test_integer_convolutions_are_exact(depth, side, group):
    x = codes(np.uint8, 2, depth * group, side + 1, side + 2) | 0xF0
    weight = codes(np.uint8, 4, depth, side, side) | 0xF0
    zeros = np.uint8(3), np.uint8(1)
    node = OneNode("ConvInteger", x, weight, *zeros, group=group, pads=[1, 0, 0, 1], free=[0, 2])
    node.check(0, atol=0)


def test_quantised_convolution_with_a_scale_for_each_filter():
    x = codes(np.uint8, 1, 6, 9), f32(1 / 32), np.uint8(119)
    weight = codes(np.int8, 4, 6, 3), f32(2.0 ** -np.arange(5, 9)), np.zeros(4, np.int8)
    bias = np.int32([-900, 0, 70, 5000])
    OneNode("QLinearConv", *x, *weight, f32(0.25), np.uint8(101), bias, pads=[2, 1]).check(atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("form", gguf._FORMATS)
def test_gguf_blocks(form):
    length, size, _ = gguf._FORMATS[form]
    settings = {"format": f"gguf:{form}", "shape": [20, 2 * length], "opset": 29}
    node = OneNode("DequantizePacked", codes(np.uint8, 40 * size), **settings)
    [want] = ReferenceEvaluator(node.model).run(None, node.feeds)
    np.testing.assert_allclose(node.run()[0], want, rtol=1e-5)


def test_a_gguf_format_with_a_codebook_is_refused_by_name():
    node = OneNode(
        "DequantizePacked", codes(np.uint8, 66), format="gguf:iq2_xxs", shape=[256], opset=29
    )
    with pytest.raises(PlanishError, match="iq2_xxs"):
        node.run()
