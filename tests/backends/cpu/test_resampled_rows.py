"""Rows whose lanes read close together, far apart, or backwards."""

import numpy as np
import pytest
from support.built import Built

from planish.ops.core import indexing, padding
from planish.ops.nn import resize


@pytest.mark.parametrize("border", ["edge", "reflect", "wrap"])
def test_padded_rows(border):
    built = Built(lambda x: padding.pad(x, {1: (5, 19)}, padding.Border[border]), x=[20, "w"])
    built.check({"w": 75}, {"w": 24}, tolerance=0)


@pytest.mark.parametrize("width", [20, 31, 33, 48, 64, 80, 97, 192])
def test_resized_rows(width):
    def nearest(x):
        return resize.nearest(x, {1: resize.to_size(x.graph, 64, width)}, resize.Rounding.floor)

    Built(nearest, x=[17, 64]).check(tolerance=0)


def test_gathered_lanes_in_any_order():
    built = Built(lambda x, ids: indexing.gather(x, ids, 1), x=[2, 40], ids=("int64", [80]))
    runs = [np.full(16, 39), np.arange(24, 40), np.arange(16)[::-1], [3, 20] + [5] * 14]
    ids = np.concatenate([*runs, [30, 38, 31, 33] * 3 + [39] * 4])
    built.check(built.feeds() | {"ids": ids}, tolerance=0)


def test_a_resized_row_in_padding_reads_nothing_outside():
    def padded(x):
        row = resize.nearest(x, {1: resize.to_size(x.graph, 64, 45)}, resize.Rounding.floor)
        return padding.pad(row, {0: (1, 2), 1: (40, 21)})

    Built(padded, x=[17, 64]).check(tolerance=0)
