"""Matmuls whose right operand is an input, as unfrozen weights are."""

import ml_dtypes
import numpy as np
import pytest
from support.built import Built, weight

from planish.ir.scalar import Op
from planish.ops.core import elementwise, linear, views


def layer(dtype, depth, width, is_transposed, rows="m", batch=()):
    def function(x, w):
        w = views.transpose(w, [*range(len(batch)), w.rank - 1, w.rank - 2]) if is_transposed else w
        return elementwise.apply(Op.add, linear.matmul(x, w), weight(x, width))

    sides = [width, depth] if is_transposed else [depth, width]
    return Built(function, x=(dtype, [*batch, rows, depth]), w=(dtype, [*batch, *sides]))


each_layout = pytest.mark.parametrize("is_transposed", [False, True])


@each_layout
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("depth", "width"), [(1700, 70), (35, 1203)])
def test_every_count_of_rows_with_no_packed_copy(dtype, depth, width, is_transposed):
    source = layer(dtype, depth, width, is_transposed)
    calls = ({"m": m} for m in (0, 1, 3, 8, 9, 530))
    program = source.check(*calls, tolerance=1e-5 if dtype is np.float32 else 1e-2)
    [segment] = program._variants[0].graph.nodes
    assert all(depth * width != node.output.size for node in segment.nodes)
    assert len(segment.nodes) <= 2


@each_layout
@pytest.mark.parametrize("rows", [1, 2, 40])
def test_a_batch_with_fixed_rows(rows, is_transposed):
    layer(np.float32, 130, 131, is_transposed, rows, batch=[3]).check()


@each_layout
@pytest.mark.parametrize(
    "device", ["x86-64", "x86-64-v3", "sapphirerapids", "neoverse-v1"], indirect=True
)
def test_other_targets(device, is_transposed):
    source = layer(ml_dtypes.bfloat16, 134, 141, is_transposed)
    source.check({"m": 5}, {"m": 37}, device=device, tolerance=1e-2)


@each_layout
@pytest.mark.parametrize("rows", [3, 20])
def test_what_is_not_finite_stays_in_its_row_and_column(rows, is_transposed):
    source = layer(np.float32, 130, 131, is_transposed)
    feeds = source.feeds(m=rows)
    feeds["x"][1, 0], feeds["w"][1, 0], feeds["w"][-1, -1] = np.nan, np.inf, np.inf
    with np.errstate(invalid="ignore"):
        source.check(feeds)
