import numpy as np
import pytest
import torch
from support.arrays import noise
from support.one_node import OneNode

from planish import PlanishError


@pytest.mark.parametrize("align", [0, 1])
@pytest.mark.parametrize("outside", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "spatial"), [("nearest", (4, 1)), ("linear", (3, 1, 5)), ("cubic", (4, 5))]
)
def test_grids_that_reach_far_outside(mode, spatial, outside, align):
    x, grid = noise(2, 3, *spatial), noise(2, *[5] * len(spatial), len(spatial)) * 2
    theirs = mode if mode == "nearest" else f"bi{mode}"
    want = torch.nn.functional.grid_sample(
        *map(torch.tensor, (x, grid)), theirs, outside, bool(align)
    )
    settings = {"mode": mode, "padding_mode": outside, "align_corners": align}
    [got] = OneNode("GridSample", x, grid, fed=[0, 1], free=[0, 2], **settings).run()
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize(("outside", "far"), [("zeros", [0, 0, 0]), ("border", [3, 1, 3])])
def test_coordinates_that_are_not_finite_read_nothing_wild(outside, far):
    x, grid = np.float32([[[1, 2, 3]]]), np.float32([[[1e30], [-np.inf], [np.inf], [np.nan]]])
    [got] = OneNode("GridSample", x, grid, fed=[0, 1], padding_mode=outside).run()
    np.testing.assert_array_equal(got.ravel(), [*far, np.nan])


def test_affine_grid():
    OneNode("AffineGrid", noise(2, 2, 3), np.int64([2, 1, 4, 3]), fed=[0, 1]).check()


def test_deformable_convolution_in_groups():
    inputs = noise(2, 4, 6, 5), noise(6, 2, 3, 2), noise(2, 24, 3, 3), noise(6), noise(2, 12, 3, 3)
    window = {"strides": [2, 1], "pads": [1, 0, 1, 0], "dilations": [1, 2]}
    OneNode("DeformConv", *inputs, fed=[0, 2, 4], group=2, offset_group=2, **window).check()


@pytest.mark.parametrize("dilation", [1, 2])
def test_overlapping_columns_add_up(dilation):
    window = {"dilation": (dilation, 1), "padding": (1, 2), "stride": (2, 3)}
    x = torch.nn.functional.unfold(torch.tensor(noise(2, 3, 9, 8)), (3, 2), **window)
    want = torch.nn.functional.fold(x, (9, 8), (3, 2), **window)
    inputs = x.numpy(), np.int64([9, 8]), np.int64([3, 2])
    settings = {"dilations": [dilation, 1], "pads": [1, 2, 1, 2], "strides": [2, 3]}
    [got] = OneNode("Col2Im", *inputs, fed=[0, 1], **settings).run()
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_an_unknown_mode_is_named():
    with pytest.raises(PlanishError, match="wrap"):
        OneNode("GridSample", noise(1, 1, 2, 2), noise(1, 1, 1, 2), padding_mode="wrap").run()
