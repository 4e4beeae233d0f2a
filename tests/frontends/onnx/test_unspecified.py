"""What ONNX's text leaves open is as in ONNX Runtime, and no attribute is dropped."""

import numpy as np
import pytest
from support.arrays import noise
from support.one_node import OneNode
from support.onnx_text import evaluated, parse, read
from support.peer import check_against_onnxruntime

import planish
from planish.errors import PlanishError


@pytest.mark.parametrize(("name", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_an_empty_sequence_ends_in_zeros(name, gates):
    states = [noise(1, 2, 2)] * (2 if name == "LSTM" else 1)
    inputs = noise(3, 2, 3), noise(1, 2 * gates, 3), noise(1, 2 * gates, 2), None, np.int32([3, 0])
    OneNode(name, *inputs, *states, fed=[0, 4], outputs=1 + len(states), hidden_size=2).check()


@pytest.mark.parametrize("fed", [[1], [0, 1]])
def test_concat_skips_an_operand_that_adds_nothing(fed):
    OneNode("Concat", noise(1, 0), noise(2, 3), axis=1, fed=fed, free=[0, 1]).check()
    with pytest.raises(PlanishError, match="must be equal"):
        OneNode("Concat", noise(0, 1), noise(2, 3), axis=1, fed=fed, free=[0, 1]).run()


def test_other_empty_operands():
    OneNode("ReduceMean", noise(2, 0), np.int64([1]), free=[1]).check()
    OneNode("Squeeze", noise(1, 2), np.int64([])).check()


def test_a_weight_that_is_listed_twice_is_one_weight():
    text = "g (float[2] x, float[2] w, float[2] w) => (float[2] y) { y = Add(x, w) }"
    check_against_onnxruntime(parse(text, w=noise(2, seed=1)), {"x": noise(2)})


def test_the_phase_of_an_empty_bin_is_zero():
    text = """g (float[n, 20, 1] x) => (float[n, 1, 11] phase, float[n, 20, 1] other) {
        spectrum = STFT(x, hop, window)
        re = Gather<axis = 3>(spectrum, zero) im = Gather<axis = 3>(spectrum, one)
        slope = Div(im, re) phase = Atan(slope)
        ratio = Div(x, x) other = Atan(ratio)
    }"""
    numbers = {"hop": np.int64(5), "zero": np.int64(0), "one": np.int64(1)}
    model = parse(text, window=np.float32(np.hanning(21)[:20]), **numbers)
    x = np.linspace(0, 0.2, 500, dtype=np.float32)[:, None, None].repeat(20, 1)
    results = planish.compile(model).run({"x": x})
    assert np.isfinite(results["phase"]).all()
    assert not results["phase"][0].any()
    assert np.isnan(results["other"][0]).all()


def test_statistics_are_in_double_if_stash_type_says_so():
    node = OneNode("RMSNormalization", np.float32([3e30, -3e30]), np.float32([1, 1]), stash_type=11)
    assert evaluated(read(node.model), **node.feeds)[0].tolist() == [1, -1]


def test_settings_that_contradict_each_other_are_refused():
    image = noise(1, 1, 4, 4)
    with pytest.raises(PlanishError, match="pads and auto_pad"):
        OneNode("Conv", image, image, auto_pad="VALID", pads=[1, 1, 1, 1]).run()
    with pytest.raises(PlanishError, match="scales and sizes"):
        OneNode("Resize", image, None, np.float32([1, 1, 2, 2]), np.int64([1, 1, 3, 3])).run()
