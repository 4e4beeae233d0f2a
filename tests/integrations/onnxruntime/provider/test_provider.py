"""Real ONNX Runtime sessions with planish's provider, beside the same sessions without it."""

import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support.onnx_text import parse

import planish
from planish.frontends.onnx import registry
from planish.integrations.onnxruntime.provider import plugin
from planish.integrations.onnxruntime.provider.api import NAME

WEIGHT = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
LAYER = parse("g (float[n,4] x) => (float[n,64] y) { h = MatMul(x, w) y = Softmax(h) }", w=WEIGHT)
pytestmark = pytest.mark.skipif(
    sys.platform == "darwin", reason="planish links no library for macOS"
)


@pytest.fixture(scope="module", autouse=True)
def registered():
    ort.register_execution_provider_library("tested", planish.execution_provider_library())
    yield
    gc.collect()
    ort.unregister_execution_provider_library("tested")


@pytest.fixture
def without_sin(monkeypatch):
    find = registry.find
    monkeypatch.setattr(registry, "find", lambda *x: None if x[1] == "Sin" else find(*x))


def session_of(model, folder=None, **provider_options):
    options = ort.SessionOptions()
    devices = [device for device in ort.get_ep_devices() if device.ep_name == NAME]
    options.add_provider_for_devices(devices[:1], provider_options)
    if folder:
        options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    return ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def compared(model, folder, *calls):
    """Return what ran in the first call: "planish" for each part, and the other operators."""
    session, plain = session_of(model, folder), ort.InferenceSession(model.SerializeToString())
    for number, feeds in enumerate(calls):
        for found, expected in zip(session.run(None, feeds), plain.run(None, feeds), strict=True):
            if found.dtype.kind == "f":
                np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)
            else:
                np.testing.assert_array_equal(found, expected, strict=True)
        if not number:
            events = json.loads(Path(session.end_profiling()).read_text())
    kernels = [x["args"] for x in events if x["name"].endswith("_kernel_time")]
    return ["planish" if x["provider"] == NAME else x["op_name"] for x in kernels]


def rows(count):
    return np.linspace(-1, 2, 4 * count, dtype=np.float32).reshape(count, 4)


def test_a_whole_model_is_one_part(tmp_path):
    assert compared(LAYER, tmp_path, *({"x": rows(n)} for n in (3, 1, 0, 500))) == ["planish"]


def test_a_run_calls_no_python_and_gives_the_programs_bits():
    session, feeds, called = session_of(LAYER, threads="2"), {"x": rows(70)}, []
    sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_filename))
    try:
        [found] = session.run(None, feeds)
    finally:
        sys.setprofile(None)
    assert not [name for name in called if name.startswith(str(Path(planish.__file__).parent))]
    assert found.tobytes() == planish.compile(LAYER).run(feeds)["y"].tobytes()


def test_an_unknown_operator_is_left_to_onnx_runtime(tmp_path, without_sin):
    model = parse(
        """g (float[n,4] x) => (float[n,4] y, float[n,4] z) {
            a = Exp(x) b = Sin(a) c = Abs(x) d = Sin(x) e = Add(b, c) y = Mul(e, d) z = Neg(c)
        }"""
    )
    assert sorted(compared(model, tmp_path, {"x": rows(3)})) == ["Sin", "Sin", "planish", "planish"]


def test_strings_and_packed_types_stay_outside(tmp_path):
    model = parse(
        """g (float[n,4] x) => (string[n] y, float[n,4] z) {
            a = ArgMax <axis = 1, keepdims = 0> (x)
            y = Cast <to = 8> (a)
            b = DequantizeLinear(w, scale)
            z = Add(x, b)
        }""",
        scale=np.float32(0.5),
    )
    model.graph.initializer.append(onnx.helper.make_tensor("w", 22, [4], [-8, 1, 7, -3]))
    assert compared(model, tmp_path, {"x": rows(3)}) == ["planish", "Cast"]


def test_a_loop_with_captures_is_claimed_whole(tmp_path):
    model = parse(
        """g (float[n,4] x, float[4] step, int64 limit) => (float[n,4] y, float[?,n,4] all) {
            yes = Constant <value = bool {1}> ()
            y, all = Loop(limit, yes, x) <body = b (int64 i, bool go, float[n,4] a)
                    => (bool again, float[n,4] c, float[n,4] d) {
                again = Identity(go)
                scaled = Mul(a, w)
                c = Add(scaled, step)
                d = LeakyRelu <alpha = 0.25> (c)
            }>
        }""",
        w=np.float32([1, 0.5, -1, 2]),
    )
    calls = [{"x": rows(2), "step": rows(1)[0], "limit": np.array(n)} for n in (3, 1)]
    passes_captures = int(ort.__version__.split(".")[1]) >= 32
    assert compared(model, tmp_path, *calls)[-1] == ("planish" if passes_captures else "Loop")


def test_the_body_of_a_loop_that_is_not_claimed_is(tmp_path, without_sin):
    model = parse(
        """g (float[n,4] x, float[4] step, int64 limit, bool yes) => (float[n,4] y) {
            y = Loop(limit, yes, x) <body = b (int64 i, bool go, float[n,4] a)
                    => (bool again, float[n,4] d) {
                again = Identity(go)
                scaled = Mul(a, w)
                c = Add(scaled, step)
                d = Sin(c)
            }>
        }""",
        w=np.float32([1, 0.5, -1, 2]),
    )
    feeds = {"x": rows(2), "step": rows(1)[0], "limit": np.array(2), "yes": np.array(True)}
    assert compared(model, tmp_path, feeds) == ["planish", "Sin", "planish", "Sin", "Loop"]


def test_variants_are_compiled_as_calls_need_them(tmp_path):
    model = parse(
        "g (float[a,4] x, float[b,4] y, int64[1] axes) => (float[?] z) {"
        " d = Sub(x, y) z = ReduceMax <keepdims = 0> (d, axes) }"
    )
    cases = [(3, 3, 0), (1, 3, 0), (3, 1, 1), (3, 3, 0)]
    calls = [{"x": rows(a), "y": rows(b) ** 2, "axes": np.int64([n])} for a, b, n in cases]
    assert compared(model, tmp_path, *calls) == ["planish"]
    session = session_of(model)
    with ThreadPoolExecutor(4) as threads:
        found = [*threads.map(lambda feeds: session.run(None, feeds)[0].tolist(), calls * 4)]
    assert found == [np.max(x["x"] - x["y"], x["axes"][0]).tolist() for x in calls * 4]


def test_errors_are_onnx_runtimes_own():
    session = session_of(
        parse(
            "g (float[a,4] x, float[b,4] y, int64[1] at) => (float[1,4] z) {"
            " [minus] d = Sub(x, y) [pick] z = Gather(d, at) }"
        )
    )
    with pytest.raises(InvalidArgument, match=r"index out of range in .*'pick'"):
        session.run(None, {"x": rows(2), "y": rows(2), "at": np.int64([2])})
    with pytest.raises(InvalidArgument, match="minus"):
        session.run(None, {"x": rows(2), "y": rows(3), "at": np.int64([0])})
    assert not session.run(None, {"x": rows(2), "y": rows(2), "at": np.int64([1])})[0].any()


def test_outputs_may_be_bound_to_the_memory_of_inputs():
    model = parse(
        """g (float[n,n] x, float[n,n] y) => (float[n,n] a, float[n,n] b) {
            t = Transpose(x) a = Add(t, y) b = MatMul(y, x)
        }"""
    )
    x, y = np.random.default_rng(0).integers(9, size=(2, 50, 50)).astype(np.float32)
    expected, binding = [x.T + y, y @ x], (session := session_of(model)).io_binding()
    for given, made, array in ("x", "a", x), ("y", "b", y):
        binding.bind_ortvalue_input(given, value := ort.OrtValue.ortvalue_from_numpy(array))
        binding.bind_ortvalue_output(made, value)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal([x, y], expected)


def test_an_unknown_option_is_an_error():
    with pytest.raises(Exception, match="unknown option 'thread'"):
        session_of(LAYER, thread="2")


def test_a_stated_shape_of_an_inner_value_is_only_a_hint(without_sin):
    model = parse("g (float[?,4] x) => (float[?,4] y) <float[1,4] h> { h = Sin(x) y = Exp(h) }")
    [y] = session_of(model).run(None, {"x": rows(3)})
    np.testing.assert_allclose(y, np.exp(np.sin(rows(3))), rtol=1e-5)


def test_a_session_that_goes_takes_its_programs():
    gc.collect()
    before = len(plugin._plugin()._objects)
    session = session_of(LAYER)
    assert len(plugin._plugin()._objects) == before + 2
    del session
    assert len(plugin._plugin()._objects) == before


def test_an_added_initializer_is_honoured():
    options, ones = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.ones_like(WEIGHT))
    options.add_provider_for_devices([x for x in ort.get_ep_devices() if x.ep_name == NAME][:1], {})
    options.add_initializer("w", ones)
    session = ort.InferenceSession(LAYER.SerializeToString(), options, enable_fallback=False)
    np.testing.assert_allclose(session.run(None, {"x": np.ones((2, 4), np.float32)})[0], 1 / 64)


def test_patched_sessions_outlive_python(tmp_path, python):
    onnx.save(LAYER, tmp_path / "model.onnx")
    script = """
import onnxruntime as ort
from onnxruntime import InferenceSession
planish.patch_onnxruntime()
planish.patch_onnxruntime()
options, saving = ort.SessionOptions(), ort.SessionOptions()
options.intra_op_num_threads, saving.optimized_model_filepath = 2, "saved.onnx"
context, weights = ort.SessionOptions(), ort.SessionOptions()
context.add_session_config_entry("ep.context_enable", "1")
weights.add_initializer("w", w := ort.OrtValue.ortvalue_from_numpy(np.ones((4, 64), np.float32)))
cpu = ["CPUExecutionProvider"]
calls = [(), (options, cpu), (options, cpu, [{}]), (None, [(cpu[0], {})])]
calls += [(saving,), (context,), (weights,)]
ort.kept = [InferenceSession("model.onnx", *arguments) for arguments in calls]
for session in ort.kept:
    [y] = session.run(None, {"x": np.ones((2, 4), np.float32)})
    print(session.get_providers()[0], round(float(y.sum())))
"""
    assert python(script).splitlines() == [*[f"{NAME} 2"] * 4, *["CPUExecutionProvider 2"] * 3]
