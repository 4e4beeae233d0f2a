"""A source with a key is built once for all processes, and for any values of its weights."""

import numpy as np
import pytest
from support.arrays import assert_same, noise

from planish.executable.signature import Port
from planish.jit.compiler import compile_source
from planish.jit.devices import open_device
from planish.ops.builder import Builder
from planish.ops.core.linear import matmul
from planish.ops.core.views import transpose
from planish.ops.inputs import declare_inputs

X = noise(3, 64)


class Layer:
    """`x @ w`, with its axes in the given order."""

    inputs = (Port("x", np.dtype(np.float32), ("n", 64)),)
    outputs, overridable = (Port("y", None, None),), ()

    def __init__(self, w, order=(0, 1), key="layer"):
        self.weights, self.key, self.builds = {"w": w, "order": np.int64(order)}, key, 0

    def cache_key(self):
        return self.key

    def build(self, example):
        self.builds += 1
        graph = Builder(example)
        w, order = (graph.weight(x, name) for name, x in self.weights.items())
        y = matmul(declare_inputs(graph, self.inputs, example)["x"], w)
        return graph.finish([transpose(y, graph.array(order).tolist())]), graph.guards

    def check(self):
        result = compile_source(self, open_device("cpu")).run({"x": X})["y"]
        assert_same(result, (X @ self.weights["w"]).transpose(self.weights["order"]), 1e-4)
        return self.builds


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANISH_CACHE", str(tmp_path))
    assert Layer(noise(64, 48)).check() == 1
    return tmp_path / "executables"


def test_other_values_build_nothing():
    assert Layer(noise(64, 48, seed=1)).check() == 0


def test_another_key_or_a_weight_that_decides_structure_builds_again():
    assert Layer(noise(64, 48), key="other").check() == 1
    assert Layer(noise(64, 48), order=(1, 0)).check() == 1


def test_an_entry_holds_no_weights_and_may_be_damaged(folder):
    [entry] = folder.iterdir()
    assert noise(64, 48)[5, :4].tobytes() not in entry.read_bytes()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [Layer(noise(64, 48)).check() for _ in range(2)] == [1, 0]
