"""Values and shapes that OpInfo's samples leave out."""

import math

import pytest
import torch
from support.pytorch import assert_same, compiled, fresh_inference
from torch.nn import functional as F

from planish import PlanishError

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


def test_counting():
    def function(x, ids):
        flags = {"return_inverse": True, "return_counts": True}
        return (
            x.unique(**flags)[::2],
            x.unique_consecutive(**flags),
            ids.view(-1, 2).unique(dim=0, **flags),
            ids.bincount(),
            ids.bincount(x.nan_to_num(0, 0, 0), minlength=9),
            ids[:0].bincount(minlength=2),
            ids.nonzero_static(size=9),
        )

    x = torch.tensor([2, 2, math.nan, math.nan, 0, -0.0, math.inf, 2])
    ids = torch.tensor([3, 0, 3, 0, 1, 5, 0, 0])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(function)
        assert_same(fast(x, ids), function(x, ids))
        with pytest.raises(PlanishError, match="out of range"):
            fast(x, ids - 1)


def test_adaptive_maximum_with_dynamic_sizes():
    fast = compiled(lambda x: F.adaptive_max_pool2d(x, (3, 2), True), dynamic=True)
    for shape in [(2, 4, 7, 5), (3, 5, 6, 9)]:
        x = torch.randint(-9, 0, shape).float()
        x[0, 0], x[0, 1, 2, 2] = -math.inf, math.nan
        assert_same(fast(x), F.adaptive_max_pool2d(x, (3, 2), True))


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_padding_by_amounts_in_tensors(mode):
    def function(x, left, right):
        return F.pad(x, (left, right), mode) + 1

    fast, x = compiled(function), torch.randn(2, 5)
    for amounts in torch.tensor([[1, 2], [4, 0], [-1, 3]]):
        assert_same(fast(x, *amounts), function(x, *amounts))


def test_views_as_types_of_other_widths():
    def function(x):
        return (x + 1).view(torch.uint8) + 1, (x + 1).view(torch.int64) + 1

    x = torch.randn(3, 4)
    assert_same(compiled(function)(x), function(x), error=0)


def test_fourier_transforms_of_any_length():
    def function(x):
        return torch.fft.irfft(torch.fft.rfft(x, norm="ortho") * 1j, x.shape[1])

    fast = compiled(function, dynamic=True)
    for length in (12, 1031):
        x = torch.randn(2, length)
        assert_same(fast(x), function(x))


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


@pytest.mark.parametrize("sizes", [(3, 7), (10, 23)])
def test_gradient_of_an_adaptive_pool(sizes):
    def function(gradient, x):
        return torch.ops.aten._adaptive_avg_pool2d_backward(gradient, x)

    inputs = torch.randn(2, *sizes), torch.randn(2, 10, 9)
    assert_same(compiled(function)(*inputs), function(*inputs))


def test_bags_and_repeats():
    def function(table, indices, offsets):
        bags = [
            F.embedding_bag(indices, table, offsets, mode=m, padding_idx=1) for m in ("mean", "max")
        ]
        return *bags, table.repeat_interleave(offsets, 0, output_size=7)

    inputs = torch.randn(4, 3), torch.tensor([3, 1, 0, 2, 2]), torch.tensor([0, 2, 2, 3])
    assert_same(compiled(function)(*inputs), function(*inputs))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.float64, 1e-12)])
def test_special_functions(dtype, error):
    def function(x):
        return x.lgamma(), x.digamma(), x.erfinv(), x.erfc(), x.angle(), x.exp2(), (x * 7).exp2()

    x = torch.tensor([*EDGES, 2, -2, 1e-20, -1e-8, 0.49, -0.9, 1 - 1e-7, 9.9, -20.3], dtype=dtype)
    assert_same(compiled(function)(x), function(x), error)


def test_ranks_with_ties_and_nan():
    def function(x):
        table, numbers = x[0].sort().values, x.nan_to_num(1)
        searches = [torch.searchsorted(table, x, right=right) for right in (False, True)]
        medians = x.median(1), x.nanmedian(1).values, x.median(), x.long().nanmedian()
        others = x.cummax(1), x.cummin(0), numbers.mode(1), x.histc(3, 0.5, 3)
        return *searches, *medians, *others, x.kthvalue(6, 1).values

    nan = math.nan
    x = torch.tensor([[3, nan, 1, 1, nan, 0], [2, 0, 2, 3, 0, 1], [nan] * 6])
    assert_same(compiled(function)(x), function(x))


def test_backward_operators():
    def loss(x, weight, bias):
        y = F.conv2d(x, weight, bias, stride=2, padding=1, groups=2)
        y = F.conv_transpose2d(y, weight, stride=2, output_padding=1, dilation=2, groups=2)
        y = F.avg_pool2d(F.max_pool2d(y, 2, 1), 3, 2, 1, ceil_mode=True, count_include_pad=False)
        return F.adaptive_avg_pool2d(y, (3, 4)).sin().sum()

    function = torch.func.grad(loss, (0, 1, 2))
    inputs = torch.randn(2, 4, 8, 7), torch.randn(6, 2, 3, 2), torch.randn(6)
    assert_same(compiled(function)(*inputs), function(*inputs))


@pytest.mark.parametrize("freeze", [False, True])
def test_complex_numbers(freeze):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.turns = torch.nn.Buffer(torch.randn(3, 6, dtype=torch.cfloat).t())

        def forward(self, x, z):
            rotated = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * self.turns[: len(x)]
            spectrum = torch.fft.rfft2(x, norm="ortho")
            filtered = torch.fft.irfft2(spectrum / (z + 1j), x.shape)
            polar = torch.polar(z.abs(), x[:, :4]).conj() - z.exp()
            return torch.view_as_real(rotated).flatten(1), filtered, F.pad(polar, (1, 0)), z.angle()

    model, x, z = Model(), torch.randn(5, 6), torch.randn(5, 4, dtype=torch.cfloat)
    assert_same(compiled(model, freeze=freeze)(x, z), model(x, z))
