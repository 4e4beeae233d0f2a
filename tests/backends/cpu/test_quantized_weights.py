"""Matmuls with quantised weights. test_targets.py has some on other instruction sets."""

import ml_dtypes
import numpy as np
import pytest
from support.arrays import noise
from support.built import Built, assert_close
from support.onnx_text import evaluated, read
from support.quantized_weights import MATMULS, check, codes, dequantized, n_bits

import planish
from planish.ops.core import linear, views
from planish.ops.nn import activations
from planish.ops.quant.quantization import dequantize
from planish.runtime.cpu.device import CpuDevice


@pytest.mark.parametrize("name", MATMULS)
def test_every_spelling(name):
    check(MATMULS[name][0], CpuDevice(2), 0, 1, 3, 4, 19)


@pytest.mark.parametrize(
    ("model", "bits"),
    [
        (n_bits(4, 256, 256, 32), 5),
        (n_bits(2, 256, 256, 64, "packed"), 2.625),
        (n_bits(4, 256, 256, 32, "packed", groups=True), 5.25),
        (dequantized(ml_dtypes.float4_e2m1fn, 256, 256, 32, axis=1), 5),
        (dequantized(ml_dtypes.float8_e5m2, 256, 256, axis=1), 8.125),
    ],
    ids=["4 bits", "2 bits", "groups", "across", "fp8"],
)
def test_weights_stay_packed(model, bits):
    [variant] = planish.compile(model)._variants
    held = sum(x.nbytes for x in variant.weights.values())
    assert held * 8 / 256**2 == pytest.approx(bits, abs=0.3)


def test_a_batch_of_weights_whose_columns_are_heads():
    def heads(x):
        parts = codes(ml_dtypes.int4, 2, 40, 72), noise(2, 2, 72)
        weight = dequantize(*map(x.graph.weight, parts), axis=1, block_size=32)
        split = views.reshape(linear.matmul(x, weight), [2, x.shape[1], 3, 24])
        return activations.activate(activations.relu, views.transpose(split, [0, 2, 1, 3]))

    Built(heads, x=[2, "n", 40]).check({"n": 1}, {"n": 600})


@pytest.mark.parametrize("rows", [3, 9])
def test_what_is_not_finite_stays_in_its_row(rows):
    model, x = n_bits(4, 40, 20, 16, "packed"), noise(rows, 40)
    x[1, 0], x[2, 39] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        [wanted] = evaluated(read(model), x=x)
    assert np.isfinite(wanted[0]).all()
    assert_close(planish.compile(model).run({"x": x})["y"], wanted, 2e-6)


def test_a_bad_group_is_reported():
    model = n_bits(4, 64, 20, 32, groups=True)
    [groups] = (x for x in model.graph.initializer if x.name == "g")
    groups.raw_data = np.full(64, 2, np.int32).tobytes()
    with pytest.raises(planish.PlanishError, match="index out of range"):
        planish.compile(model)
