"""The many ways in which real files hold their layers."""

import numpy as np
import onnx
import pytest
from support.arrays import codes, noise
from support.onnx_text import parse
from support.quantizing import error_of, judged, mlp, operators, weights_in

import planish
from planish.quantization.onnx import writing

DATA = {"x": noise(32, 48)}
W = noise(48, 48) / 7


@pytest.mark.parametrize(("to", "opset"), [("int8", 13), ("int4", 21)])
def test_an_old_model_is_converted(out, to, opset):
    text = """g (float[n, 48] x, float[48, 48] w, int64[3] shape) => (float[n, 6, 8] y) {
        a = MatMul(x, w)
        b = Clip <min = -1.0, max = 2.0> (a)
        c = Reshape(b, shape)
        y = Softmax <axis = 1> (c)
    }"""
    model = parse(text, 8, w=W, shape=np.array([0, 6, 8]))
    model.ir_version = 3
    del model.opset_import[1:]
    planish.quantize(model, out, to=to, calibration=DATA)
    written = onnx.load(out)
    assert [(x.domain, x.version) for x in written.opset_import] == [("", opset)]
    assert [x.name for x in written.graph.input] == ["x"]
    assert error_of(out, model, DATA) < 0.1


def test_an_old_softmax_over_the_last_axis_stays_one_node(out):
    text = """g (float[n, 48] x) => (float[n, 6, 8] y) {
        a = MatMul(x, w)
        sizes = Shape(x)
        n = Gather(sizes, first)
        shape = Concat <axis = 0> (n, rest)
        b = Reshape(a, shape)
        y = Softmax <axis = 2> (b)
    }"""
    model = parse(text, 11, w=W, first=np.array([0]), rest=np.array([6, 8]))
    planish.quantize(model, out, to="int8")
    assert operators(out)["Reshape"] == 1
    assert error_of(out, model, DATA) < 0.02


def test_a_conversion_that_changes_the_results_is_refused(out, monkeypatch):
    def relabel(model, opset):
        model.opset_import[0].version = opset
        return model

    monkeypatch.setattr(onnx.version_converter, "convert_version", relabel)
    text = "g (float[n, 3, 48] x) => (float[n, 3, 48] y) { a = MatMul(x, w) y = Softmax(a) }"
    with pytest.raises(planish.PlanishError, match="conversion to a newer opset changes"):
        planish.quantize(parse(text, 11, w=W), out, to="int8")


def test_constants_functions_and_shared_weights(out):
    text = """g (float[n, 48] x) => (float[n, 48] y) {
        w = Constant <value = float[1] {0}> ()
        same = Identity(w)
        a = local.Dense(x, w)
        b = local.Dense(a, same)
        c = MatMul(x, w)
        y = Add(b, c)
    }
    <domain: "local", opset_import: ["": 17]>
    Dense (x, w) => (y) { p = MatMul(x, w) y = Tanh(p) }"""
    model = parse(text, 17)
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(W))
    before = model.SerializeToString()
    planish.quantize(model, out, to="int8")
    assert model.SerializeToString() == before
    assert (operators(out)["MatMulInteger"], operators(out)["QuantizeLinear"]) == (3, 2)
    assert [x.dtype for x in weights_in(out).values() if x.ndim == 2] == [np.int8]
    assert error_of(out, model, DATA) < 0.02


def test_layers_in_branches_and_loops_are_calibrated(out):
    text = """g (float[n, 48] x, bool flag) => (float[n, 48] y) {
        y = If (flag) <
            then_branch = t () => (float[n, 48] r) {
                count = Constant <value = int64 {3}> ()
                r = Loop (count, "", x) <body = b (int64 i, bool c, float[n, 48] h)
                        => (bool d, float[n, 48] next) {
                    d = Identity(c)
                    [looped] p = MatMul(h, w)
                    next = Add(p, h)
                }>
            },
            else_branch = e () => (float[n, 48] r) { p = Neg(x) [other] r = MatMul(p, w) }
        >
    }"""
    model = parse(text, 17, w=W)
    calls = [DATA | {"flag": np.array(flag)} for flag in (True, False)]
    planish.quantize(model, out, to="int8", calibration=calls, method="minmax")
    assert operators(out)["QuantizeLinear"] == 2
    assert max(error_of(out, model, feeds) for feeds in calls) < 0.04
    planish.quantize(model, out, to="int8", calibration=calls[:1])
    assert operators(out)["MatMulInteger"] == 1  # The branch never taken has no fixed range.
    assert max(error_of(out, model, feeds) for feeds in calls) < 0.04
    report = planish.quantize(model, out, to="int8", calibration=calls, max_error=0.005)
    assert list(report.kept) == ["looped"]


def test_a_convolution_that_calibration_leaves_dead_keeps_its_relu(out):
    text = "g (float[n, 4, 5] x) => (float[n, 4, 5] y) { a = Conv(x, w) b = Relu(a) y = Neg(b) }"
    model, x = parse(text, 17, w=np.abs(noise(4, 4, 1))), noise(2, 4, 5)
    planish.quantize(model, out, to="int8", calibration={"x": -np.abs(x)})
    assert error_of(out, model, {"x": x}) < 0.01


@pytest.mark.parametrize(("to", "data"), [("int8", None), ("int8", True), ("int4", True)])
def test_gemm_keeps_its_attributes(out, to, data):
    text = """g (float[48, 8] x) => (float[8, 48] y) {
        y = Gemm <transA = 1, transB = 1, alpha = 0.5, beta = -2.0> (x, w, b)
    }"""
    model, feeds = parse(text, 17, w=W, b=noise(48) / 9), {"x": noise(48, 8)}
    planish.quantize(model, out, to=to, calibration=data and feeds)
    assert error_of(out, model, feeds) < (0.1 if to == "int4" else 0.02)


def test_external_data_in_and_out(out, tmp_path, monkeypatch):
    source = tmp_path / "model.onnx"
    onnx.save(mlp(), source, save_as_external_data=True, location="weights", size_threshold=0)
    monkeypatch.setattr(writing, "_MOST_BYTES_INSIDE", 100)
    report = planish.quantize(source, out, to="int4")
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert report.bytes_before == sizes.pop("model.onnx") + sizes.pop("weights")
    assert report.bytes_after == sizes.pop("out.onnx") + sizes.pop("out.onnx.data")
    assert not sizes
    assert error_of(out, mlp(), DATA) < 0.1


def test_quantised_layers_are_not_quantised_again(out, tmp_path):
    half = tmp_path / "half.onnx"
    report = planish.quantize(mlp(), half, to="int4", inputs=DATA, max_error=0.06)
    assert planish.quantize(half, out, to="int8").quantized == tuple(report.kept)
    assert np.isfinite(judged(out, DATA)).all()
    with pytest.raises(planish.PlanishError, match="nothing to convert to fp8"):
        planish.quantize(out, half, to="fp8")


def test_a_stack_of_matrices_runs_in_onnxruntime(out):
    text = "g (float[n, 3, 5, 48] x) => (float[n, 3, 5, 8] y) { y = MatMul(x, w) }"
    model, feeds = parse(text, w=noise(3, 48, 8)), {"x": noise(2, 3, 5, 48)}
    planish.quantize(model, out, to="int8", calibration=feeds)
    assert 0 < error_of(out, model, feeds) < 0.02


@pytest.mark.parametrize(
    ("to", "dtype", "error"), [("int8", np.int8, 0.02), ("float16", np.float16, 1e-3)]
)
def test_a_recurrent_layer_whose_gates_are_reordered_in_the_graph(out, to, dtype, error):
    text = """g (float[length, n, 32] x) => (float[1, n, 16] h) {
        i, f, c, o = Split<num_outputs = 4>(gates)
        joined = Concat<axis = 0>(i, o, f, c)
        w = Unsqueeze(joined, first)
        [cell] "", h = LSTM<hidden_size = 16>(x, w, r)
    }"""
    model = parse(text, gates=noise(64, 32) / 6, r=noise(1, 64, 16) / 4, first=[0])
    feeds = {"x": noise(5, 2, 32)}
    report = planish.quantize(model, out, to=to, calibration=feeds)
    assert sorted(report.quantized) == ["cell/R", "cell/W"]
    assert [x.dtype for x in weights_in(out).values() if x.ndim > 1] == [dtype] * 2
    assert 0 < error_of(out, model, feeds) < error


def test_normalised_weights_are_quantised_but_codes_are_left_alone(out):
    text = """g (float[n, 48] x) => (float[n, 48] y) {
        norm = ReduceL2<axes = [0]>(v)  w = Div(v, norm)  [normalised] h = MatMul(x, w)
        wide = Cast<to = 1>(codes)  decoded = Mul(wide, step)  y = MatMul(h, decoded)
    }"""
    model = parse(text, 17, v=noise(48, 48), codes=codes(np.int8, 48, 48), step=0.01)
    feeds = {"x": noise(4, 48)}
    assert planish.quantize(model, out, to="int8", inputs=feeds).quantized == ("normalised",)
    assert [x.dtype for x in weights_in(out).values() if x.ndim > 1] == [np.int8] * 2
    assert 0 < error_of(out, model, feeds) < 0.02
