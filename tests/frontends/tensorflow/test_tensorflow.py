"""Files that TensorFlow wrote, and what it computed from them: see make_data.py."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.passes import optimise
from support.recorded import assert_repeats, read_calls

import planish
from planish import PlanishError
from planish.frontends import read
from planish.ir.graph import ReadSizes
from planish.ir.printer import format_graph

DATA = Path(__file__).with_name("data")
CALLS = read_calls(DATA / "expected.npz")
IMAGE = np.zeros((1, 4, 4, 4), np.float32)


def compiled(case):
    name, _, part = case.partition("/")
    return planish.compile(DATA / name, outputs=list(CALLS[case][0][1]) if part else None)


@pytest.mark.parametrize("case", CALLS)
def test_results_match_tensorflow(case):
    assert_repeats(compiled(case), CALLS[case])


@pytest.mark.parametrize("case", ["operators.pb/constants", "operators.pb/loops", "switches.pb/y"])
def test_a_saved_program_needs_no_model(case, tmp_path):
    compiled(case).save(tmp_path / "saved.planish")
    for open_saved in (planish.load, planish.compile):
        program = open_saved(tmp_path / "saved.planish")
        calls = [
            ({f"{k}:0": x for k, x in feeds.items()}, results) for feeds, results in CALLS[case]
        ]
        assert_repeats(program, calls)


@pytest.mark.parametrize("name", ["keras_2_text", "keras_3_text"])
def test_attention_is_recognised(name):
    graph, _ = read(DATA / name, None, None).build(None)
    assert "attend(" in format_graph(optimise(graph))


def test_names_may_end_in_zero():
    feeds, expected = CALLS["frozen.pb"][0]
    program = planish.compile(DATA / "frozen.pb", shapes={"ids:0": (2, 3)}, outputs=["best:0"])
    assert [(port.name, port.shape) for port in program.inputs] == [("ids", (2, 3))]
    assert_repeats(program, [({"ids:0": feeds["ids"]}, {"best:0": expected["best"]})] * 2)
    with pytest.raises(PlanishError, match="stand for one input"):
        program.run({**feeds, "ids:0": feeds["ids"]})


def test_a_saved_model_gives_keys_and_tensors():
    feeds, expected = CALLS["version_1"][0]
    program = planish.compile(DATA / "version_1/saved_model.pb", outputs=["logits:0", "classes"])
    wanted = {"logits:0": expected["scores"], "classes": expected["classes"]}
    assert_repeats(program, [(feeds, wanted)])


def test_arithmetic_on_int32_sizes_is_done_while_compiling():
    outputs = list(CALLS["operators.pb/sizes"][0][1])[4:8]
    graph, _ = read(DATA / "operators.pb", None, outputs).build(None)
    assert not any(isinstance(node, ReadSizes) for node in graph.nodes)


@pytest.mark.parametrize(
    ("name", "output", "message"),
    [
        ("refused.pb", "gammas", "Lgamma: node 'gammas'"),
        ("refused.pb", "gammas", "Digamma: node 'Digamma' of function"),
        ("refused.pb", "across_channels", r"'across_channels' \(MaxPool\): ksize \[1, 1, 1, 2\]"),
        ("refused.pb", "complex", "complex64 is not supported"),
        ("refused.pb", "absent", "no tensor named 'absent'"),
        ("refused.pb", "gathered:1", "output 1 of 'gathered'"),
        ("not_frozen.pb", None, "not frozen"),
        ("lowered.pb", None, "lower_control_flow=False"),
    ],
)
def test_errors_name_their_cause(name, output, message):
    with pytest.raises(PlanishError, match=message):
        planish.compile(DATA / name, outputs=output and [output])


def test_a_negative_index_does_not_wrap():
    program = planish.compile(DATA / "refused.pb", outputs=["gathered"])
    with pytest.raises(PlanishError, match="out of range"):
        program.run({"x": IMAGE, "at": np.int32(-1)})


@pytest.mark.parametrize(
    "file",
    ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"],
)
def test_a_truncated_or_missing_file_is_named(file, tmp_path):
    folder = shutil.copytree(DATA / "version_1", tmp_path / "model")
    (folder / file).write_bytes((folder / file).read_bytes()[:50])
    with pytest.raises(PlanishError, match=r"model.*truncated"):
        planish.compile(folder)
    (folder / file).unlink()
    with pytest.raises(PlanishError, match=r"cannot read|not a regular file"):
        planish.compile(folder)
