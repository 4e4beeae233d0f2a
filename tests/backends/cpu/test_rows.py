"""Loops that are split into pieces, or take wider vectors, and scans along the lanes."""

import numpy as np
import pytest
from support.built import Built

from planish.backends.cpu.pieces import pieces_of
from planish.ir import dims
from planish.ir.scalar import Op
from planish.ops.core import elementwise, padding, reduction, scans, views
from planish.ops.core.padding import Border


@pytest.mark.parametrize("border", [Border.constant, Border.wrap])
def test_a_padded_row_has_three_pieces(border):
    [node] = Built(lambda x: padding.pad(x, {1: (3, 20)}, border), x=[5, 70]).kernels()
    assert pieces_of(node.body, dims.indices_in(node.axes)[-1]) == [(0, 3), (3, 70), (73, 20)]


@pytest.mark.parametrize("width", [70, "w"])
def test_padded_and_concatenated_rows(width):
    def graph(x, y):
        padded = [padding.pad(x, {0: (1, 0), 1: (3, 20)}, border) for border in Border]
        return [*padded, views.concat([x, y, x], 1), views.concat([x] * 5, 0)]

    calls = [{"n": n, "w": w, "v": v} for n, w, v in [(17, 70, 1), (2, 33, 0), (3, 9000, 4097)]]
    Built(graph, x=["n", width], y=["n", "v"]).check(*calls, tolerance=0)


def test_threads_share_the_pieces_of_one_long_row(device):
    built = Built(lambda x, y: views.concat([x, y, x], 0), x=["n"], y=[50_003])
    built.check({"n": 0}, {"n": 7}, {"n": 40_961}, device=device, tolerance=0)


def test_wide_columns(device):
    def graph(x):
        totals = [reduction.reduce(op, x, [0]) for op in (Op.add, Op.max)]
        return [*totals, scans.cumulative(Op.add, x, 0)]

    Built(graph, x=["n", 300]).check({"n": 1}, {"n": 133}, device=device)


def test_vectors_of_bytes(device):
    def graph(x, y):
        return [elementwise.apply(op, x, y) for op in (Op.add, Op.lt)]

    typed = "int8", ["n"]
    Built(graph, x=typed, y=typed).check({"n": 5}, {"n": 201}, device=device)


def test_exact_scans_along_rows(device):
    def graph(x, counts):
        sums = scans.cumulative(Op.add, counts, 1, exclusive=True)
        return [sums, *(scans.cumulative(op, x, 1) for op in (Op.min, Op.max))]

    built = Built(graph, x=[3, "n"], counts=("int32", [3, "n"]))
    feeds = built.feeds(n=53)
    feeds["x"][1, 21] = np.nan
    built.check({"n": 1}, feeds, device=device, tolerance=0)


def test_softmax_keeps_its_weights_in_its_result(device):
    built = Built(lambda x: reduction.softmax(x, [1]), x=[9, "n"])
    built.check({"n": 3}, {"n": 16}, {"n": 5003}, device=device)


@pytest.mark.parametrize("width", [2, 3, 4])
def test_short_rows_lie_along_the_lanes(width):
    built = Built(lambda x: reduction.softmax(x, [2]), x=[2, "n", width])
    built.check({"n": 1}, {"n": 37}, {"n": 20_001})
