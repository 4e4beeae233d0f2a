"""The 16-bit matmul units: for real where this machine or qemu can, and as software models."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import bfloat16_models
from support.arrays import noise
from support.built import Built, assert_close
from support.kernels import MODELS, conv, dense

from planish.backends.cpu.codegen import amx, self_check
from planish.executable.cpu import target as targets
from planish.executable.cpu.matmul_units import Shape
from planish.executable.cpu.target import named_target
from planish.ir.dtypes import DType
from planish.ops.core import elementwise
from planish.runtime.cpu.device import CpuDevice

LEVELS = ["znver4", "sapphirerapids", "neoverse-v1"]
on_each_unit = pytest.mark.parametrize("device", LEVELS, indirect=True)


@on_each_unit
@pytest.mark.parametrize("name", bfloat16_models.MODELS)
def test_bfloat16_models(device, name):
    source, calls = bfloat16_models.MODELS[name]
    source.check(*calls, device=device, tolerance=1e-2)


@pytest.mark.parametrize("level", LEVELS)
def test_software_models_are_exact(level):
    source = Built(lambda x: dense(x, 83), x=["n", 201])
    program = source.program(CpuDevice(2, named_target(level).on_host()), "bfloat16")
    feeds = source.feeds(n=37)  # Every product and sum is exact.
    np.testing.assert_array_equal(program.run(feeds)["y0"], source.expected(feeds)[0])


@on_each_unit
def test_precision_rounds_operands_and_nothing_else(device):
    source, x = Built(lambda x: dense(x, 50), x=["n", 64]), noise(9, 64)
    rounded = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    got = source.program(device, "bfloat16").run({"x": x})["y0"]
    assert_close(got, source.expected({"x": rounded})[0], 1e-6)


@on_each_unit
def test_a_network_with_precision(device):
    source, _ = MODELS["network"]
    feeds = source.feeds(n=2)
    got = source.program(device, "bfloat16").run(feeds)["y0"]
    assert_close(got, source.expected(feeds)[0], 5e-2)


@on_each_unit
def test_extreme_values_stay_in_their_rows(device):
    source = Built(lambda x: dense(x, 50), x=["n", 35])
    x = source.feeds(n=40)["x"]
    x[1, 0], x[2, 34], x[3, 7], x[4, 9] = np.inf, np.nan, np.finfo(np.float32).min, -np.inf
    with np.errstate(all="ignore"):
        [want] = source.expected({"x": x})
    got = source.program(device, "bfloat16").run({"x": x})["y0"]
    np.testing.assert_allclose(got, want, rtol=1e-2)


@on_each_unit
@pytest.mark.parametrize("key", [100, 101, 130])
def test_attention_keeps_values_that_are_not_finite(device, key):
    source, _ = bfloat16_models.MODELS["attention"]
    feeds = source.feeds(m=20, n=131)
    feeds["v"][0, key, 3] = np.nan  # In a block that the mask hides.
    feeds["v"][1, 0, 5] = np.inf
    with np.errstate(invalid="ignore"):
        source.check(feeds, device=device, tolerance=1e-2)


@on_each_unit
def test_attention_with_keys_in_parts(device):
    source, _ = bfloat16_models.MODELS["attention"]
    source.check({"m": 20, "n": 700}, device=device, tolerance=1e-2)


def test_winograd_keeps_an_infinity_in_its_windows():
    source, _ = bfloat16_models.MODELS["winograd"]
    feeds, target = source.feeds(), named_target("znver4").on_host()
    feeds["x"][0, 5, 5, 3] = np.inf
    with np.errstate(invalid="ignore"):
        source.check(feeds, device=CpuDevice(1, target), tolerance=1e-2)


@on_each_unit
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (3, 1), (10, 2), (32, 8)])
def test_filling_up_a_step_reads_nothing_outside_the_window(device, channels, groups):
    source = bfloat16_models.built(lambda x: conv(x, 40, groups=groups), x=[1, channels, 9, 11])
    feeds = source.feeds()
    feeds["x"][0, channels // 2, 4, 5] = np.nan
    source.check(feeds, device=device, tolerance=1e-2)


def test_rounding_to_bfloat16_is_exact():
    high = np.arange(1 << 16, dtype=np.uint32) << 16
    x = (high[:, None] | np.uint32([0, 0x7FFF, 0x8000, 0x8001])).view(np.float32).ravel()
    program = Built(lambda x: elementwise.cast(x, DType.bfloat16), x=["n"]).program()
    got, is_nan = program.run({"x": x})["y0"], np.isnan(x)
    assert got[~is_nan].tobytes() == x[~is_nan].astype(ml_dtypes.bfloat16).tobytes()
    assert np.isnan(got[is_nan].astype(np.float32)).all()


@pytest.mark.parametrize("is_faulty", [False, True])
def test_amx_is_dropped_if_it_fails_its_check(monkeypatch, is_faulty):
    target = named_target("sapphirerapids").on_host()
    if is_faulty:
        monkeypatch.setattr(amx._Model, "multiply", lambda *_: None)
        target = replace(target, converts_float16=False)  # The verdict is kept for each target.
    assert self_check.checked(target) == (target.without(Shape.tile) if is_faulty else target)
    for name in ("matmul", "attention"):
        source, calls = bfloat16_models.MODELS[name]
        source.check(calls[1], device=CpuDevice(1, target), tolerance=1e-2)


@pytest.mark.parametrize("is_allowed", [False, True])
def test_amx_needs_the_system_s_permission(monkeypatch, is_allowed):
    host = named_target("sapphirerapids")
    monkeypatch.setattr(targets, "llvm_names", lambda: [host.triple, host.cpu, host.features])
    monkeypatch.setattr(targets, "request_amx", lambda: is_allowed)
    unit = targets.host_target.__wrapped__().unit_for(DType.bfloat16)
    assert unit.name == ("AMX-BF16" if is_allowed else "AVX512-BF16")
