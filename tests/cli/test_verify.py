import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from planish.ir import expr

NETWORK = """g (float[n, 8] x) => (float[n, 8] first, float[n, 8] last) {
    [mix1] a = MatMul(x, w)
    [bend1] b = Tanh(a)
    [mix2] c = MatMul(b, w)
    half = Constant <value_float = 0.5> ()
    [scale] d = Mul(c, half)
    [bend2] e = Sigmoid(d)
    [skip] f = Add(e, b)
    [mix3] first = MatMul(f, w)
    [other] last = Neg(x)
}"""
RELU = "g (float[4] x) => (float[4] y) { y = Relu(x) }"


@pytest.fixture
def network(save):
    return save(NETWORK, w=np.random.default_rng(0).normal(size=(8, 8)).astype("f"))


def operators(path):
    onnx.checker.check_model(path, full_check=True)
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("reference", ["onnxruntime", "float64"])
def test_a_match_reports_every_output(cli, network, reference):
    outcome = cli("verify", network, "--against", reference)
    assert (outcome.status, outcome.err) == (0, "")
    rows = [line.split() for line in outcome.out.splitlines() if line.endswith(" ok")]
    assert [row[0] for row in rows] == ["first", "last"]


def test_tolerances_can_be_set(cli, network, plant):
    assert cli("verify", network, "--against", "float64", "--rtol", 0).status == 1
    plant("simplify", ["mix3"], lambda x: x + 0.25)
    assert cli("verify", network, "--against", "float64", "--atol", 0.3).status == 0


@pytest.mark.parametrize("reference", ["onnxruntime", "float64"])
def test_a_planted_fault_is_found_and_reproduced(cli, network, plant, reference):
    plant("simplify", ["bend2"], lambda x: x * 1.01)
    outcome = cli("verify", network, "--against", reference, "--repro", "fault")
    assert outcome.status == 1
    assert "The first node that diverges is 'bend2' (Sigmoid)." in outcome.out
    assert "mismatch: 1 of 2" in outcome.out
    if reference == "onnxruntime":
        assert "'first': onnxruntime is nearer the truth" in outcome.out
    assert operators("fault/model.onnx") == ["Sigmoid"]
    network.unlink()
    command = shlex.split(outcome.out.partition("node: planish ")[2].splitlines()[0])
    assert cli(*command).status == 1


def test_of_two_faults_the_earlier_is_named(cli, network, plant):
    plant("simplify", ["mix3"], lambda x: x + 1)
    plant("simplify", ["bend1"], lambda x: x + 0.1)
    assert "diverges is 'bend1'" in cli("verify", network, "--against", "float64").out


def test_a_fault_that_needs_fusion_is_found_with_its_nodes(cli, save, plant):
    model = save(NETWORK, w=np.eye(8, dtype="f"))
    onnx.save(onnx.load(model), model, save_as_external_data=True, size_threshold=100)
    plant("fuse", ["mix2", "scale", "bend2"], lambda x: x + 0.1)
    outcome = cli("verify", model, "--repro", "fault")
    assert "diverges is 'bend2'" in outcome.out
    assert "'mix2' (MatMul), 'scale' (Mul), 'bend2' (Sigmoid)." in outcome.out
    assert operators("fault/model.onnx") == ["MatMul", "Constant", "Mul", "Sigmoid"]
    assert sorted(os.listdir("fault")) == ["inputs.npz", "model.onnx"]


def test_a_planted_nan_is_placed(cli, network, plant):
    plant("simplify", ["scale"], lambda x: expr.select(x > 0, float("nan"), x))
    outcome = cli("verify", network, "--against", "float64")
    assert "diverges is 'scale' (Mul).\n  'd': only planish has NaN at [0, " in outcome.out


def test_the_first_float16_overflow_is_named(cli, save):
    model = save("""g (float16[2] x) => (float16[2] y) {
        [shift] a = Add(x, x)
        [square] b = Mul(a, a)
        [again] y = Add(b, b)
    }""")
    np.save("x.npy", np.float16([1, 200]))
    message = "first float16 overflow is in node 'square': 1 of 2 values, such as 160000 at [1]"
    for reference, status in (("float64", 1), ("onnxruntime", 0)):
        outcome = cli("verify", model, "--inputs", "x.npy", "--against", reference)
        assert outcome.status == status
        assert message in outcome.out


def test_a_wrong_reference_is_seen_through(cli, save, break_onnxruntime):
    break_onnxruntime(on_output="x + 1")
    outcome = cli("verify", save(RELU))
    assert outcome.status == 1
    assert "'y': planish is nearer the truth" in outcome.out


def test_a_crashing_optimiser_is_switched_off(cli, save, break_onnxruntime):
    break_onnxruntime(on_load="if optimises: os.abort()")
    outcome = cli("verify", save(RELU))
    assert outcome.status == 0
    assert "crashed (Aborted); it ran with its optimisations off" in outcome.out


@pytest.mark.parametrize("fault", ["os.abort()", "raise ValueError('no such kernel')"])
def test_a_reference_that_cannot_run_is_not_a_mismatch(cli, save, break_onnxruntime, fault):
    break_onnxruntime(on_load=fault)
    outcome = cli("verify", save(RELU))
    assert outcome.status == 3
    assert "onnxruntime could not run the model" in outcome.err


@pytest.mark.parametrize("reference", ["torch", "tensorflow"])
def test_an_engine_of_another_format_says_so(cli, save, reference):
    outcome = cli("verify", save(RELU), "--against", reference)
    assert outcome.status == 3
    assert re.search(f"{reference} (cannot run|could not run|is not installed)", outcome.err)


def test_a_saved_program_is_checked_against_float64(cli, network):
    cli("compile", network, "-o", "saved.planish")
    assert "against float64" in cli("verify", "saved.planish").out
    assert "mix2 (MatMul), scale (Mul)" in cli("inspect", "saved.planish").out
    outcome = cli("verify", "saved.planish", "--against", "onnxruntime")
    assert outcome.status == 3
    assert "cannot run a saved program" in outcome.err


def test_bad_inputs_are_not_blamed_on_the_reference(cli, save):
    model = save("g (int64[1] i) => (float[1] y) { y = Gather(w, i) }", w=np.ones(99, "f"))
    np.save("i.npy", [99])
    assert cli("verify", model, "--inputs", "i.npy").status == 2


def test_a_model_that_refuses_made_up_inputs_says_which_to_give(cli, save):
    model = save("""g (float[n, 40] x, int64[1] code) => (y) <int64[1] zero = {0}> {
        odd = Mul(code, zero)  y = Div(code, odd)
    }""")
    for command in ("run", "verify"):
        outcome = cli(command, model)
        assert outcome.status == 2
        assert "--inputs" in outcome.err and "'code'" in outcome.err and "'x'" not in outcome.err


def test_a_mismatch_of_random_numbers_is_explained(cli, save):
    outcome = cli("verify", save("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }"))
    assert outcome.status == 1 and "draws random numbers" in outcome.out


def test_a_reproducer_overwrites_nothing(cli, save):
    assert cli("verify", save(RELU), "--repro", ".").status == 2


def test_it_works_on_one_core_and_is_quiet_in_a_pipe(network):
    core = max(os.sched_getaffinity(0))
    done = subprocess.run(
        [sys.executable, "-m", "planish", "verify", network],
        capture_output=True,
        preexec_fn=lambda: os.sched_setaffinity(0, {core}),
    )
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    "arguments",
    [["tensorflow/data/keras_3_image"], ["mxnet/data/lstm-symbol.json", "--shape", "data=2,5,4"]],
)
def test_models_of_other_frameworks(cli, arguments):
    model = Path(__file__).parents[1] / "frontends" / arguments[0]
    outcome = cli("verify", model, *arguments[1:])
    assert (outcome.status, "match:" in outcome.out) == (0, True)
    outcome = cli("inspect", model, *arguments[1:])
    assert (outcome.status, "(?)" in outcome.out) == (0, False)
