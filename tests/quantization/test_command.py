import errno
import os
import re

import numpy as np
import onnx
import pytest
from support.arrays import noise
from support.onnx_text import parse
from support.quantizing import mlp, operators, weights_in

import planish
from planish.quantization.onnx import writing

X = noise(8, 48)


@pytest.fixture
def model(save):
    return save(mlp())


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def test_it_prints_size_speed_and_error(cli, model, out):
    np.savez("in.npz", x=X.astype(np.float64) / 3)
    outcome = cli("quantize", model, "--to", "int8", "-o", out, "--calibration", "in.npz")
    assert outcome.status == 0
    assert re.search(r"size +20.\d KiB +6.\d+ KiB +3.\d+x smaller", outcome.out)
    assert re.search(r"time +[\d.]+ [um]s +[\d.]+ [um]s", outcome.out)
    assert re.search(r"error +0 +0.0\d+ +cosine 0.999", outcome.out)
    assert operators(out)["QuantizeLinear"] == 2


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({}, "missing input 'x'"),
        ({"x": X[:0]}, "input 'x' is empty"),
        ({"image": X}, "unknown input 'image', missing input 'x'; the model takes 'x': float32"),
        ({"x": np.where(X[2, 5] == X, np.nan, X)}, "input 'x' holds NaN, first at [2, 5]"),
        ({"x": np.where(X[2, 5] == X, np.inf, X)}, "'x' holds NaN or infinity"),
        ({"x": X[:, :7]}, "input 'x' has shape [8, 7], expected [batch, 48]"),
        ({"x": X.astype(str)}, "input 'x' has dtype"),
    ],
)
def test_bad_calibration_data_is_named(cli, model, out, tmp_path, arrays, cause):
    np.savez("in.npz", **arrays)
    before = contents(tmp_path)
    outcome = cli("quantize", model, "--to", "int8", "-o", out, "--calibration", "in.npz")
    assert outcome.status == 2
    assert "calibration data" in outcome.err and cause in outcome.err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"calibration": iter([])}, "calibration data is empty"),
        ({"calibration": X}, "paths or dicts of arrays, not ndarray"),
        ({"to": "int3"}, "to must be one of"),
        ({"method": "entropy"}, "method must be one of"),
        ({"block_size": 0}, "block_size must be"),
        ({"max_error": float("nan"), "inputs": {"x": X}}, "max_error must be"),
        ({"max_error": 0.1}, "needs real inputs"),
    ],
)
def test_bad_arguments_are_named(out, options, cause):
    with pytest.raises(planish.PlanishError, match=cause):
        planish.quantize(mlp(), out, **{"to": "int8", **options})


def test_samples_may_be_stacked_for_a_fixed_batch(out):
    model = parse("g (float[1, 48] x) => (float[1, 8] y) { y = MatMul(x, w) }", 17, w=noise(48, 8))
    for data in ({"x": X}, {"x": X[:, None]}, ({"x": row[None]} for row in X)):
        planish.quantize(model, out, to="int8", calibration=data, method="minmax")
        scale, _ = (w for w in weights_in(out).values() if w.ndim == 0)
        assert scale == pytest.approx(np.ptp(X) / 255)


@pytest.mark.parametrize("output", ["m.onnx", "./m.onnx", "soft", "hard", "w.data", "w", "in.npz"])
def test_no_input_is_overwritten(cli, tmp_path, output):
    onnx.save(mlp(), "m.onnx", save_as_external_data=True, location="w.data")
    np.savez("in.npz", x=X)
    os.symlink("m.onnx", "soft")
    os.link("m.onnx", "hard")
    before = contents(tmp_path)
    outcome = cli("quantize", "m.onnx", "--to", "int8", "-o", output, "--calibration", "in.npz")
    assert outcome.status == 2 and "would overwrite the input" in outcome.err
    assert contents(tmp_path) == before


def test_a_failed_run_leaves_the_folder_as_it_was(cli, model, out, tmp_path, monkeypatch):
    np.savez("in.npz", x=X)
    out.write_text("an older file")
    before = contents(tmp_path)
    command = ("quantize", model, "--to", "int8", "-o", out, "--inputs", "in.npz")
    outcome = cli(*command, "--max-error", 1e-6)
    assert (
        outcome.status == 1 and "no layer can be quantised within an error of 1e-06" in outcome.err
    )
    assert contents(tmp_path) == before

    def fill_the_disk(data, *_):
        data.write(b"half of a tensor")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writing, "_MOST_BYTES_INSIDE", 0)
    monkeypatch.setattr(writing, "_stored", fill_the_disk)
    outcome = cli(*command)
    assert outcome.status == 2 and "No space left" in outcome.err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["logits", "y"])
def test_a_much_worse_model_fails_and_says_why(cli, save, out, name):
    """The logits have an offset that hides their error, and are known by their name or width."""
    text = f"""g (int64[n] ids, float[n, 32] x) => (float[n, 512] {name}) {{
        rows = Gather(table, ids)  h = Add(rows, x)  {name} = Gemm(h, w, offset)
    }}"""
    w, x = noise(32, 512), np.zeros((8, 32), np.float32)
    w[0], x[:, 0] = 0, 300
    model = save(text, table=noise(512, 32, seed=1), w=w, offset=np.full(512, 1e3, np.float32))
    np.savez("in.npz", ids=np.arange(8), x=x)
    command = ("quantize", model, "--to", "int8", "-o", out, "--inputs", "in.npz")
    outcome = cli(*command)
    assert outcome.status == 1 and f"logits {name!r} give have a KL divergence" in outcome.err
    assert not out.exists()
    outcome = cli(*command, "--max-error", "inf")
    assert outcome.status == 0 and "KL divergence" in outcome.out and out.exists()
    assert float(re.search(r"cosine ([\d.]+)", outcome.out)[1]) < 0.9


def test_a_large_error_in_any_output_is_refused(out):
    text = "g (float[n, 48] x) => (float[n, 8] y) { a = MatMul(x, w) y = Sin(a) }"
    with pytest.raises(planish.PlanishError, match="'y' has a relative error of"):
        planish.quantize(parse(text, w=noise(48, 8) * 100), out, to="int8")
    assert not out.exists()


def test_a_random_model_is_not_refused_for_its_own_noise(out):
    text = """g (float[n, 48] x) => (float[n, 64] y) {
        a = MatMul(x, w)  r = RandomNormalLike(a)  y = Add(a, r)
    }"""
    assert planish.quantize(parse(text, w=noise(48, 64) / 7), out, to="int8").error > 0.5


def test_weights_that_float16_cannot_hold_are_named_as_the_cause(out):
    with pytest.raises(planish.PlanishError, match="within the range of float16"):
        planish.quantize(mlp(w=noise(48, 80) * 1e6, v=noise(16, 80) * np.inf), out, to="float16")


def test_a_model_that_would_give_nan_is_not_written(out):
    model = parse(
        "g (float[n, 2] x) => (float[n, 1] y) { p = MatMul(x, w) y = Log(p) }",
        17,
        w=np.array([[1], [1e-5]], np.float32),
    )
    with pytest.raises(planish.PlanishError, match="'y' gets NaN or infinity"):
        planish.quantize(model, out, to="int8", inputs={"x": np.eye(2, dtype=np.float32)})
    assert not out.exists()
