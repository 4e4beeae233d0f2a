"""Starting from the kernel cache or from a saved file, and the command line."""

import numpy as np
import onnx
import pytest
import torch
from support.built import assert_close
from support.onnx_text import parse

import planish
from planish.cli.main import main

# On a card, the matmul is big enough to be autotuned.
WIDTH = 256 if torch.cuda.is_available() else 16
TABLE, W = np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH)).astype(np.float16) / 4
IDS = np.arange(WIDTH // 2)


@pytest.fixture
def model(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(gpu.hardware.target.interpreted)))
    monkeypatch.setenv("PLANISH_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    model = parse(
        """g (int64[n] ids) => (float16[n, m] y) {
        rows = Gather(table, ids)  hidden = MatMul(rows, w)  y = Softmax(hidden)
    }""",
        table=TABLE,
        w=W,
    )
    onnx.save(model, "model.onnx")
    return "model.onnx"


def assert_right(y, ids):
    weights = np.exp(TABLE[ids].astype(np.float32) @ W)
    assert_close(y, (weights / weights.sum(1, keepdims=True)).astype(np.float16), 2e-3)


def forbid_compiling(gpu, monkeypatch):
    def compile_none(sources, _target):
        assert not sources
        return []

    monkeypatch.setattr("planish.backends.gpu.build.compile_all", compile_none)
    monkeypatch.setattr(type(gpu.hardware), "seconds", None)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_saved_program_compiles_and_tunes_nothing(gpu, model, is_fixed, monkeypatch):
    program = planish.compile(model, "cuda", {"ids": IDS.shape} if is_fixed else None)
    before = program.run({"ids": IDS})["y"]
    program.save("model.planish")
    monkeypatch.setenv("PLANISH_CACHE", "empty")
    with monkeypatch.context() as patch:
        forbid_compiling(gpu, patch)
        patch.setattr("planish.rewrite.driver.stages", None)
        planish.load("model.planish").save("again.planish")
        loaded = planish.load("again.planish")
        for _ in range(3):
            with pytest.raises(planish.PlanishError, match="index out of range"):
                loaded.run({"ids": IDS + WIDTH - 1})
            np.testing.assert_array_equal(loaded.run({"ids": IDS})["y"], before)
    assert_right(before, IDS)
    assert_right(planish.load("model.planish", "cpu").run({"ids": IDS})["y"], IDS)


def test_a_warm_cache_compiles_and_tunes_nothing(card, model, monkeypatch):
    planish.compile(model, "cuda", {"ids": IDS.shape}).run({"ids": IDS})
    forbid_compiling(card, monkeypatch)
    assert_right(planish.compile(model, "cuda", {"ids": IDS.shape}).run({"ids": IDS})["y"], IDS)


def test_compile_and_run(model):
    np.savez("in.npz", ids=IDS[:7])
    assert main(["compile", model, "-o", "model.planish", "--device", "cuda"]) == 0
    assert main(["run", "model.planish", "--inputs", "in.npz", "-o", "out.npz"]) == 0
    assert_right(np.load("out.npz")["y"], IDS[:7])


def test_profile(card, model, capfd):
    assert main(["inspect", model, "--profile", "--device", "cuda"]) == 0
    assert "memory" in capfd.readouterr().out
