"""Convolutions and attention whose operands repeat elements store each of them about once."""

import numpy as np
import pytest
from support.built import Built
from support.kernels import HALVING, SAME, conv

from planish.ir import dims
from planish.ir.reductions import Dot, anchor_of
from planish.ops.core import linear, padding, reduction, views

SIZES = [{"h": 9, "w": 21}, {"h": 4, "w": 4}]


def kernels(program):
    [segment] = program._variants[0].graph.nodes
    return segment.nodes


def largest_stored(program):
    return max(dims.estimate(node.output.size) for node in kernels(program))


def mirrored(x):
    return padding.pad(x, {2: (3, 3), 3: (3, 3)}, padding.Border.reflect)


def shuffled(x):
    return views.depth_to_space(x, 2, depth_first=False)


@pytest.mark.parametrize(
    ("view", "windows"),
    [(mirrored, [linear.Window(7)] * 2), (shuffled, SAME), (shuffled, HALVING)],
    ids=["mirrored", "shuffled", "shuffled and strided"],
)
def test_windows_of_a_resampled_image_are_not_copied(view, windows):
    source = Built(lambda x: conv(view(x), 10, windows), x=[2, 40, "h", "w"])
    assert largest_stored(source.check(*SIZES)) < 2 * (2 * 40 * 32 * 32)


@pytest.mark.parametrize(
    ("filters", "windows"),
    [(3, SAME), (2, [linear.Window(9, 1, 1, 4, 2)] * 2), (3, [SAME[0], HALVING[0]])],
)
def test_few_filters_share_their_vectors_with_taps(filters, windows):
    source = Built(lambda x: conv(x, filters, windows), x=[2, 96, "h", "w"])
    spoilt = source.feeds(h=6, w=7)
    spoilt["x"][1, 5, 0, 6] = np.nan
    program = source.check(*SIZES, spoilt)
    [matmul] = (node for node in kernels(program) if isinstance(anchor_of(node.body), Dot))
    taps = windows[0].size * windows[1].size
    is_worth_it = 4 * filters <= program._device.target.lanes()
    assert anchor_of(matmul.body).extent < 96 * taps or not is_worth_it


@pytest.mark.parametrize(
    ("groups", "depth", "filters", "windows"),
    [
        (24, 1, 2, [linear.Window(7, 2, 1, 3, 3)] * 2),
        (13, 4, 4, SAME),
        (13, 8, 8, HALVING),
        (9, 2, 4, [linear.Window(3, 1, 2, 2, 2)] * 2),
        (1100, 1, 2, SAME),
    ],
)
def test_narrow_groups_share_vectors(groups, depth, filters, windows):
    def layers(x):
        y = conv(views.transpose(x, [0, 3, 1, 2]), groups * filters, windows, groups)
        return views.transpose(y, [0, 2, 3, 1])

    source = Built(layers, x=[2, "h", "w", groups * depth])
    spoilt = source.feeds(h=3, w=9)
    spoilt["x"][1, 2, 0, 5] = np.inf
    program = source.check(*SIZES, spoilt)
    assert (anchor_of(kernels(program)[0].body) is None) == (
        2 * filters <= program._device.target.lanes()
    )


def test_a_bias_for_rows_and_columns_of_keys_is_not_expanded():
    def attention(q, down, across):
        scores = linear.matmul(q, views.transpose(q, [0, 2, 1]))
        biased = q.graph.map(
            scores.shape,
            q.dtype,
            lambda h, i, k: scores[h, i, k] + down[h, i, k // 9] + across[h, i, k % 9],
        )
        return linear.matmul(reduction.softmax(biased, [-1]), q)

    source = Built(attention, q=[2, 72, 8], down=[2, 72, 8], across=[2, 72, 9])
    assert largest_stored(source.check()) == 2 * 72 * 9
