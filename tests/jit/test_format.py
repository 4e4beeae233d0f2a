"""Files of format 1 must open for good. Never write these anew: they hold no native code."""

import struct
from pathlib import Path

import numpy as np
import pytest
import xxhash
from support.arrays import assert_same
from support.onnx_text import parse
from support.recorded import assert_repeats, read_calls

import planish
from planish.errors import ModelError
from planish.executable.saved import archive

HERE = Path(__file__).parent


def test_from_onnx():
    """It is test_saving.py's CONTROL."""
    program = planish.load(HERE / "format-1.planish")
    x, words = np.arange(6, dtype=np.float32).reshape(2, 3), np.array(["a", "é"], object)
    feeds = {"x": x, "trips": np.array(2), "flag": np.array(True), "words": words}
    results = program.run(feeds)
    assert_same(results["y"], x * 2.25)
    assert_same(results["z"], np.float32([-22.5, 33.75]))
    assert results["shouted"].tolist() == ["a!", "é!"]
    assert_same(program.run(feeds | {"flag": np.array(False)})["z"], np.float32([3.75] * 2))


@pytest.mark.parametrize(
    ("name", "framework", "case"),
    [
        ("tensorflow", "tensorflow", "operators.pb/loops"),
        ("tensorflow-switches", "tensorflow", "switches.pb/y"),
        ("mxnet", "mxnet", "lstm"),
    ],
)
def test_from_a_dataflow_graph(name, framework, case):
    calls = read_calls(HERE.parent / "frontends" / framework / "data" / "expected.npz")[case]
    assert_repeats(planish.load(HERE / f"format-1-{name}.planish"), calls)


def test_from_pytorch():
    """It is this function, exported for up to 8 rows and compiled with a precision."""
    torch = pytest.importorskip("torch")

    def forward(input, count):
        y = (input @ torch.arange(6.0).view(3, 2)).masked_fill(input[:, :2] > 6, -torch.inf)
        turned = (input.t().contiguous().t() * 2j).imag.clone().as_strided([2], [1], 1)
        steps = torch.arange(input.shape[0] // 2 + count).double()
        return y.max(1).values, turned, steps, torch.nn.functional.gelu(input, approximate="tanh")

    program = planish.load(HERE / "format-1-torch.planish")
    assert program._precision.dtype.name == "bfloat16"
    x = torch.arange(15.0).view(5, 3)
    results = program.run({"input": x, "count": np.array(4)})
    assert_same([*results.values()], [each.numpy() for each in forward(x, 4)])
    with pytest.raises(planish.PlanishError, match="at most 8"):
        program.run({"input": torch.ones(9, 3), "count": np.array(4)})


@pytest.fixture
def path(tmp_path):
    planish.compile(parse("g (float[2] x) => (y) { y = Neg(x) }")).save(tmp_path / "model.planish")
    return tmp_path / "model.planish"


def test_damage_anywhere_is_found(path):
    whole = path.read_bytes()
    places = [*range(40), *range(40, len(whole), 97), *range(len(whole) - 40, len(whole))]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for damaged in [*flipped, *(whole[:at] for at in places), whole + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(ModelError, match=r"model\.planish.*damaged"):
            planish.load(path)


@pytest.mark.parametrize("checksum", [xxhash.xxh3_128_digest, xxhash.xxh64_digest])
def test_later_format_asks_for_an_upgrade(path, checksum):
    content = bytearray(path.read_bytes()[:-16])
    struct.pack_into("<Q", content, len(archive.MAGIC), archive.VERSION + 1)
    path.write_bytes(content + checksum(content))
    with pytest.raises(ModelError, match=r"format version 2.*upgrade planish"):
        planish.load(path)


def rewrite(path, change):
    file = archive.Archive(path)
    head = file["program"]
    change(head)
    archive.write(path, {"program": head, "model": file["model"], "a later section": [1]})


@pytest.mark.parametrize(
    "change",
    [
        lambda head: head.update(front_end="later"),
        lambda head: head.update(precision={"dtype": "later"}),
        lambda head: head["inputs"][0].update(dtype="later"),
        lambda head: head["inputs"][0].update(containers=["later"]),
    ],
)
def test_what_a_later_release_adds_is_named(path, change):
    rewrite(path, change)
    with pytest.raises(ModelError, match="'later', which needs a later release"):
        planish.load(path)


def test_sections_and_fields_that_are_not_known_are_passed_over(path):
    rewrite(path, lambda head: head.update(later=1))
    assert planish.load(path).run({"x": np.float32([1, 2])})["y"].tolist() == [-1, -2]
