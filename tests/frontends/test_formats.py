import shutil
from pathlib import Path

import numpy as np
import pytest

import planish
from planish.frontends import read
from planish.frontends.formats import framework_of
from planish.tools.engines.job import Job
from planish.tools.programs import open_program

HERE = Path(__file__).parent
NEGATE = "g (float[n] x) => (y) { y = Neg(x) }"


def ports(path):
    source = read(path, None, None)
    return source.inputs, source.outputs


@pytest.mark.parametrize("name", ["MODEL.PB", "model", "model.onnx"])
def test_a_frozen_graph_under_any_name(tmp_path, name):
    original = HERE / "tensorflow/data/frozen.pb"
    assert ports(shutil.copy(original, tmp_path / name)) == ports(original)


@pytest.mark.parametrize(("name", "given"), [("SAVED_MODEL.PB", ""), ("graph.pb", "graph.pb")])
def test_a_saved_model_under_another_name(tmp_path, name, given):
    folder = shutil.copytree(original := HERE / "tensorflow/data/version_1", tmp_path / "model")
    (folder / "saved_model.pb").rename(folder / name)
    assert ports(folder / given) == ports(original)


@pytest.mark.parametrize(
    "names", [("NET-SYMBOL.JSON", "NET-0000.PARAMS"), ("net.json", "net.params")]
)
def test_mxnet_files_under_other_names(tmp_path, names):
    originals = [HERE / "mxnet/data" / name for name in ("lstm-symbol.json", "lstm-0000.params")]
    paths = [shutil.copy(old, tmp_path / new) for old, new in zip(originals, names, strict=True)]
    assert ports(paths[0]) == ports(paths[1]) == ports(originals[0])


@pytest.mark.parametrize("name", ["MODEL.ONNX", "model", "model.pt2", "saved_model.pb"])
def test_onnx_under_any_name(save, name):
    path = save(NEGATE)
    assert framework_of(path.rename(path.with_name(name))) is None


def test_only_its_name_lets_a_saved_program_run_its_code(save, tmp_path, monkeypatch):
    program = planish.compile(save(NEGATE))
    loaded, load = [], planish.load
    monkeypatch.setattr(planish, "load", lambda *given: loaded.append(given[0]) or load(*given))
    for name in ("a.PLANISH", "a", "a.bin"):
        program.save(path := str(tmp_path / name))
        assert open_program(Job(path)).run({"x": np.float32([2])})["y"] == [-2]
    assert loaded == [str(tmp_path / "a.PLANISH")]
    program.save(tmp_path / "a.onnx")
    with pytest.raises(planish.PlanishError, match=r"rename it to end in \.planish"):
        planish.compile(tmp_path / "a.onnx")


@pytest.mark.parametrize("name", ["model.onnx", "model"])
def test_only_its_name_lets_an_archive_of_pickles_be_opened(tmp_path, name):
    np.savez(tmp_path / "a.npz", x=0)
    with pytest.raises(planish.PlanishError, match=r"rename it to end in \.pt2"):
        planish.compile((tmp_path / "a.npz").rename(tmp_path / name))
