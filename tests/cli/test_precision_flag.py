"""--precision reaches planish from every command that compiles."""

import json

import numpy as np
import pytest
from support.arrays import noise
from support.narrowing import rounded

X, W = noise(5, 32), noise(32, 32, seed=1)


@pytest.fixture
def model(save, tmp_path):
    np.savez(tmp_path / "in.npz", x=X)
    return save("g (float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=W)


def test_run_and_compile(cli, model):
    assert cli("compile", model, "-o", "half.planish", "--precision", "float16").status == 0
    assert cli("compile", model, "-o", "plain.planish").status == 0
    flag = ("--precision", "float16")
    for named in [(model, *flag), ("half.planish",), ("plain.planish", *flag)]:
        assert cli("run", *named, "--inputs", "in.npz", "-o", "out.npz").status == 0
        np.testing.assert_allclose(np.load("out.npz")["y"], X @ rounded(W, "float16"), atol=1e-5)


def test_verify_allows_for_the_rounding(cli, model):
    verify = ("verify", model, "--against", "float64", "--precision", "bfloat16")
    assert cli(*verify).status == 0
    strict = cli(*verify, "--rtol", "1e-4", "--repro", "fault")
    assert strict.status == 1
    assert "--precision bfloat16" in strict.out


def test_bench(cli, model, tmp_path):
    quick = ("--rounds", 3, "--seconds", 0, "--json", "times.json")
    assert cli("bench", model, "--precision", "bfloat16", *quick).status == 0
    [record] = json.loads((tmp_path / "times.json").read_text())["records"]
    assert record["accuracy"]["matches"]
    assert record["accuracy"]["error"] > 1e-4


def test_inspect(cli, model):
    assert "float16" not in cli("inspect", model, "--ir").out
    assert (
        "float16" in cli("inspect", model, "--precision", "float16", "--ir", "narrow_matmuls").out
    )
