"""`planish.InferenceSession` beside the class that it stands in for."""

import json
import queue
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support.arrays import assert_same
from support.onnx_text import parse

import planish
from planish.errors import InputError

X = np.arange(6, dtype=np.float32).reshape(3, 2)


@pytest.fixture(scope="module")
def model():
    model = parse("""example (float[batch, 2] x, float[2] w = {3, 4})
        => (float[batch, 2] y, int64[2] shape, seq(float[1, 2]) rows) {
        y = Mul(x, w) shape = Shape(x) rows = SplitToSequence(y)
    }""")
    model.producer_name, model.model_version, model.doc_string = "someone", 7, "An example."
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    return model.SerializeToString()


@pytest.fixture(scope="module")
def sessions(model):
    return planish.InferenceSession(model), onnxruntime.InferenceSession(model)


@pytest.mark.parametrize("names", [None, [], ["shape", "y", "shape"]])
@pytest.mark.parametrize("feeds", [{"x": X}, {"x": X.tolist()}, {"x": X, "w": X[1]}])
def test_run(sessions, names, feeds):
    assert_same(*(session.run(names, feeds) for session in sessions))


def test_inputs_may_lie_anyhow_in_memory(sessions):
    wide = np.arange(2000, dtype=np.float32).reshape(-1, 2)
    unaligned = np.frombuffer(b"\0" + wide.tobytes(), np.float32, offset=1).reshape(wide.shape)
    assert not unaligned.flags.aligned and not unaligned.flags.writeable
    for x in (unaligned, wide[::-3], np.asfortranarray(wide), np.broadcast_to(wide[1], (9, 2))):
        assert_same(sessions[0].run(["y"], {"x": x}), [x * np.float32([3, 4])])
    value = onnxruntime.OrtValue.ortvalue_from_numpy(wide)
    assert_same(sessions[0].run(["y"], {"x": value}), [wide * np.float32([3, 4])])


@pytest.mark.parametrize("getter", ["get_inputs", "get_outputs", "get_overridable_initializers"])
def test_descriptions_of_ports(sessions, getter):
    ours, theirs = ([(x.name, x.type, x.shape) for x in getattr(s, getter)()] for s in sessions)
    assert ours == theirs


def test_metadata(sessions):
    ours, theirs = (session.get_modelmeta() for session in sessions)
    assert vars(ours) == {name: getattr(theirs, name) for name in vars(ours)}


@pytest.mark.parametrize("library", [planish, onnxruntime])
def test_options_of_either_library_set_the_threads(model, tmp_path, library):
    options = library.SessionOptions()
    options.intra_op_num_threads = 3
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    (tmp_path / "m.onnx").write_bytes(model)
    session = planish.InferenceSession(tmp_path / "m.onnx", sess_options=options)
    assert session._program._device.threads == 3
    assert session.get_session_options() is options


def test_a_provider_that_is_not_there_is_passed_over(model):
    with pytest.warns(UserWarning, match="'CoreMLExecutionProvider' is not available"):
        session = planish.InferenceSession(model, providers=[("CoreMLExecutionProvider", {})])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_a_gpus_settings_are_strings_with_its_number(model, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert planish.get_device() == "GPU"
    session = planish.InferenceSession(model, providers=[("CUDAExecutionProvider", {"tuned": 1})])
    settings = {"CUDAExecutionProvider": {"device_id": "0", "tuned": "1"}}
    assert session.get_provider_options() == settings | {"CPUExecutionProvider": {}}


@pytest.mark.parametrize("providers", ["CPUExecutionProvider", 5, [3], [("a",)], [("a", "b")]])
def test_bad_providers(model, providers):
    with pytest.raises(InputError, match="provider"):
        planish.InferenceSession(model, providers=providers)


def test_a_saved_program_keeps_its_code_and_metadata(model, sessions, tmp_path, monkeypatch):
    planish.compile(model).save(tmp_path / "m.planish")
    monkeypatch.delattr("planish.rewrite.driver.stages")
    session = planish.InferenceSession(tmp_path / "m.planish")
    assert_same(session.run(None, {"x": X}), sessions[1].run(None, {"x": X}))
    assert session.get_modelmeta() == sessions[0].get_modelmeta()


@pytest.mark.parametrize("library", [planish, onnxruntime])
def test_run_options_of_either_library(sessions, library):
    options = library.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert_same(sessions[0].run(["shape"], {"x": X}, options), [np.array([3, 2])])
    options.terminate = True
    with pytest.raises(planish.PlanishError, match="terminate"):
        sessions[0].run(None, {"x": X}, options)


@pytest.mark.parametrize("element_type", [np.float32, onnx.TensorProto.FLOAT])
def test_binding(sessions, element_type):
    def use(session):
        x, binding = X.copy(), session.io_binding()
        binding.bind_input("x", "cpu", 0, element_type, x.shape, x.ctypes.data)
        binding.bind_output("shape")
        binding.bind_output("y", "cpu", 0, element_type, x.shape, x.ctypes.data)
        for _ in range(2):
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
        return [x, *binding.copy_outputs_to_cpu()]

    assert_same(*map(use, sessions))


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (("cpu", 0, np.float32, [2, 3]), r"is float32\[3, 2\], but it is bound to float32\[2, 3\]"),
        (("cpu", 0, np.int32, [3, 2]), "bound to int32"),
        (("cpu", 0, None, [3, 2]), "needs a type"),
        (("cpu", 0, "wide", [3, 2]), "not an element type"),
        (("cpu", 0, object, [3, 2]), "cannot be bound"),
        (("dml", 0, np.float32, [3, 2]), "device"),
    ],
)
def test_a_bad_binding_writes_nothing(sessions, place, message):
    y, binding = np.zeros_like(X), sessions[0].io_binding()
    binding.bind_cpu_input("x", X)
    with pytest.raises(InputError, match=message):
        binding.bind_output("y", *place, y.ctypes.data)
        sessions[0].run_with_iobinding(binding)
    assert not y.any()


def test_what_is_missing_is_named(model, sessions):
    assert not hasattr(sessions[0], "get_tuning_results")
    with pytest.raises(planish.PlanishError, match="RunOptions has no 'add_active_adapter'"):
        planish.RunOptions().add_active_adapter(None)
    with pytest.raises(AttributeError, match="intra_op_threads"):
        planish.SessionOptions().intra_op_threads = 2
    with pytest.warns(UserWarning, match="no argument 'provider'"):
        planish.InferenceSession(model, provider="CUDAExecutionProvider", enable_fallback=0)


def adding():
    return parse("g (float[3, 2] x) => (float[3, 2] y) { y = Add(x, w) }", w=np.float32([10, 20]))


def with_external_data(folder):
    onnx.save(
        adding(), folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    return folder / "m.onnx"


def added_by(model, options):
    return planish.InferenceSession(model, options).run(None, {"x": X})[0][0] - X[0]


@pytest.mark.parametrize("library", [planish, onnxruntime])
def test_an_added_initializer_replaces_the_models(library, tmp_path):
    options, value = library.SessionOptions(), library.OrtValue.ortvalue_from_numpy(X[2])
    assert added_by(with_external_data(tmp_path), options).tolist() == [10, 20]
    options.add_initializer("w", value)
    options.add_initializer("of_another_model", value)
    for model in (adding().SerializeToString(), tmp_path / "m.onnx"):
        assert added_by(model, options).tolist() == [4, 5]
    options, value = library.SessionOptions(), library.OrtValue.ortvalue_from_numpy(X)
    options.add_initializer("w", value)
    with pytest.raises(InputError, match=r"is float32\[2\], but the options give float32\[3, 2\]"):
        added_by(adding(), options)


@pytest.mark.parametrize("library", [planish, onnxruntime])
@pytest.mark.parametrize("as_file", [False, True])
def test_external_initializers_are_used_or_refused_by_name(library, as_file, tmp_path):
    options, value = library.SessionOptions(), library.OrtValue.ortvalue_from_numpy(X[2])
    if as_file:
        options.add_external_initializers_from_files_in_memory(["w"], [X[2]], [8])
    else:
        options.add_external_initializers(["w"], [value])
    path = with_external_data(tmp_path)
    if library is onnxruntime:
        with pytest.raises(InputError, match="add_external_initializers"):
            added_by(path, options)
    else:
        assert added_by(path.read_bytes(), options).tolist() == [4, 5]


@pytest.mark.parametrize("library", [planish, onnxruntime])
def test_the_folder_of_external_data_may_be_named(library, tmp_path):
    options, key = library.SessionOptions(), "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    assert added_by(with_external_data(tmp_path).read_bytes(), options).tolist() == [10, 20]


def test_an_active_adapter_is_applied(sessions, tmp_path):
    path, saved = str(tmp_path / "a.onnx_adapter"), onnxruntime.AdapterFormat()
    saved.set_parameters({"w": onnxruntime.OrtValue.ortvalue_from_numpy(X[2])})
    saved.export_adapter(path)
    adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(path)
    options.add_active_adapter(adapter)
    assert_same(sessions[0].run(["y"], {"x": X}, options), [X * X[2]])
    with pytest.raises(InputError, match="LoRA adapter cannot be applied"):
        planish.InferenceSession(adding()).run(None, {"x": X}, options)


@pytest.mark.parametrize("library", [planish, onnxruntime])
def test_the_files_that_options_ask_for(library, tmp_path):
    options, copy = library.SessionOptions(), tmp_path / "copy.onnx"
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.optimized_model_filepath = str(copy)
    session = planish.InferenceSession(adding(), options)
    session.run(None, {"x": X})
    profile = Path(session.end_profiling())
    names = [event["name"] for event in json.loads(profile.read_text())]
    assert names == ["session_initialization", "model_run"]
    assert onnx.load(copy) == adding()
    assert set(tmp_path.iterdir()) == {copy, profile}
    with pytest.raises(InputError, match="optimized_model_filepath"):
        planish.InferenceSession(with_external_data(tmp_path), options)


@pytest.mark.parametrize("library", [planish, onnxruntime])
def test_terminate_stops_an_asynchronous_run(library):
    model = parse("""g (int64 trips, float[1] x) => (float[1] y) {
        y = Loop(trips, , x) <body = step (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
            on = Identity(go) b = Cos(a)
        }>
    }""")
    session, options, calls = planish.InferenceSession(model), library.RunOptions(), queue.Queue()

    def start(trips):
        feeds = {"trips": np.array(trips), "x": np.float32([0])}
        session.run_async(None, feeds, lambda *given: calls.put(given), trips, options)

    start(1)
    assert calls.get(timeout=60) == ([1], 1, "")
    start(1 << 60)
    with pytest.raises(queue.Empty):
        calls.get(timeout=0.2)
    options.terminate = True
    outputs, _, error = calls.get(timeout=60)
    assert not outputs and "terminate" in error


@pytest.mark.parametrize("library", [planish, onnxruntime])
def test_values_of_either_library(sessions, library):
    x = library.OrtValue.ortvalue_from_numpy(X.copy())
    y = library.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32)
    binding = sessions[0].io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    x.update_inplace(-X)
    sessions[0].run_with_iobinding(binding)
    for got in (*sessions[0].run_with_ort_values(["y"], {"x": x}), *binding.get_outputs()):
        assert_same(got.numpy(), y.numpy())
        for name in ("shape", "data_type", "element_type", "device_name", "is_tensor"):
            assert getattr(got, name)() == getattr(y, name)()
    assert_same(y.numpy(), -X * np.float32([3, 4]))
    assert binding.copy_outputs_to_cpu()[0].flags.owndata


def test_none_is_skipped_and_any_object_is_a_string(sessions):
    assert_same(*(session.run(None, {"x": X, "w": None, "z": None}) for session in sessions))
    session = planish.InferenceSession(parse("g (string[n] x) => (y) { y = Identity(x) }"))
    for fed in (np.array(["1", np.nan], object), [1, "nan"]):
        assert session.run(None, {"x": fed})[0].tolist() == ["1", "nan"]


def test_unknown_names(sessions):
    with pytest.raises(InputError, match=r"such as \['shape'\]"):
        sessions[0].run("shape", {"x": X})
    with pytest.raises(InputError, match="unknown output 'z'"):
        sessions[0].run(["z"], {"x": X})
    with pytest.raises(InputError, match="unknown input 'z'"):
        sessions[0].run(None, {"x": X, "z": X})


def test_magika_identifies_files_as_it_does_on_onnxruntime(monkeypatch):
    from magika import Magika

    files = [Path(__file__), Path(__file__).parents[3] / "pyproject.toml", Path(sys.executable)]
    want = Magika().identify_paths([path.resolve() for path in files])
    monkeypatch.setattr(onnxruntime, "InferenceSession", planish.InferenceSession)
    magika = Magika()
    got = magika.identify_paths([path.resolve() for path in files])
    assert isinstance(magika._onnx_session, planish.InferenceSession)
    assert [x.output.label for x in got] == [x.output.label for x in want]
    assert got[0].output.label == "python"
    assert [x.score for x in got] == pytest.approx([x.score for x in want], abs=1e-4)
