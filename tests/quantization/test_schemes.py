import numpy as np
import onnx
import onnxruntime
import pytest
from support.arrays import noise
from support.onnx_text import parse
from support.quantizing import error_of, judged, mlp, operators, weights_in

import planish
from planish.ir.dtypes import DType
from planish.quantization.onnx.rounding import in_blocks

DATA = {"x": noise(64, 48)}
HELD_OUT = {"x": noise(32, 48)}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("to", "is_calibrated", "stored", "operator", "most"),
    [
        ("int8", True, "int8", "QuantizeLinear", 0.03),
        ("int8", False, "int8", "MatMulInteger", 0.02),
        ("int4", False, "uint4", "DequantizeLinear", 0.1),
        ("int4", True, "uint4", "DequantizeLinear", 0.1),
        ("fp8", True, "float8_e4m3fn", "QuantizeLinear", 0.06),
        ("fp8", False, "float8_e4m3fn", "DequantizeLinear", 0.04),
        ("fp4", False, "float4_e2m1fn", "DequantizeLinear", 0.12),
    ],
)
def test_a_scheme_writes_standard_onnx(out, dtype, to, is_calibrated, stored, operator, most):
    model = mlp(dtype)
    data, held_out = ({"x": each["x"].astype(dtype)} for each in (DATA, HELD_OUT))
    calibration = data if is_calibrated else None
    report = planish.quantize(model, out, to=to, calibration=calibration, inputs=held_out)
    assert operators(out)[operator] == 2
    assert {x.dtype.name for x in weights_in(out).values() if x.size > 1000} == {stored}
    assert report.error < most
    assert report.error == pytest.approx(error_of(out, model, held_out), rel=0.1)
    assert report.cosine == pytest.approx(1 - report.error**2 / 2, abs=5e-4)
    assert report.quantized == ("first", "second")
    assert (report.bytes_before, report.bytes_after) == (model.ByteSize(), out.stat().st_size)


def test_a_residual_network_stays_in_integers_from_end_to_end(out, tmp_path):
    text = """g (float[n, 8, 8, 8] x) => (float[n, 5] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)
        b = BatchNormalization(a, gain, shift, mean, variance)
        c = Relu(b)
        d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        e = Conv(d, v, shift)
        f = Add(d, e)
        g = Relu(f)
        h = GlobalAveragePool(g)
        i = Flatten(h)
        y = Gemm(i, u)
    }"""
    norm = {name: noise(8, seed=k) for k, name in enumerate(["gain", "shift", "mean"])}
    v = noise(8, 8, 1, 1) / 3
    v[0] *= 1e-12  # Its bias would overflow an int32 at this channel's own scale.
    weights = {"w": noise(8, 8, 3, 3) / 8, "v": v, "u": noise(8, 5), "variance": noise(8) ** 2 + 1}
    model, data = parse(text, 17, **weights, **norm), {"x": noise(8, 8, 8, 8)}
    report = planish.quantize(model, out, to="int8", calibration=data)
    assert report.quantized == tuple("bdefhiy")
    assert error_of(out, model, data) < 0.02
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(out, options)
    fused = operators(tmp_path / "fused.onnx")
    assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QuantizeLinear"]) == (2, 1, 1)
    assert not fused.keys() & {"BatchNormalization", "DequantizeLinear", "Relu"}


def test_the_methods_choose_their_ranges(out):
    model = parse("g (float[n, 512] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=noise(512, 8))
    x = np.random.default_rng(0).laplace(size=(1, 2000, 512)).astype(np.float32)
    x[0, 0, 0], errors, spans = 40, {}, {}
    for method in ("minmax", "percentile", "mse"):
        planish.quantize(model, out, to="int8", calibration={"x": x}, method=method)
        scale, zero = (w for w in weights_in(out).values() if w.ndim == 0)
        spans[method] = low, high = -int(zero) * scale, (255 - int(zero)) * scale
        errors[method] = np.square(np.clip(np.rint(x / scale) * scale, low, high) - x).mean()
    assert spans["minmax"] == pytest.approx((x.min(), 40), abs=0.15)
    assert spans["percentile"] == pytest.approx(np.percentile(x, [0.001, 99.999]), rel=0.03)
    assert errors["mse"] < min(errors["minmax"], errors["percentile"])


def decoded(coded, size):
    codes, *shared = (x.astype(np.float32) for x in coded)
    scale, *zero = (np.repeat(x, size, axis=0)[: len(codes)] for x in shared)
    return (codes - sum(zero)) * scale


def test_four_bit_scales_lose_less_than_plain_rounding():
    w = noise(64, 300)
    blocks = w.reshape(2, 32, 300)
    step = np.ptp(blocks, axis=1, keepdims=True) / 15
    zero = np.rint(-blocks.min(1, keepdims=True) / step)
    nearest = (np.clip(np.rint(blocks / step) + zero, 0, 15) - zero) * step
    step = np.abs(blocks).max(1, keepdims=True) / 6
    floats = (blocks / step).astype(DType.float4_e2m1fn.numpy).astype(np.float32) * step
    for dtype, plain in ((DType.uint4, nearest), (DType.float4_e2m1fn, floats)):
        ours = decoded(in_blocks(w, 32, dtype, None), 32)
        assert np.square(ours - w).sum() < 0.95 * np.square(plain - blocks).sum()


def test_four_bit_scales_favour_the_weights_of_large_inputs(out):
    x = noise(64, 48)
    x[:, ::16] *= 30
    model = parse("g (float[n, 48] x) => (float[n, 80] y) { y = MatMul(x, w) }", w=noise(48, 80))
    blind = planish.quantize(model, out, to="int4", inputs={"x": x})
    assert planish.quantize(model, out, to="int4", calibration={"x": x}).error < 0.7 * blind.error


@pytest.mark.parametrize("to", ["int8", "int4", "fp4", "fp8"])
def test_zero_tiny_and_one_sided_channels_keep_their_values(out, to):
    w = noise(40, 4) * np.array([0, 1e-20, 1e10, 1], np.float32)
    w[:, 3] = 2 + w[:, 3] / 10
    model = parse("g (float[n, 40] x) => (float[n, 4] y) { y = MatMul(x, w) }", 17, w=w)
    planish.quantize(model, out, to=to, block_size=16)
    got = judged(out, {"x": np.eye(40, dtype=np.float32)})
    assert (np.abs(got - w) <= 0.2 * np.abs(w).max(0)).all()


@pytest.mark.parametrize("to", ["int8", "int4", "fp8", "float16"])
def test_tied_weights_are_stored_once(out, to):
    text = """g (int64[n, s] ids) => (float[n, s, 512] y) {
        rows = Gather(table, ids)
        head = Transpose(table)
        y = MatMul(rows, head)
    }"""
    model = parse(text, 17, table=noise(512, 32))
    assert planish.quantize(model, out, to=to).quantized == ("rows", "y")
    assert [x.size for x in weights_in(out).values() if x.size > 512] == [512 * 32]
    assert error_of(out, model, {"ids": np.arange(-6, 6).reshape(2, 6)}) < 0.02


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_float16_leaves_wide_what_would_overflow(out, is_calibrated):
    text = """g (float[n, 32] x) => (float[n, 32] y) {
        small = MatMul(x, w)
        huge = MatMul(small, gain)
        stream = Add(huge, x)
        normal = LayerNormalization(stream, ones)
        scores = MatMul(normal, w)
        masked = Add(scores, mask)
        y = Softmax(masked)
    }"""
    mask = np.where(np.arange(32) % 2, np.finfo(np.float32).min, 0).astype(np.float32)
    ones, data = np.ones(32, np.float32), {"x": noise(8, 32)}
    model = parse(text, 17, w=noise(32, 32) / 6, gain=noise(32, 32) * 1e4, mask=mask, ones=ones)
    planish.quantize(model, out, to="float16", calibration=data if is_calibrated else None)
    assert error_of(out, model, data) < 2e-3
    assert {x.dtype.name for x in weights_in(out).values() if x.ndim == 2} == {"float16"}
    graph = onnx.shape_inference.infer_shapes(onnx.load(out)).graph
    assert (graph.input, graph.output) == (model.graph.input, model.graph.output)
    types = {x.name: x.type.tensor_type.elem_type for x in graph.value_info}
    matmuls = [types[node.output[0]] for node in graph.node if node.op_type == "MatMul"]
    assert matmuls == [onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16]


LINEAR = "g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }"


@pytest.mark.parametrize("size", [1e-20, 3e5, 1e30])
def test_float16_without_data_takes_inputs_of_any_size(out, size):
    model = parse(LINEAR, 11, w=noise(64, 64))
    planish.quantize(model, out, to="float16")
    assert error_of(out, model, {"x": noise(4, 64) * np.float32(size)}) < 2e-3
    assert not judged(out, {"x": np.zeros((1, 64), np.float32)}).any()


def test_a_float16_convolution_without_data_keeps_a_large_pixel_to_its_window(out):
    text = "g (float[1, 4, 32] x) => (float[1, 4, 30] y) { y = Conv(x, w) }"
    model, x = parse(text, 17, w=noise(4, 4, 3)), noise(1, 4, 32)
    x[0, 0, 0] = -3e37
    planish.quantize(model, out, to="float16")
    np.testing.assert_allclose(judged(out, {"x": x}), judged(model, {"x": x}), 2e-3, 1e-2)


@pytest.mark.parametrize(
    "nodes",
    [
        "m = Where(mask, x, fill)  r = Neg(m)  y = MatMul(r, w)",
        "f = Constant<value_float = -1e9>()  m = Where(mask, x, f)  y = MatMul(m, w)",
        "m = Where(mask, x, fill)  y = Gemm(x, w, m)",
    ],
)
def test_float16_allows_for_a_fill_that_the_data_never_selects(out, nodes):
    text = f"g (float[n, 64] x, bool[n, 64] mask) => (float[n, 64] y) {{ {nodes} }}"
    model, x = parse(text, 17, w=noise(64, 64), fill=np.float32(-1e9)), noise(4, 64)
    planish.quantize(model, out, to="float16", calibration={"x": x, "mask": x < 9})
    assert error_of(out, model, {"x": x, "mask": x < 1}) < 2e-3


@pytest.mark.parametrize("to", ["float16", "int8"])
def test_an_infinite_constant_does_not_stop_calibration(out, to):
    text = "g (float[n, 48] x) => (float[n, 8] y) { s = Gemm(x, w, banned) y = Softmax(s) }"
    banned = np.where(np.arange(8) == 7, -np.inf, 0).astype(np.float32)[None]
    model = parse(text, 17, w=noise(48, 8) / 7, banned=banned)
    planish.quantize(model, out, to=to, calibration=DATA)
    assert error_of(out, model, HELD_OUT) < 0.02


@pytest.mark.parametrize("opset", [13, 21])
def test_an_int8_row_does_not_depend_on_its_batch(out, opset):
    planish.quantize(parse(LINEAR, opset, w=noise(64, 64)), out, to="int8")
    x = noise(5, 64) * np.float32([[1], [1e30], [np.nan], [0], [1e-20]])
    y = (program := planish.compile(out)).run({"x": x})["y"]
    for row in range(len(x)):
        np.testing.assert_allclose(y[row], program.run({"x": x[row, None]})["y"][0], 1e-6)
    assert np.isnan(y[2]).all() and not y[3].any()
    for got in (y, judged(out, {"x": x})):
        for row in (0, 1, 4):
            want = x[row].astype(np.float64) @ noise(64, 64)
            assert np.linalg.norm(got[row] - want) < 0.02 * np.linalg.norm(want)


@pytest.mark.parametrize(
    ("to", "is_calibrated"), [("int8", False), ("int8", True), ("int4", False), ("fp8", False)]
)
def test_outlier_channels_before_a_tied_output_layer(out, to, is_calibrated):
    text = """g (int64[n, s] ids) => (float[n, s, 512] y) {
        rows = Gather(table, ids)
        h = LayerNormalization(rows, gain, shift)
        head = Transpose(table)
        y = MatMul(h, head)
    }"""
    table, gain, shift = noise(512, 64) / 8, np.ones(64, np.float32), np.zeros(64, np.float32)
    gain[3], table[:, 3] = 100, table[:, 3] / 10
    shift[9], table[:, 9] = 500, 0.2 + table[:, 9] / 500
    model, ids = parse(text, 17, table=table, gain=gain, shift=shift), np.arange(64)[None]
    calibration = {"ids": ids + 100} if is_calibrated else None
    report = planish.quantize(model, out, to=to, calibration=calibration, inputs={"ids": ids})
    assert report.divergence < 1e-3
    assert operators(out)["MatMulInteger"] == (to == "int8")
    assert [x.size for x in weights_in(out).values() if x.size > 512] == [table.size]
    assert error_of(out, model, {"ids": ids}) < 1e-3


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_matmuls_that_share_an_input_with_outliers_quantise_it_once(out, is_calibrated):
    text = """g (float[n, 48] x) => (float[n, 48] y) {
        h = Mul(x, gain)  a = MatMul(h, w)  b = MatMul(h, v)  y = Add(a, b)
    }"""
    gain = np.where(np.arange(48) == 5, 200, 1).astype(np.float32)
    w, v = (noise(48, 48, seed=seed) / gain[:, None] for seed in (1, 2))
    model = parse(text, 17, gain=gain, w=w, v=v)
    planish.quantize(model, out, to="int8", calibration=DATA if is_calibrated else None)
    assert (operators(out)["QuantizeLinear"], operators(out)["MatMulInteger"]) == (1, 2)
    assert error_of(out, model, HELD_OUT) < 0.04


@pytest.mark.parametrize(("to", "budget"), [("int8", 0.03), ("int4", 0.14)])
def test_a_budget_keeps_just_the_sensitive_layer(out, to, budget):
    text = """g (float[n, 32] x) => (float[n, 32] y) {
        a = MatMul(x, w)
        offset = Add(a, outlier)
        [fragile] b = MatMul(offset, v)
        c = Sub(b, its_effect)
        y = MatMul(c, w)
    }"""
    w, v = (np.linalg.qr(noise(32, 32, seed=seed))[0] for seed in (1, 2))
    outlier = np.where(np.arange(32) % 4, 300, -300).astype(np.float32)
    model = parse(text, 17, w=w, v=v, outlier=outlier, its_effect=outlier @ v)
    data, held_out = {"x": noise(64, 32)}, {"x": noise(32, 32)}
    report = planish.quantize(model, out, to=to, calibration=data, max_error=budget)
    assert list(report.kept) == ["fragile"] and report.kept["fragile"] > 0.3
    assert report.quantized == ("a", "y")
    assert max(report.error, error_of(out, model, held_out)) <= budget
