"""A model file that was compiled before starts from the cache, and never from a stale entry."""

import os
import stat

import onnx
import pytest
from support.arrays import assert_same, noise
from support.onnx_text import parse

import planish
from planish.backends.backend import Backend
from planish.frontends import custom_operators
from planish.jit.compiler import open_source

TEXT = "g (float[n, 64] x, float[m, 600] z) => (y) { a = MatMul(x, w) y = Add(a, z) }"
X, Z = noise(3, 64), noise(3, 600, seed=2)


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANISH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(custom_operators, "registered", set())
    counted, build = [], Backend.build
    monkeypatch.setattr(Backend, "build", lambda *given: counted.append(1) or build(*given))
    return counted


def write(path, seed, external=False):
    model, options = parse(TEXT, w=noise(64, 600, seed=seed)), {"location": "weights"}
    path.with_name("weights").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, **options)
    for file in path.parent.iterdir():
        os.utime(file, ns=(0, 0))
    return path


def check(program, seed, rows=3, tolerance=1e-4):
    result = program.run({"x": X, "z": Z[:rows]})["y"]
    assert_same(result, X @ noise(64, 600, seed=seed) + Z[:rows], tolerance)


@pytest.mark.parametrize("external", [False, True])
def test_only_a_changed_file_is_compiled_again(tmp_path, builds, external):
    for seed, count in [(0, 1), (0, 1), (1, 2), (1, 2)]:
        check(planish.compile(write(tmp_path / "m.onnx", seed, external)), seed)
        assert len(builds) == count


def test_each_option_has_its_own_entry(tmp_path, builds):
    path = write(tmp_path / "m.onnx", 0)
    options = [{}, {"outputs": ["a"]}, {"shapes": {"x": (3, 64)}}, {"quantize": "int8"}]
    for _ in range(2):
        programs = [planish.compile(path, **each) for each in options]
        assert len(builds) == len(options)
        assert [x.outputs[0].name for x in programs] == ["y", "a", "y", "y"]
        assert [x.inputs[0].shape[0] for x in programs] == ["n", "n", 3, "n"]


@pytest.mark.parametrize("external", [False, True])
def test_a_cached_program_outlives_its_files(tmp_path, external):
    planish.compile(path := write(tmp_path / "m.onnx", 0, external))
    program = planish.compile(path)
    path.unlink()
    write(path, 1, external)
    check(program, 0, rows=1)
    program.save(tmp_path / "m.planish")
    check(planish.load(tmp_path / "m.planish"), 0)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_entries_are_private_and_hold_no_large_weight(tmp_path):
    planish.compile(write(tmp_path / "m.onnx", 0))
    planish.compile(parse(TEXT, w=noise(64, 600, seed=5)).SerializeToString())
    assert len([*tmp_path.glob("cache/executables/*")]) == 1
    for path in [tmp_path / "cache", *tmp_path.glob("cache/**/*")]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
        for seed in (0, 5) if path.is_file() else ():
            assert noise(64, 600, seed=seed)[9, :4].tobytes() not in path.read_bytes()


def test_a_warm_start_imports_no_reader_and_no_compiler(layers, python):
    script = """
        planish.InferenceSession("model.onnx").run(None, {"x": np.ones((2, 96), np.float32)})
        print(*sys.modules)
    """
    libraries = ("onnx", "google._upb", "llvmlite.binding", "ml_dtypes")
    unwanted = (*libraries, *(f"planish.{part}" for part in ("passes", "ops", "backends")))
    assert "ml_dtypes" not in python(script).split()
    assert not [name for name in python(script).split() if name.startswith(unwanted)]


def test_the_command_line_shows_and_clears_it(tmp_path, cli, builds):
    planish.compile(path := write(tmp_path / "m.onnx", 0))
    (note := tmp_path / "cache/cpu/notes.txt").write_text("mine")
    assert "whole programs 1" in " ".join(cli("cache").out.split())
    assert "whole programs 0" in " ".join(cli("cache", "--clear").out.split())
    assert [x for x in tmp_path.glob("cache/**/*") if x.is_file()] == [note]
    check(planish.compile(path), 0)


def test_outputs_that_were_read_early_still_learn_their_shapes(tmp_path):
    onnx.save(parse("g (float[n, 3] x) => (y) { y = Neg(x) }"), tmp_path / "model.onnx")
    source = open_source(tmp_path / "model.onnx", None, None)
    assert source.outputs[0].shape is None
    source.build(None)
    assert source.outputs[0].shape == ("n", 3)
