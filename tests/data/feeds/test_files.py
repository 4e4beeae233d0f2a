import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx.numpy_helper
import pytest
from support.arrays import assert_same

from planish.data.feeds.files import read_inputs
from planish.data.values import save_npz
from planish.errors import InputError, PlanishError
from planish.executable.signature import Port
from planish.ir.dtypes import Container

PORTS = [Port("ids", np.dtype(np.int64), ("n", 2)), Port("x:0", np.dtype(np.float32), (2,))]
FEEDS = {"ids": np.int64([[1, 2**60 + 1]]), "x:0": np.float32([0.1, -np.inf])}
TEXT = '{\n"ids": [[1, 1152921504606846977]],\n"x:0": [0.1, -Infinity]\n}\n'


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(*specs):
    assert_same(list(read_inputs(specs, PORTS).values()), list(FEEDS.values()), 0)


def one(value, dtype, containers=()):
    save_npz("in.npz", {"x": value})
    return read_inputs(["in.npz"], [Port("x", np.dtype(dtype), None, containers)])["x"]


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(write):
    write("in.npz", **FEEDS)
    check("in.npz")


def test_npy_by_name_by_file_name_and_by_folder(tmp_path):
    for name, array in FEEDS.items():
        np.save(name, array)
    np.save("a=b", FEEDS["ids"])
    check("x:0.npy", "ids=a=b.npy")
    (tmp_path / "a=b.npy").unlink()
    check(".")


@pytest.mark.parametrize(
    "specs",
    [["in.npz"], ["in.json"], ["a:0.npy", "b:0=b.npy"], ["a=in.npz", "b:0=plain.npz"]],
    ids=str,
)
def test_an_input_may_be_given_by_its_alias(specs):
    ports = [Port(name, np.dtype(np.int32), (1,), _alias=f"{name}:0") for name in "ab"]
    np.savez("in.npz", **{"a:0": [1], "b:0": [2]})
    np.savez("plain.npz", a=[3], b=[2])
    Path("in.json").write_text('{"a:0": [1], "b": [2]}')
    np.save("a:0", [1])
    np.save("b", [2])
    assert {name: x.tolist() for name, x in read_inputs(specs, ports).items()} == {
        "a": [1],
        "b": [2],
    }
    with pytest.raises(InputError, match="'b' is given twice"):
        read_inputs([*specs, "b.npy"], ports)


def test_the_only_input_needs_no_name():
    np.save("any.npy", FEEDS["ids"])
    np.savez("any.npz", FEEDS["ids"])
    for spec in ("any.npy", "any.npz"):
        assert_same(read_inputs([spec], PORTS[:1])["ids"], FEEDS["ids"])


@pytest.mark.parametrize("named", [False, True])
def test_onnx_test_data_goes_by_name_or_else_by_number(tmp_path, named):
    ports = [Port(f"in{n}", np.dtype(np.int64), ()) for n in range(12)]
    (folder := tmp_path / "test_data_set_0").mkdir()
    for n in range(12):
        tensor = onnx.numpy_helper.from_array(np.array(n), f"in{n}" * named)
        (folder / f"input_{11 - n if named else n}.pb").write_bytes(tensor.SerializeToString())
    (folder / "output_0.pb").write_bytes(b"")
    for spec in (folder, tmp_path):
        assert read_inputs([str(spec)], ports) == {f"in{n}": n for n in range(12)}


def test_sequences_and_optionals(tmp_path):
    items = [np.float32([1, 2]), np.float32([3])]
    assert_same(one(items, np.float32, (Container.sequence,)), items)
    assert one(None, np.float32, (Container.optional,)) is None
    (tmp_path / "input_0.pb").write_bytes(onnx.numpy_helper.from_list(items).SerializeToString())
    (tmp_path / "in.json").write_text('{"x": [[1, 2], [3]]}')
    for spec in ("input_0.pb", "in.json"):
        port = Port("x", np.dtype(np.float32), None, (Container.sequence,))
        assert_same(read_inputs([spec], [port])["x"], items)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "in.txt").write_text(TEXT, encoding, newline="\r\n")
    check("in.txt")


def test_json_as_inference_servers_take_it(tmp_path):
    tensors = [
        {"name": "ids", "shape": [1, 2], "datatype": "INT64", "data": [1, str(2**60 + 1)]},
        {"name": "x:0", "shape": [2], "datatype": "FP32", "data": [0.1, "-inf"]},
    ]
    for inputs in (tensors, json.loads(TEXT)):
        (tmp_path / "in.json").write_text(json.dumps({"inputs": inputs}))
        check("in.json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[[1,", "[[1.5,", r"'ids' has 1.5 at \[0, 0\], which is no int64 value"),
        ("[[1,", f"[[{2**63},", "no int64 value"),
        ("0.1", "1e39", r"'x:0' has 1e\+39 at \[0\], which is no float32 value"),
        ("0.1", "null", "has null"),
        ("0.1", '"0,1"', 'has "0,1"'),
        ("[[1,", "[[1], [1,", "rows of unequal length"),
        ('"x:0"', '"ids"', "the key 'ids' twice"),
        ("]\n}", "],\n}", "nor valid JSON.*line"),
    ],
)
def test_bad_json_is_named(tmp_path, old, new, message):
    (tmp_path / "in.json").write_text(TEXT.replace(old, new))
    with pytest.raises(InputError, match=message):
        check("in.json")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.int32([-5, 7]), np.int64),
        (np.int64([0, 1]), np.bool_),
        (np.float64([0.5, np.nan, -np.inf]), np.float16),
        (np.float64([3]), np.int8),
        (np.array([1.5], ">f4"), np.float32),
        (np.float32([1.5]), ml_dtypes.bfloat16),
    ],
)
def test_a_lossless_difference_is_converted(value, dtype):
    got = one(value, dtype)
    assert got.dtype == dtype
    np.testing.assert_array_equal(got.astype(np.float64), value)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.float64([0.1, 1e39]), np.float32),
        (np.float64([0.1]), np.int32),
        (np.float32([np.nan]), np.int64),
        (np.float64([2**63]), np.int64),
        (np.int64([-1]), np.uint64),
        (np.int64([2**53 + 1]), np.float64),
        (np.int64([2]), np.bool_),
        (np.float32([7e4]), np.float16),
        (np.array(["1"]), np.float32),
        (np.complex64([1]), np.float32),
    ],
)
def test_any_other_is_named(value, dtype):
    with pytest.raises(
        InputError, match=f"'x' has dtype {value.dtype}, expected {np.dtype(dtype)}"
    ):
        one(value, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", "<>")
def test_doubles_are_rounded(dtype, order):
    value = np.array([0.1, -np.inf, 1e-60], f"{order}f8")
    assert_same(one(value, dtype), value.astype(dtype), 0)


def test_files_are_known_by_their_content():
    np.savez("in.npz", **FEEDS)
    Path("in.npz").rename("in.json")
    check("in.json")
    Path("ids").write_bytes(onnx.numpy_helper.from_array(FEEDS["ids"]).SerializeToString())
    np.save("x.npy", FEEDS["x:0"])
    check("ids", f"x:0={Path('x.npy').rename('X.BIN')}")


@pytest.mark.parametrize("text", ["1.0,2.0\n3.0,4.0\n", '"a";"b"\r\n1;2\r\n', "a\tb\n1\t2\n"])
def test_csv_is_refused_as_such(text):
    Path("in").write_text(text)
    with pytest.raises(InputError, match="CSV"):
        check("in")


def test_names_that_numpy_confuses_are_read_apart():
    np.savez("in.npz", **{"y": [1], "y.npy": [2]})
    ports = [Port(name, np.dtype(np.int64), None) for name in ("y", "y.npy")]
    assert [x.item() for x in read_inputs(["in.npz"], ports).values()] == [1, 2]


@pytest.mark.parametrize(
    "values",
    [
        {"y": 1, "y.npy": 2},
        {"y": [1], "y[0]": 2},
        {"y\0z": 1},
        {"\udcff": 1},
        {"y": np.array(["a\0"], object)},
    ],
)
def test_what_numpy_would_misread_is_not_saved(values):
    with pytest.raises(InputError, match=r"\.npz file"):
        save_npz("out.npz", values)
    assert not Path("out.npz").exists()


def test_bfloat16_as_numpy_saves_it():
    value = np.array([1.5, -3], ml_dtypes.bfloat16)
    np.save("x.npy", value)
    assert_same(read_inputs(["x.npy"], [Port("x", value.dtype, None)])["x"], value)


def test_damaged_and_pickled_files_are_named(tmp_path):
    np.savez("in.npz", **FEEDS)
    np.save("in.npy", FEEDS["ids"])
    np.save("pickle.npy", np.array([{}]))
    for name in ("in.npz", "in.npy"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "junk.pb").write_bytes(b"\xff" * 9)
    (tmp_path / "lfs.npz").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name in ("in.npz", "in.npy", "pickle.npy", "empty.npy", "junk.pb", "lfs.npz"):
        with pytest.raises(PlanishError, match=name):
            check(name)


def test_an_input_given_twice_is_an_error():
    np.savez("in.npz", **FEEDS)
    np.save("ids.npy", FEEDS["ids"])
    with pytest.raises(InputError, match="'ids' is given twice"):
        check("in.npz", "ids.npy")


def test_strings_that_are_not_utf8_keep_their_bytes():
    [text] = one(np.array([b"caf\xe9"]), object)
    assert text.encode(errors="surrogateescape") == b"caf\xe9"
