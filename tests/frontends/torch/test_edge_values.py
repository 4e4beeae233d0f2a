"""Values and shapes that OpInfo's samples leave out."""

import math

import pytest
import torch
from support.pytorch import assert_same, compiled, fresh_inference
from torch.nn import functional as F

EDGES = [0.0, -0.0, 0.1, 1.0, -1.0, 8.0, 1000.0, -3.5, 1e30, math.inf, -math.inf, math.nan]


@pytest.fixture(autouse=True)
def _inference():
    with fresh_inference():
        yield


def test_binary_functions():
    def function(x, y):
        functions = torch.atan2, torch.hypot, torch.floor_divide, torch.fmax, torch.remainder
        results = [each(x, y) for each in functions]
        return *results, x.copysign(y).signbit(), x.log2().floor(), x.log10().floor(), x.pow(0.5)

    x = torch.tensor(EDGES).repeat(len(EDGES) - 4, 1)
    y = torch.tensor([n for n in EDGES if n not in (0.1, -3.5, 1000, 1e30)])[:, None]
    assert_same(compiled(function)(x, y), function(x, y))


def test_attention():
    def function(query, key, mask):
        attend = F.scaled_dot_product_attention
        return (
            attend(query, key, key, mask, enable_gqa=True),
            attend(query, key, key, is_causal=True, scale=0.3, enable_gqa=True),
            attend(query[0], query[1], query[1], mask[:, :3]),
        )

    mask = torch.rand(3, 5) > 0.3
    mask[1] = False
    inputs = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), mask
    assert_same(compiled(function)(*inputs), function(*inputs))


def test_resampling_with_dynamic_sizes():
    def function(x):
        return (
            F.interpolate(x, scale_factor=1.5),
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.interpolate(x, size=(3, 4), mode="bicubic", antialias=True),
            F.interpolate(x, scale_factor=0.6, mode="bilinear", antialias=True),
            F.adaptive_avg_pool2d(x, 3),
        )

    fast = compiled(function, dynamic=True)
    for x in (torch.randn(2, 3, 7, 10), torch.randn(2, 3, 11, 8)):
        assert_same(fast(x), function(x))


def test_bags_and_repeats():
    def function(table, indices, offsets):
        bags = [
            F.embedding_bag(indices, table, offsets, mode=m, padding_idx=1) for m in ("mean", "max")
        ]
        return *bags, table.repeat_interleave(offsets, 0, output_size=7)

    inputs = torch.randn(4, 3), torch.tensor([3, 1, 0, 2, 2]), torch.tensor([0, 2, 2, 3])
    assert_same(compiled(function)(*inputs), function(*inputs))
