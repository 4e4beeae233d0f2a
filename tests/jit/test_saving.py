import os

import ml_dtypes
import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.built import Built
from support.onnx_text import parse

import planish
from planish.backends.backend import Backend
from planish.errors import DeviceError, InputError, ModelError
from planish.executable.cpu.target import Target, host_target
from planish.executable.saved import objects
from planish.frontends import read
from planish.jit.compiler import compile_source
from planish.rewrite import driver
from planish.runtime.cpu.device import CpuDevice

CONTROL = """
g (float[n, 3] x, int64 trips, bool flag, string[k] words) => (y, z, shouted, parts) {
    y, z = Loop(trips, , x) <body = b (int64 i, bool go, float[n, 3] a) => (go_on, next, total) {
        go_on = Identity(go)
        next = If(flag) <
            then_branch = t () => (r) { r = local.Scaled <factor = -1.5> (a) },
            else_branch = e () => (r) { r = local.Scaled(x) }
        >
        total = ReduceSum <keepdims = 0> (next)
    }>
    suffix = Constant <value = string[1] {"!"}> ()
    shouted = StringConcat(words, suffix)
    parts = SplitToSequence <axis = 1> (x)
}
<domain: "local", opset_import: ["": 21]>
Scaled <factor: float = 0.25> (a) => (b) {
    k = Constant <value_float: float = @factor> ()
    b = Mul(a, k)
}
"""
CONTROL_FEEDS = {
    "x": np.arange(6, dtype=np.float32).reshape(2, 3),
    "trips": np.array(2),
    "flag": np.array(True),
    "words": np.array(["a", "é"], object),
}
FED_AXES = "g (float[a, b] x, int64[1] axes) => (y) { y = ReduceSum <keepdims = 0> (x, axes) }"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.planish"


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows whenever the passes run."""
    calls, stages = [], driver.stages
    monkeypatch.setattr(driver, "stages", lambda *given: calls.append(1) or stages(*given))
    return calls


@pytest.fixture(params=["native", "recompiled"])
def reloaded(request, path, monkeypatch, compiles):
    def reload(program):
        program.save(path)
        if request.param == "recompiled":
            monkeypatch.setattr(objects, "fingerprint", lambda: "another release")
        compiles.clear()
        loaded = planish.load(path)
        assert bool(compiles) == (request.param == "recompiled")
        assert (loaded.inputs, loaded.outputs) == (program.inputs, program.outputs)
        return loaded

    return reload


def assert_agree(program, other, feeds, tolerance=0):
    got, want = program.run(feeds), other.run(feeds)
    assert list(got) == list(want)
    assert_same([*got.values()], [*want.values()], tolerance)


def test_needs_no_other_file(layers, reloaded):
    program = planish.compile(layers)
    layers.unlink()
    loaded = reloaded(program)
    for rows in (0, 1, 70):
        assert_agree(loaded, program, {"x": noise(rows, 96)})
    with pytest.raises(InputError, match="shape"):
        loaded.run({"x": noise(2, 95)})


def test_control_flow_functions_strings_and_sequences(reloaded):
    program = planish.compile(parse(CONTROL))
    loaded = reloaded(program)
    for flag in (True, False):
        assert_agree(loaded, program, CONTROL_FEEDS | {"flag": np.array(flag)})


def test_keeps_shapes_and_outputs(layers, reloaded):
    program = planish.compile(layers, shapes={"x": (5, 96)}, outputs=["b"])
    loaded = reloaded(program)
    assert_agree(loaded, program, {"x": noise(5, 96)})
    with pytest.raises(InputError, match=r"expected \[5, 96\]"):
        loaded.run({"x": noise(6, 96)})


def test_odd_weights_and_attributes(save, reloaded):
    model = save(
        """g (float[2] x, float[2] bias) => (y, z, e, t) {
            a = Cast <to = 1> (narrow)
            b = Cast <to = 1> (nibbles)
            big = Constant <value_floats = [inf, -0.0]> ()
            y = Sum(x, a, b, bias)
            z = Div(x, big)
            e = Identity(empty)
            t = Identity(truth)
        }""",
        narrow=np.array([1.5, -3], ml_dtypes.bfloat16),
        nibbles=np.array([-8, 7], ml_dtypes.int4),
        bias=np.float32([1, 2]),
        empty=np.zeros((0, 3), np.float32),
        truth=np.array(True),
    )
    program = planish.compile(model)
    loaded = reloaded(program)
    assert_agree(loaded, program, {"x": noise(2)})
    assert_agree(loaded, program, {"x": noise(2), "bias": noise(2, seed=1)})
    loaded.run({"x": noise(2)})["t"][...] = False
    assert loaded.run({"x": noise(2)})["t"]


def test_faults_name_their_node(reloaded):
    model = parse("g (float[4] x, int64[n] at) => (picked) { picked = Gather(x, at) }")
    with pytest.raises(planish.PlanishError, match="out of range in 'picked'"):
        reloaded(planish.compile(model)).run({"x": noise(4), "at": np.array([4])})


def test_keeps_every_variant_and_makes_more(path, compiles):
    program, x = planish.compile(parse(FED_AXES)), noise(3, 4)
    program.save(path)
    assert_agree(planish.load(path), program, {"x": x, "axes": np.array([0])})
    program.run({"x": x, "axes": np.array([1])})
    program.save(path)
    compiles.clear()
    loaded = planish.load(path)
    for axis, count in [(0, 0), (1, 0), (-2, 1)]:
        assert_same(loaded.run({"x": x, "axes": np.array([axis])})["y"], x.sum(axis))
        assert len(compiles) == count


def test_code_that_needs_more_of_the_processor_is_not_used(layers, path, compiles):
    host = host_target()
    later = Target.describe(host.triple, host.cpu, f"{host.features},+not-yet-invented")
    compile_source(read(layers, None, None), CpuDevice(1, later)).save(path)
    compiles.clear()
    loaded = planish.load(path)
    assert compiles
    assert_agree(loaded, planish.compile(layers), {"x": noise(3, 96)})


def test_loaded_program_can_be_saved_over_its_own_file(layers, path):
    program = planish.compile(layers)
    program.save(path)
    before, loaded = path.read_bytes(), planish.load(path, threads=1)
    loaded.save(path)
    assert len(path.read_bytes()) == len(before)
    for each in (loaded, planish.load(str(path), "cpu", 3), planish.compile(path)):
        assert_agree(each, program, {"x": noise(40, 96)})


def test_weights_that_are_read_as_they_are_are_stored_once(save, path):
    table = noise(4000, 64)
    model = save("g (int64[n] ids) => (y) { y = Gather(table, ids) }", table=table)
    planish.compile(model).save(path)
    assert path.stat().st_size < 1.1 * table.nbytes
    assert_same(planish.load(path).run({"ids": np.array([7, 3999])})["y"], table[[7, 3999]], 0)


def test_loading_imports_no_compiler(layers, path, python):
    planish.compile(layers).save(path)
    modules = python("""
        planish.load("model.planish").run({"x": np.ones((2, 96), np.float32)})
        print(*sys.modules)
    """).split()
    back_end = (f"planish.backends.cpu.{part}" for part in ("passes", "schedules", "codegen"))
    unwanted = ("onnx", "google", "planish.passes", "planish.ops", *back_end)
    assert "planish.jit.loader" in modules
    assert not [name for name in modules if name.startswith(unwanted)]


def test_recompiling_needs_no_onnx(layers, path, python):
    planish.compile(layers).save(path)
    script = """
        sys.modules["onnx"] = None
        print(planish.compile("model.planish").run({"x": np.ones((2, 96), np.float32)})["y"].shape)
    """
    assert python(script) == "(2, 96)"


@pytest.mark.parametrize("kind", ["os.system", "ir.host.pack", "ir.dims.Any", "ir.dims.evaluate"])
def test_only_listed_classes_are_made(kind):
    with pytest.raises(ModelError, match="cannot hold"):
        objects.restore([[kind, "true"]])


def test_bad_arguments(layers, path, tmp_path):
    program = planish.compile(layers)
    program.save(path)
    os.mkfifo(tmp_path / "pipe")
    for bad in (tmp_path, tmp_path / "no" / "folder", tmp_path / "pipe", None, "a\0b"):
        with pytest.raises(InputError):
            program.save(bad)
        with pytest.raises(planish.PlanishError):
            planish.load(bad)
    with pytest.raises(ModelError, match="not a saved planish program"):
        planish.load(layers)
    with pytest.raises(DeviceError, match="unknown device"):
        planish.load(path, "tpu")
    with pytest.raises(InputError, match="threads"):
        planish.load(path, threads=0)
    with pytest.raises(InputError, match="cannot be changed"):
        planish.compile(path, outputs=["b"])
    with pytest.raises(InputError, match="cannot be saved"):
        Built(lambda x: x, x=[1]).program().save(path)


def test_failed_save_leaves_the_old_file(layers, path, python):
    planish.compile(layers, outputs=["a"]).save(path)
    before = path.read_bytes()
    said = python("""
        import resource
        program = planish.compile("model.onnx")
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            program.save("model.planish")
        except planish.PlanishError as error:
            print(error)
    """)
    assert said.startswith("cannot write 'model.planish'")
    assert path.read_bytes() == before
    assert sorted(os.listdir(path.parent)) == ["model.onnx", "model.planish"]


@pytest.mark.parametrize("length", [0, 100, None])
def test_writing_into_a_loaded_file_changes_no_result(layers, path, length):
    program = planish.compile(layers)
    program.save(path)
    loaded = planish.load(path)
    path.write_bytes(bytes(path.stat().st_size if length is None else length))
    assert_agree(loaded, program, {"x": noise(3, 96)})


def test_weights_are_mapped_if_asked(layers, path):
    planish.compile(layers).save(path)
    [variant] = planish.load(path, mmap=True)._variants
    assert not any(x.flags.writeable for x in variant.weights.values())


def test_file_written_during_a_compile_is_an_error(path, monkeypatch):
    planish.compile(parse(FED_AXES)).save(path)
    loaded, build = planish.load(path), Backend.build

    def interrupted(*arguments):
        with path.open("ab") as file:
            file.write(b"more")
        return build(*arguments)

    monkeypatch.setattr(Backend, "build", interrupted)
    with pytest.raises(ModelError, match="has changed"):
        loaded.run({"x": noise(2, 2), "axes": np.array([0])})


def test_file_written_into_is_not_compiled_from(path):
    planish.compile(parse(FED_AXES)).save(path)
    loaded = planish.load(path)
    with path.open("ab") as file:
        file.write(b"more")
    with pytest.raises(ModelError, match="has changed"):
        loaded.run({"x": noise(2, 2), "axes": np.array([0])})


def test_gpu_program_opens_on_either_device(layers, path, python):
    pytest.importorskip("triton")
    script = """
        feeds = {"x": np.ones((2, 96), np.float32)}
        planish.compile("model.onnx", "cuda").save("model.planish")
        loaded = planish.load("model.planish")
        on_cpu = planish.load("model.planish", "cpu").run(feeds)["y"]
        print(loaded._device.name, np.allclose(loaded.run(feeds)["y"], on_cpu, atol=1e-5))
    """
    assert python(script, TRITON_INTERPRET="1") == "cuda:0 True"
