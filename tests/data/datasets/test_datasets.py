import os
import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.rows import WORDS, assert_rows, encoder, sentences

from planish.jit.program import Program

DOUBLE = "g (float[n, 2, 3] x) => (float[n, 2, 3] y) { y = Add(x, x) }"
X = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


@pytest.fixture
def run(cli, save):
    def run(model, inputs="in.parquet", *flags):
        return cli("run", save(model), "--inputs", inputs, "--output", "out", *flags)

    return run


def write(path="in.parquet", **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


@pytest.mark.parametrize("batch", ["batch", 3])
def test_rows_of_different_lengths_keep_their_order_and_their_other_columns(run, batch):
    (model, meaning), rows = encoder(batch=batch), sentences(50)
    others = {"id": pa.array([None, *range(49)], pa.int16()), "text": list(map(str, rows))}
    write(ids=rows, **others)
    outcome = run(model, "in.parquet", "--batch-size", 2)
    assert (outcome.status, outcome.out, outcome.err) == (0, "out: 50 rows in 1 file\n", "")
    assert os.listdir("out") == ["in.parquet"]
    table = pq.read_table("out")
    assert table.column_names == ["id", "text", "pooled", "top"]
    assert table.select(list(others)).equals(pa.table(others))
    assert_rows(table.to_pydict(), rows, meaning)


def test_a_folder_keeps_its_partitions_and_its_empty_files(run):
    (model, meaning), rows = encoder(), sentences(5)
    write("in/day=1/a.parquet", ids=rows)
    write("in/day=2/a.parquet", ids=pa.array([], pa.list_(pa.int64())))
    write("in/_temporary/a.parquet", ids=rows)
    Path("in/_SUCCESS").touch()
    assert run(model, "in").out == "out: 5 rows in 2 files\n"
    assert_rows(pq.read_table("out").to_pydict(), rows, meaning)
    assert pq.read_schema("out/day=2/a.parquet") == pq.read_schema("out/day=1/a.parquet")


def as_ray_writes(column, kind, details):
    notes = {"ARROW:extension:name": f"ray.data.{kind}", "ARROW:extension:metadata": details}
    return pa.table([column], pa.schema([pa.field("x", column.type, metadata=notes)]))


FLAT = pa.array(list(X.reshape(4, 6)), pa.large_list(pa.float32()))
SHAPED = pa.StructArray.from_arrays([FLAT, pa.array([[2, 3]] * 4)], ["data", "shape"])


@pytest.mark.parametrize(
    "table",
    [
        pa.table({"x": (X.astype(float) + 1e-50).tolist()}),
        pa.table({"x": pa.array(X.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2))}),
        pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(X)}),
        as_ray_writes(FLAT, "arrow_tensor_v2", "[2, 3]"),
        as_ray_writes(SHAPED, "arrow_variable_shaped_tensor", "2"),
    ],
    ids=["doubles", "fixed lists", "Arrow's tensor", "Ray's tensor", "Ray's ragged tensor"],
)
def test_forms_of_a_tensor(run, table):
    pq.write_table(table, "in.parquet")
    assert run(DOUBLE).status == 0
    assert pq.read_table("out")["y"].to_pylist() == (2 * X).tolist()


def test_strings_and_a_classifier_s_maps(run):
    model = """g (string[n, 1] word, float[n, 2] p)
        => (string[n, 1] same, seq(map(int64, float)) by)
        { same = Identity(word) by = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(p) }"""
    write(word=["a", "bé"], p=[[0.25, 0.75], [1, 0]])
    assert run(model).status == 0
    expected = {"same": [["a"], ["bé"]], "by": [[(7, 0.25), (9, 0.75)], [(7, 1), (9, 0)]]}
    assert pq.read_table("out").to_pydict() == expected


@pytest.mark.parametrize(
    ("bad", "reason"),
    [([WORDS], "index"), (None, "null"), ([1, None, 2], "null"), ([0.5], "0.5 at [0, 0]")],
)
def test_a_bad_row_is_named_and_leaves_no_file(run, bad, reason):
    rows = sentences(40)
    write(ids=[*rows[:21], bad, *rows[21:]])
    outcome = run(encoder()[0], "in.parquet", "--batch-size", 2)
    assert outcome.status == 2
    assert "'in.parquet', row 21: " in outcome.err
    assert reason in outcome.err
    assert os.listdir("out") == []


@pytest.mark.parametrize(
    ("model", "columns", "message"),
    [
        (DOUBLE, {"z": [1]}, "'in.parquet': there is no column for the input 'x'"),
        (DOUBLE, {"x": X.tolist(), "y": [1] * 4}, "'y' would replace the column"),
        (DOUBLE, {"x": [[[1, 2, 3], [4]]]}, "row 0: input 'x' has a null, or lists of different"),
        (DOUBLE, {"x": [[[1e300] * 3] * 2]}, "would become inf"),
        (DOUBLE, {"x": ["text"]}, "row 0: input 'x' has shape [1]"),
        (
            "g (float[n] x) => (float[1] y) { y = ReduceSum(x) }",
            {"x": [1, 2]},
            "for 2 rows it is [1]",
        ),
        ("g (float[t, batch] x) => (float[t, batch] y) { y = Neg(x) }", {"x": [[1]]}, "first axis"),
    ],
)
def test_what_does_not_suit_is_refused(run, model, columns, message):
    write(**columns)
    outcome = run(model)
    assert outcome.status == 2
    assert message in outcome.err


def test_a_damaged_file_is_found_before_any_work(run):
    write("in/a.parquet", x=X.tolist())
    Path("in/b.parquet").write_bytes(Path("in/a.parquet").read_bytes()[:-9])
    assert "cannot read inputs from 'in/b.parquet'" in run(DOUBLE, "in").err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "store",
    [np.savez, np.save, lambda name, x: Path(f"{name}.json").write_text(str(x.tolist()))],
    ids=["npz", "npy", "json"],
)
def test_a_folder_of_calls(run, store):
    Path("in").mkdir()
    for count in (1, 3):
        store(f"in/{count}", X[:count])
    assert run(DOUBLE, "in").out == "out: 2 calls in 2 files\n"
    for count in (1, 3):
        np.testing.assert_array_equal(np.load(f"out/{count}.npz")["y"], 2 * X[:count])


def test_a_bad_call_is_named(run):
    Path("in").mkdir()
    np.savez("in/a.npz", x=X[0])
    assert "'in/a.npz': input 'x' has shape [2, 3]" in run(DOUBLE, "in").err


@pytest.fixture
def interrupted(run, monkeypatch):
    """Ctrl-C stops a job in the second of its two files."""
    write("in/a.parquet", x=X[:1].tolist())
    write("in/b.parquet", x=X[1:].tolist())
    real = Program.run

    def stop(program, feeds):
        if feeds["x"].max() > X[0].max():
            raise KeyboardInterrupt
        return real(program, feeds)

    with monkeypatch.context() as patch:
        patch.setattr(Program, "run", stop)
        assert run(DOUBLE, "in").status == 130
    assert sorted(os.listdir("out")) == ["_INCOMPLETE", "a.parquet"]


def test_an_interrupted_job_resumes_and_a_finished_one_is_kept(run, interrupted):
    before = os.stat("out/a.parquet").st_ino
    assert "4 rows in 2 files, 1 of them from" in run(DOUBLE, "in").out
    assert sorted(os.listdir("out")) == ["a.parquet", "b.parquet"]
    assert os.stat("out/a.parquet").st_ino == before
    assert pq.read_table("out")["y"].to_pylist() == (2 * X).tolist()
    assert "the folder 'out' holds files" in run(DOUBLE, "in").err


def test_a_changed_input_is_run_again(run, interrupted):
    before = os.stat("in/a.parquet")
    write("in/a.parquet", x=(X[:1] + 1).tolist())
    os.utime("in/a.parquet", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(DOUBLE, "in").out == "out: 4 rows in 2 files\n"
    assert pq.read_table("out/a.parquet")["y"].to_pylist() == (2 * X[:1] + 2).tolist()


def test_another_job_does_not_resume(run, interrupted):
    assert "with another model" in run(DOUBLE.replace("Add", "Mul"), "in").err
    assert "with another precision" in run(DOUBLE, "in", "--precision", "bfloat16").err
    assert "'a.parquet', which is not a result" in run(DOUBLE, "in/b.parquet").err
    assert sorted(os.listdir("out")) == ["_INCOMPLETE", "a.parquet"]


def test_results_inside_the_dataset_are_no_inputs(cli, save, interrupted):
    os.rename("out", "in/out")
    assert "4 rows in 2 files" in cli("run", save(DOUBLE), "--inputs", "in", "-o", "in/out").out


def test_every_file_is_run_or_named(run):
    for name in ("a.PARQUET", "b.parq", "c", "d.0", ".e.parquet", "_old/f.parquet", "_metadata"):
        write(f"in/{name}", x=X.tolist())
    for name in ("_SUCCESS", ".DS_Store", "._c", "rows.csv"):
        Path("in", name).touch()
    outcome = run(DOUBLE, "in")
    assert sorted(os.listdir("out")) == [f"{name}.parquet" for name in ("a", "b", "c", "d.0")]
    assert re.findall("skipping 'in/(.*)'", outcome.err) == [".e.parquet", "_old", "rows.csv"]


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(40),
        pd.RangeIndex(2**60, 2**60 + 120, 3, name="id"),
        pd.RangeIndex(40, name="count"),
        pd.Index([f"row {number}" for number in range(40)]),
        pd.MultiIndex.from_product([range(20), ["a", "b"]], names=["n", None]),
    ],
    ids=["default", "range", "named as a column", "strings", "two levels"],
)
def test_a_pandas_index_and_nullable_ids_are_kept(run, index):
    counts = pd.array([None, *range(2**60, 2**60 + 39)], "Int64")
    table = pd.DataFrame({"x": [X[0].tolist()] * 40, "count": counts}, index)
    os.mkdir("in")
    table[:15].to_parquet("in/a.parquet")
    table[15:].to_parquet("in/b.parquet")
    assert run(DOUBLE, "in", "--batch-size", 1).status == 0
    pd.testing.assert_frame_equal(pd.read_parquet("out").drop(columns="y"), table.drop(columns="x"))


def test_an_index_that_feeds_the_model_is_kept_and_a_default_one_adds_no_column(run):
    negate, table = "g (int64[n] x) => (y) { y = Neg(x) }", pd.DataFrame({"x": [7, 3, 4]})
    table.set_index("x").to_parquet("in.parquet")
    assert run(negate).status == 0
    assert pd.read_parquet("out")["y"].to_dict() == {7: -7, 3: -3, 4: -4}
    os.remove("out/in.parquet")
    table.to_parquet("in.parquet")
    assert run(negate).status == 0
    assert pq.read_table("out").column_names == ["y"]


@pytest.mark.parametrize("width", ["k", 2])
def test_an_output_that_only_happens_to_be_as_long_as_the_batch_is_refused(run, width):
    write(x=[[1.0, 2.0], [3.0, 4.0]])
    outcome = run(f"""g (float[n, {width}] x) => (y) <int64[1] rows = {{0}}> {{
        y = ReduceMax<keepdims = 0>(x, rows)
    }}""")
    assert outcome.status == 2 and f"'y' is float32[{width}]" in outcome.err


def test_decimal_columns(run):
    write(x=[[Decimal("0.1"), Decimal(3)]], id=[Decimal(2**60 + 1)])
    assert run("g (float[n, 2] x, int64[n] id) => (y, z) { y = Neg(x)  z = Neg(id) }").status == 0
    assert pq.read_table("out").to_pydict() == {"y": [[np.float32(-0.1), -3]], "z": [-(2**60) - 1]}


def test_bytes_that_parquet_cannot_hold_as_text(run):
    write(x=[b"\xff"])
    outcome = run("g (string[n] x) => (y) { y = Identity(x) }")
    assert outcome.status == 2 and "not UTF-8" in outcome.err
