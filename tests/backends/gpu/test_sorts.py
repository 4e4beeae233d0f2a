"""Sorts against NumPy's stable one."""

import ml_dtypes
import numpy as np
import pytest
from support.awkward import INTEGERS, awkward
from support.built import Built

from planish.backends.gpu.schedules import sort
from planish.ops.core import ordering


@pytest.fixture
def small_runs(monkeypatch):
    """So that rows short enough for the interpreter take several passes."""
    for name, value in {"_LONGEST_COUNTED": 8, "_BLOCK": 4, "_WAYS": 4}.items():
        monkeypatch.setattr(sort, name, value)


def stable_order(x, descending):
    """Along axis 0."""
    _, ranks = np.unique(x if x.dtype.kind in "iu" else x.astype(float), return_inverse=True)
    return np.argsort(-ranks if descending else ranks, 0, kind="stable")


def check(device, dtype, descending, shape, *calls):
    source = Built(lambda x: ordering.argsort(x, 0, descending=descending), x=(dtype, shape))
    program, rng = source.program(device), np.random.default_rng(0)
    for call in calls or [shape]:
        x = rng.choice(awkward(dtype), call)
        np.testing.assert_array_equal(program.run({"x": x})["y0"], stable_order(x, descending))


def check_top(device, k, length):
    """The greatest are spread out in one row, and side by side in the other."""
    spread = np.random.default_rng(0).integers(0, length // 2, length)
    x = np.stack([spread, np.sort(spread)], 1).astype(np.float32)
    program = Built(lambda x: ordering.top_k(x, k, 0)[1], x=["n", 2]).program(device)
    np.testing.assert_array_equal(program.run({"x": x})["y0"], stable_order(x, True)[:k])


@pytest.mark.parametrize("descending", [False, True])
def test_any_length(gpu, small_runs, descending):
    check(gpu, "float32", descending, ["n", 2], *((n, 2) for n in (0, 1, 4, 5, 16, 17, 65)))


@pytest.mark.parametrize("shape", [[0, 2], [1, 3], [5, 70], [8], [9], [16], [17, 3], [64], [70]])
def test_fixed_lengths(gpu, small_runs, shape):
    check(gpu, "float32", True, shape)


@pytest.mark.parametrize(
    "dtype", [*INTEGERS, "bool", "float16", "float64", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
)
def test_every_type(gpu, small_runs, dtype):
    for descending in (False, True):
        check(gpu, dtype, descending, [29])


def test_offsets_of_64_bits(gpu, small_runs, monkeypatch):
    monkeypatch.setattr("planish.backends.gpu.offsets.NARROW_LIMIT", 1)
    check(gpu, "int8", True, ["n", "m"], [19, 2])


@pytest.mark.parametrize("k", [2, 4, 7, 20])
def test_the_top_few(gpu, small_runs, k):
    check_top(gpu, k, 77)


def test_rows_either_side_of_the_longest_that_is_counted(gpu):
    for length in (512, 513):
        check(gpu, "float32", False, [length])


def test_long_rows(card):
    check(card, "float32", True, ["n", 2], [150_000, 2], [4097, 2], [3_000_000, 2])
    check_top(card, 1000, 150_000)
