import json
from dataclasses import replace

import numpy as np
import pytest
from support.benchmarks import RIGHT, recorded

from planish.cli.commands import bench
from planish.tools.speed.records import Accuracy, Report

RELU = "g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"
QUICK = ("--seconds", 0.01, "--rounds", 3)
WRONG = Accuracy("float64", False, 0.5)


@pytest.mark.parametrize(
    ("ms", "accuracy", "status", "verdict"),
    [(10, RIGHT, 0, "no change"), (15, RIGHT, 1, "SLOWER"), (5, WRONG, 1, "WRONG")],
)
def test_the_verdict_is_markdown_and_the_exit_status(
    cli, save, monkeypatch, tmp_path, ms, accuracy, status, verdict
):
    random = np.random.default_rng(2)
    Report("a machine", [recorded(random, 10, 0.01)]).save(tmp_path / "old.json")
    new = replace(recorded(random, ms, 0.01), accuracy=accuracy)
    monkeypatch.setattr(bench, "measure", lambda *_: [new])
    outcome = cli("bench", save(RELU, "bert|base.onnx"), "--baseline", "old.json")
    heading, _, row, *_ = outcome.out.splitlines()
    assert heading == "| model | batch | new | old | change | accuracy | verdict |"
    assert row.startswith(r"| bert\|base | 1 | ") and row.endswith(f"| {verdict} |")
    assert outcome.status == status


def test_a_real_run_measures_each_engine_and_batch(cli, save, tmp_path):
    model = save(RELU, "relu.onnx")
    outcome = cli(
        "bench", model, "--against", "onnxruntime", "--batch", 1, 3, "--json", "a", *QUICK
    )
    assert (outcome.status, outcome.err) == (0, "")
    records = Report.load(tmp_path / "a").records
    assert [(r.model, r.batch, r.engine) for r in records] == [
        ("relu", batch, engine) for batch in (1, 3) for engine in ("planish", "onnxruntime")
    ]
    for record in records:
        assert 0 < record.latency_ms["p50"] <= record.latency_ms["p99"]
        assert record.items_per_second > 0 and record.compile_seconds > 0
        assert record.peak_memory_bytes > 1 << 20
        assert len(record.round_medians_ms) == 3
        assert record.accuracy == Accuracy("onnxruntime", True, 0)


def test_a_peer_that_crashes_costs_only_its_row(cli, save, break_onnxruntime):
    break_onnxruntime(on_load="os.abort()")
    outcome = cli("bench", save(RELU), "--against", "onnxruntime", *QUICK)
    ours, theirs = outcome.out.splitlines()[1:3]
    assert outcome.status == 3
    assert ours.endswith("ok (0e+00)") and "failed" in theirs
    assert "accuracy is against float64" in outcome.out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-9], "not a file of `planish bench --json`"),
        (lambda text: json.dumps([1]), "not a file of"),
        (lambda text: text.replace("round_medians", "x"), "it has no 'round_medians_ms'"),
        (lambda text: text.replace("[1, 4]", "[2, 4]"), "nothing can be compared"),
    ],
)
def test_a_useless_baseline_is_refused_before_any_timing(cli, save, tmp_path, change, message):
    path = tmp_path / "old.json"
    Report("", [recorded(np.random.default_rng(0), 1, 0)]).save(path)
    path.write_text(change(path.read_text()))
    outcome = cli("bench", save(RELU), "--baseline", path)
    assert outcome.status == 2
    assert message in outcome.err
