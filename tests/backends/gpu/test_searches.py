"""Kernels whose work depends on the data: suppression, walks down trees, and selection."""

import numpy as np
import pytest
from support.built import Built
from support.forests import check_forest

from planish.backends.gpu.schedules import suppress
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.ops.core import ordering, reduction
from planish.ops.core.elementwise import pointwise


@pytest.mark.parametrize("width", [16, 1024])
def test_suppression(gpu, monkeypatch, width):
    monkeypatch.setattr(suppress, "_WIDTH", width)

    def spaced(x, most):
        def is_near(earlier, row, at):
            return abs(x[row, earlier] - x[row, at]) < 0.3

        def score(*index):
            return expr.select(x[index] > -1.5, x[index], np.nan)

        return ordering.suppress(x.graph, x.shape, score, is_near, most.shape[0])

    calls = {"n": 50, "k": 20}, {"n": 50, "k": 3}, {"n": 1, "k": 1}, {"n": 0, "k": 0}
    Built(spaced, x=[2, "n"], most=["k"]).check(*calls, device=gpu)


@pytest.mark.parametrize(("count", "dtype"), [(1, "float32"), (5, "float64")])
def test_trees(gpu, count, dtype):
    check_forest(count, dtype, gpu)


@pytest.mark.parametrize("dtype", [DType.int32, DType.int64])
@pytest.mark.parametrize("op", [Op.min, Op.max])
def test_extreme_of_negated_integers(gpu, op, dtype):
    def extreme(x):
        negated = pointwise(lambda a: -expr.cast(a * 99, dtype), x, dtype=dtype)
        return reduction.reduce(op, negated, [1])

    Built(extreme, x=[2, 4096]).check({}, device=gpu)


def test_top_k_of_a_symbolic_count(gpu):
    source = Built(lambda x, k: ordering.top_k(x, k.shape[0], 1)[1], x=[1, "n"], k=["k"])
    source.check({"n": 600, "k": 5}, {"n": 600, "k": 70}, {"n": 9, "k": 0}, device=gpu)
