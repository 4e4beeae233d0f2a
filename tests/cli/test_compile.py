import numpy as np
import pytest
from support.arrays import noise

import planish

DENSE = "g (float[n, 20] x) => (y) { y = MatMul(x, w) }"


@pytest.mark.parametrize("target", [None, "native", "x86-64", "znver4", "aarch64-linux-gnu"])
def test_file_runs_here_whatever_it_was_compiled_for(cli, save, target):
    x, w = noise(3, 20), noise(20, 30)
    flags = ["--target", target] if target else []
    outcome = cli("compile", save(DENSE, w=w), "-o", "out.planish", *flags)
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.out.startswith("out.planish: ")
    np.testing.assert_allclose(planish.load("out.planish").run({"x": x})["y"], x @ w, atol=1e-5)


def test_other_commands_take_the_file(cli, save):
    model = save(DENSE, w=noise(20, 30))
    cli("compile", model, "-o", "out.planish", "--shape", "x=4,20")
    model.unlink()
    assert "[4, 30]" in cli("run", "out.planish").out
    assert "MatMul" in cli("inspect", "out.planish").out
    assert cli("verify", "out.planish").status == 0
    assert cli("bench", "out.planish", "--seconds", 0).status == 0
    assert cli("compile", "out.planish", "-o", "again.planish", "--target", "aarch64").status == 0


def test_structure_that_depends_on_inputs(cli, save):
    model = save("g (float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }")
    assert "depends on its inputs" in cli("compile", model, "-o", "out.planish").err
    np.savez("in.npz", x=noise(2, 3), axes=np.array([1]))
    assert cli("compile", model, "-o", "out.planish", "--inputs", "in.npz").err == ""
    assert len(planish.load("out.planish")._variants) == 1


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "--output"),
        (["-o", "no/out.planish"], "no folder"),
        (["-o", "model.onnx"], "would overwrite the input"),
        (["-o", "out.planish", "--target", "z80"], "unknown target 'z80'"),
        (["-o", "out.planish", "--target", "native", "--device", "cuda"], "cannot go with"),
        (["-o", "out.planish", "--shape", "x=4,21"], "cannot be [4, 21]"),
    ],
)
def test_bad_flags(cli, save, flags, complaint):
    outcome = cli("compile", save(DENSE, w=noise(20, 30)), *flags)
    assert outcome.status == 2
    assert complaint in outcome.err
