"""Copies that transpose in registers, and reshapes that need not move anything out of order."""

import pytest
from support.built import Built

from planish.ir.scalar import Op
from planish.ops.core import elementwise, views


def test_edges_on_every_target(device):
    built = Built(lambda x: views.transpose(x, [1, 0]), x=["h", "w"])
    sizes = [(32, 16), (33, 47), (1, 40), (40, 1), (0, 5)]
    built.check(*({"h": h, "w": w} for h, w in sizes), device=device, tolerance=0)


@pytest.mark.parametrize("order", [[0, 2, 3, 1], [3, 1, 0, 2]])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_outer_axes(order, dtype):
    built = Built(lambda x: views.transpose(x, order), x=(dtype, ["n", 32, 19, 21]))
    built.check({"n": 2}, tolerance=0)


def test_flattened_images():
    built = Built(lambda x: views.reshape(x, (20, 3 * 17 * 18)), x=[20, 3, 17, 18])
    built.check(tolerance=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "uint8"])
def test_arithmetic_on_a_transposed_operand(dtype):
    def graph(x, row, column):
        return elementwise.combine(Op.max, [views.transpose(x, [1, 0]), row, column])

    Built(graph, x=(dtype, [130, 147]), row=(dtype, [130]), column=(dtype, [147, 1])).check(
        tolerance=0
    )


def test_short_axes(device):
    built = Built(lambda x: views.transpose(x, [0, 2, 1]), x=[300, 7, 11])
    built.check(device=device, tolerance=0)


def test_a_quarter_turn():
    built = Built(lambda x: views.transpose(views.flip(x, 1), [1, 0]), x=["h", "w"])
    built.check({"h": 33, "w": 47}, {"h": 2, "w": 1}, tolerance=0)
