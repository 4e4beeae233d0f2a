import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_text import parse

from planish.cli.main import COMMANDS
from planish.frontends import read

FRONT_ENDS = Path(__file__).parents[1] / "frontends"
ADD = "g (float[n, 2] a, float[2] b) => (float[n, 2] file) { file = Add(a, b) }"
A, B = np.float32([[1, 2], [3, 4]]), np.float32([10, 20])


def test_runs_and_saves_under_the_exact_path(cli, save):
    np.savez("in.npz", a=A, b=B)
    outcome = cli("run", save(ADD), "--inputs", "in.npz", "--output", "out")
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.out == "file  float32[2, 2]  11 22 13 24\n"
    np.testing.assert_array_equal(np.load("out")["file"], A + B)


def test_with_no_inputs_it_says_what_it_made_up(cli, save):
    outcome = cli("run", save(ADD), "--shape", "n=3")
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.out.startswith("inputs (made up, seed 0): a float32[3, 2], b float32[2]\nfile ")


def test_the_model_may_follow_the_inputs(cli, save):
    np.savez("in.npz", a=A, b=B)
    assert cli("run", "--inputs", "in.npz", save(ADD)).status == 0


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"a": A, "c": B}, "unknown input 'c', missing input 'b'; the model takes 'a': float32[n"),
        ({"a": A, "b": A}, "input 'b' has shape [2, 2], expected [2]"),
        ({"a": A, "b": [0.1, 1e39]}, "input 'b' has dtype float64, expected float32"),
    ],
)
def test_wrong_inputs_say_what_was_expected(cli, save, feeds, message):
    np.savez("in.npz", **feeds)
    outcome = cli("run", save(ADD), "--inputs", "in.npz")
    assert outcome.status == 2
    assert message in outcome.err


def test_one_error_lists_every_unsupported_operator(cli, save):
    model = save("g (float[2] x) => (float[2] z) { [one] y = local.A(x) [two] z = local.B(y) }")
    outcome = cli("run", model)
    assert outcome.status == 2
    assert "local.A (opset 1): node 'one'" in outcome.err
    assert "local.B (opset 1): node 'two'" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "MODEL is missing"),
        (["run", "absent.onnx"], "absent.onnx"),
        (["run", "model.onnx", "--inputs", "absent.npz"], "absent.npz"),
        (["run", "model.onnx", "--output", "absent/out.npz"], "no folder 'absent'"),
        (["run", "model.onnx", "--device", "tpu"], "unknown device 'tpu'"),
        (["run", "model.onnx", "--threads", "0"], "at least 1"),
        ([], "COMMAND"),
    ],
)
def test_bad_arguments_exit_with_2(cli, save, arguments, message):
    save(ADD)
    outcome = cli(*arguments)
    assert outcome.status == 2
    assert message in outcome.err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(cli, command):
    outcome = cli(command, "--help")
    assert outcome.status == 0
    assert f"examples:\n  planish {command} " in outcome.out


def test_python_dash_m_passes_the_status_on(tmp_path):
    command = [sys.executable, "-m", "planish", "run", tmp_path / "absent.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("planish: error: cannot read the model file")


@pytest.mark.parametrize(
    ("command", "flag"),
    [("run", "-o"), ("compile", "-o"), ("inspect", "--html"), ("bench", "--json")],
)
@pytest.mark.parametrize("victim", ["link.onnx", "in.npz"])
def test_no_command_writes_over_what_it_reads(cli, save, command, flag, victim):
    np.savez("in.npz", a=A, b=B)
    os.link(model := save(ADD), "link.onnx")
    before = Path(victim).read_bytes()
    outcome = cli(command, model, "--inputs", "in.npz", flag, victim)
    assert outcome.status == 2 and "would overwrite the input" in outcome.err
    assert Path(victim).read_bytes() == before


@pytest.mark.parametrize("spec", ["a=day=1/a.npy", "a=~/day=1/a.npy", "day=1"])
def test_an_input_is_spared_however_it_is_named(cli, save, spec, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    os.mkdir("day=1")
    np.save("day=1/a.npy", A)
    np.save("b.npy", B)
    outcome = cli("run", save(ADD), "--inputs", spec, "b.npy", "-o", "day=1/a.npy")
    assert outcome.status == 2 and "would overwrite the input" in outcome.err
    np.testing.assert_array_equal(np.load("day=1/a.npy"), A)


@pytest.mark.parametrize(
    ("model", "weights"),
    [
        ("model.onnx", "weights.bin"),
        ("keras_3_image", "keras_3_image/saved_model.pb"),
        ("keras_3_image", "keras_3_image/variables/variables.data-00000-of-00001"),
        ("lstm-symbol.json", "lstm-0000.params"),
    ],
)
def test_weights_in_a_file_of_their_own_are_spared(cli, model, weights):
    made = parse("g (float[3] x) => (y) { y = Add(x, w) }", w=[1.0, 2.0, 3.0])
    onnx.save(
        made, "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    shutil.copytree(FRONT_ENDS / "tensorflow/data/keras_3_image", "keras_3_image")
    for file in FRONT_ENDS.glob("mxnet/data/lstm-*"):
        shutil.copy(file, ".")
    before = Path(weights).read_bytes()
    outcome = cli("compile", model, "-o", weights)
    assert outcome.status == 2 and "would overwrite the input" in outcome.err
    assert Path(weights).read_bytes() == before


def test_results_that_cannot_be_written_leave_the_old_ones(cli, save, monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("out.npz").write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", fill_the_disk)
    assert cli("run", save(ADD), "-o", "out.npz").status == 2
    assert sorted(os.listdir()) == ["model.onnx", "out.npz"]
    assert Path("out.npz").read_text() == "old"


@pytest.mark.parametrize("command", ["run", "inspect", "inspect --ir", "inspect --code", "verify"])
@pytest.mark.parametrize("place", ["input", "node", "operator", "dimension"])
def test_no_control_code_reaches_the_terminal(cli, save, command, place):
    made, name = parse("g (float[n] x) => (y) { y = Neg(x) }"), "a\x1b[2J\x07\x9b\u202e"
    [node], [x] = made.graph.node, made.graph.input
    if place == "input":
        x.name = node.input[0] = name
    elif place == "dimension":
        x.type.tensor_type.shape.dim[0].dim_param = name
    else:
        setattr(node, "name" if place == "node" else "op_type", name)
    first, *flags = command.split()
    outcome = cli(first, save(made), *flags, *["--against", "float64"] * (first == "verify"))
    assert outcome.status == (2 if place == "operator" else 0)
    assert (outcome.out + outcome.err).replace("\n", "").isprintable()


def test_a_shape_may_name_a_tensorflow_input_by_its_tensor(cli):
    model = FRONT_ENDS / "tensorflow/data/keras_3_image"
    [port] = read(model, None, None).inputs
    sizes = [3, *(size or 16 for size in port.shape[1:])]
    outcome = cli("run", model, "--shape", f"{port.name}:0={sizes}")
    assert outcome.status == 0 and f"{port.name} float32{sizes}" in outcome.out
