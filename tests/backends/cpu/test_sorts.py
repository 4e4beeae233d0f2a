"""The quicksort, beside NumPy's stable sort."""

import numpy as np
import pytest
from support.awkward import awkward
from support.built import Built, beside_guard_pages

from planish.backends.cpu.schedules import sort
from planish.ir import expr
from planish.ops.core import ordering


def stable_order(x, descending=False):
    _, ranks = np.unique(x if x.dtype.kind in "iu" else x.astype(float), return_inverse=True)
    return np.argsort((-ranks if descending else ranks).reshape(x.shape), 0, kind="stable")


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint32", "uint64", "int8"])
def test_all_some_and_one_rank(dtype):
    def ranks(x, k):
        count = k.shape[0]
        top = ordering.top_k(x, count, 0)[1]
        return ordering.argsort(x, 0), top, ordering.arg_kth(x, count - 1, 0)

    program = Built(ranks, x=(dtype, ["n", 2]), k=["k"]).program()
    rng = np.random.default_rng(0)
    for length, k in [(1, 1), (13, 13), (17, 2), (1000, 1), (3001, 20), (3001, 2500)]:
        x = rng.choice([*awkward(dtype), *np.arange(99).astype(dtype)], (length, 2)).astype(dtype)
        x[:, 1] = np.sort(x[:, 1] if k % 2 else rng.integers(5, 99, length))
        results = program.run({"x": beside_guard_pages(x), "k": np.zeros(k, np.float32)})
        wanted = stable_order(x), stable_order(x, True)[:k], stable_order(x)[k - 1 : k]
        for got, want in zip(results.values(), wanted, strict=True):
            np.testing.assert_array_equal(got, want)


def test_medians_with_nans():
    def medians(x):
        return [ordering.arg_median(x, 1, skip_nan=skips) for skips in (False, True)]

    x = np.random.default_rng(0).choice(np.float32([np.nan, -np.inf, 1, 2, 3, 4]), (200, 7))
    x[0] = np.nan
    plain, skipping = Built(medians, x=["m", "n"]).program().run({"x": x}).values()
    for row, [a], [b] in zip(x, plain, skipping, strict=True):
        numbers = np.sort(row[~np.isnan(row)])
        middle = numbers[(len(numbers) - 1) // 2] if len(numbers) else np.nan
        np.testing.assert_equal([row[a], row[b]], [middle if len(numbers) == 7 else np.nan, middle])


def test_suppression_past_the_copied_terms(monkeypatch):
    monkeypatch.setattr(sort, "_MOST_COPIED", 5)

    def spaced(x):
        def is_near(earlier, row, at):
            return abs(x[row, earlier] * 2 - x[row, at] * 2) < 0.2

        def score(*index):
            return expr.select(x[index] > -1.9, x[index], np.nan)

        return ordering.suppress(x.graph, x.shape, score, is_near, x.shape[1])

    Built(spaced, x=[2, "n"]).check({"n": 150}, {"n": 1})
