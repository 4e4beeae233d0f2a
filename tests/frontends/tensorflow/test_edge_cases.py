"""Variables, checks, NaN and bad arguments, against TensorFlow's own: see make_edge_data.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import planish
from planish import PlanishError

DATA = Path(__file__).with_name("edge_data")
CASES = json.loads((DATA / "expected.json").read_text())
CALLS = CASES.pop("calls")
SAVED = np.float32([1, 2, 1, 2])


def compiled(case, folder=DATA):
    return planish.compile(folder / CASES[case]["file"], outputs=[CASES[case]["output"]])


def run(program, call):
    return run_on(program, *CALLS[call])


def run_on(program, x, i=(0, 0, 0, 0)):
    given = {"x": np.float32(x), "i": np.int32(i)}
    [result] = program.run({port.name: given[port.name[-1]] for port in program.inputs}).values()
    return result


def check(program, case, calls=range(len(CALLS))):  # noqa: B008
    for call in calls:
        if (expected := CASES[case]["results"][call]) is None:
            with pytest.raises(PlanishError):
                run(program, call)
        else:
            np.testing.assert_allclose(run(program, call), expected, 1e-6, err_msg=f"call {call}")


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("state_")])
def test_results_and_failures_match_tensorflow(case):
    check(compiled(case), case)


@pytest.mark.parametrize("case", ["assigned_in_loops", "asserted_in_a_branch_and_a_loop"])
def test_effects_are_saved(case, tmp_path):
    compiled(case).save(tmp_path / "saved.planish")
    check(planish.compile(tmp_path / "saved.planish"), case)


def test_a_failed_assertion_gives_its_message():
    with pytest.raises(PlanishError, match=r"assertion failed: x \{must\} be positive"):
        run(compiled("asserted"), 1)


def test_a_variable_lasts_from_call_to_call():
    program, x = compiled("state_counter"), np.float32(CALLS[0][0])
    results = [run(program, 0) for _ in range(3)]
    np.testing.assert_array_equal(results, [SAVED + x + count for count in range(3)])


def test_a_variable_that_only_a_check_reads_lasts():
    program = compiled("state_of_a_check")
    run_on(program, [1, 1, 1, 5])
    with pytest.raises(PlanishError, match="assertion failed"):
        run_on(program, [1, 1, 1, 1])


def test_a_variable_that_a_loop_writes_lasts():
    program, x = compiled("state_in_a_loop"), np.float32([5, 6, 7, 8])
    for trips, expected in (0, SAVED), (2, x), (0, x):
        np.testing.assert_array_equal(run_on(program, x * trips / 2, [trips] * 4), expected)


def test_a_variable_that_the_init_op_sets_is_refused_by_name():
    with pytest.raises(PlanishError, match=r"the variable '(v|v_\d+|c)' "):
        compiled("state_of_an_init_op")


@pytest.mark.parametrize("case", ["state_when_training", "state_when_training_in_version_1"])
def test_only_a_call_that_would_change_state_is_refused(case):
    program = compiled(case)
    with pytest.raises(PlanishError, match="would carry state"):
        run(program, 1)
    check(program, case, [0])


def test_a_flipped_bit_in_a_variable_is_found(tmp_path):
    folder = shutil.copytree(DATA / "functions", tmp_path / "functions")
    shard = folder / "variables/variables.data-00000-of-00001"
    saved, damaged = (np.float32([1, 2, 1, last]).tobytes() for last in (2, -2))
    shard.write_bytes(shard.read_bytes().replace(saved, damaged))
    with pytest.raises(PlanishError, match="fails its checksum"):
        compiled("state_when_training", tmp_path)
