"""The checks of a call hold after earlier calls have passed them."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.built import Built
from support.onnx_text import parse

import planish
from planish.errors import ExecutionError, InputError
from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.ops.core import elementwise, selection

TWO = "g (float[n, n] a, float[n, n] b, int64 unused) => (y, z) { z = Sub(a, b) y = Neg(a) }"


@pytest.fixture
def warm():
    program = planish.compile(parse(TWO))
    feeds = {"a": noise(3, 3), "b": noise(3, 3, seed=1), "unused": np.array(0)}
    program.run(feeds)
    return program, feeds


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + 1,
        lambda x: x.T,
        lambda x: x[::-1],
        lambda x: x[:2, :2],
        lambda x: np.broadcast_to(x[0], (3, 3)),
        np.ma.masked_array,
    ],
)
def test_any_layout_and_order(warm, change):
    program, feeds = warm
    a, b = change(feeds["a"]), change(feeds["b"])
    for given in [feeds | {"a": a, "b": b}, {"b": b, "unused": np.int64(0), "a": a}] * 2:
        results = program.run(given)
        assert list(results) == ["y", "z"]
        assert_same([*results.values()], [np.asarray(-a), np.asarray(a - b)])


def test_bad_calls_are_still_refused(warm):
    program, feeds = warm
    a = feeds["a"]
    lookalike = SimpleNamespace(dtype=a.dtype, shape=[3, 3], strides=a.strides)
    wrong = [a.view(np.int32), a.astype(">f4"), a.ravel(), a.tolist(), None, lookalike]
    for bad in [*(feeds | {"a": x} for x in wrong), {"a": a}, feeds | {"c": a}, [a], None]:
        with pytest.raises(InputError):
            program.run(bad)
    for bad in (["c"], "a", True, a, [a], feeds["unused"]):
        with pytest.raises(InputError, match="donate"):
            program.run(feeds, donate=bad)


def test_tensors_of_pytorch_are_adopted_on_every_call(warm):
    torch = pytest.importorskip("torch")
    program, feeds = warm
    a = torch.from_numpy(feeds["a"])
    for x in (a, a + 1, a.T, a[:1].expand(3, 3), torch.complex(a, a).conj().imag):
        assert_same(program.run(feeds | {"a": x})["z"], x.numpy(force=True) - feeds["b"])
    for bad in (a.double(), a.to("meta"), a.to_sparse()):
        with pytest.raises(InputError):
            program.run(feeds | {"a": bad})


@pytest.mark.parametrize("bad", [5, "y", [], [["y"]], np.arange(2)])
@pytest.mark.parametrize("option", ["outputs", "shapes"])
def test_bad_options_are_named(option, bad):
    with pytest.raises(InputError, match=option):
        planish.compile(parse(TWO), **{option: bad})


def test_results_are_new_each_time(warm):
    program, feeds = warm
    assert not np.shares_memory(program.run(feeds)["y"], program.run(feeds)["y"])


def test_a_fault_spoils_one_call_only():
    program = planish.compile(parse("g (int32[1] a, int32[1] b) => (y) { y = Div(a, b) }"))
    for _ in range(2):
        assert program.run({"a": np.int32([6]), "b": np.int32([3])})["y"] == 2
        with pytest.raises(ExecutionError, match="division by zero"):
            program.run({"a": np.int32([6]), "b": np.int32([0])})


def test_repeated_calls_follow_the_sizes_that_data_decides():
    def graph(x, y):
        positive = elementwise.pointwise(lambda a: a > 0, x, dtype=DType.bool)
        return elementwise.apply(Op.add, selection.compress(x, positive, 0), y)

    program, y = Built(graph, x=[4], y=[2]).program(), np.float32([10, 20])
    for x, sums in [([1, 0, 2, 0], [11, 22]), ([0, 3, 0, 0], [13, 23])] * 2:
        assert program.run({"x": np.float32(x), "y": y})["y0"].tolist() == sums
        with pytest.raises(planish.PlanishError, match="do not broadcast"):
            program.run({"x": np.ones(4, np.float32), "y": y})
