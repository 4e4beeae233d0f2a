import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.onnx_models import agree, attributes, make_model, run, shaped
from support.onnx_text import read

from planish.ir import dims

ALIGNMENTS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
IMAGES = shaped((2, 2, 5, 9), (1, 1, 2, 3), (1, 3, 13, 4))


@pytest.mark.parametrize("alignment", ALIGNMENTS)
@pytest.mark.parametrize(
    "kernel",
    [
        {"mode": "linear"},
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
        {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    ],
    ids=["linear", "cubic", "antialias"],
)
def test_interpolation(kernel, alignment):
    given = attributes(coordinate_transformation_mode=alignment, axes=[2, 3], **kernel)
    agree(f'y = Resize{given}(x, "", s)', *IMAGES, tolerance=1e-4, s=[1.75, 0.75])
    runs = [{"n": n, **feeds} for n, feeds in zip([[8, 4], [1, 7], [6, 1]], IMAGES, strict=True)]
    agree(f'y = Resize{given}(x, "", "", n)', *runs, tolerance=1e-4, fixed=["n"])


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("alignment", ["half_pixel", "asymmetric"])
def test_nearest(alignment, rounding):
    given = attributes(coordinate_transformation_mode=alignment, nearest_mode=rounding)
    agree(f'y = Resize{given}(x, "", s)', *IMAGES, s=[1.0, 1.0, 4.0, 0.5])


def test_nearest_ties_are_exact():
    """Pixel 1 of 3 lies at 6.5 of 14."""
    x = np.arange(14, dtype=np.float32)
    for rounding, middle in [("round_prefer_ceil", 7.0), ("round_prefer_floor", 6.0)]:
        got = run(f'y = Resize<nearest_mode="{rounding}">(x, "", "", n)', {"x": x}, n=[3])
        assert_same(got, [[2.0, middle, 11.0]], 0)


def test_doubling_is_a_view():
    graph, _ = read(make_model('y = Resize(x, "", s)', {"x": noise(3)}, s=[2.0])).build(None)
    [node] = graph.nodes
    assert node.body.index == (dims.floordiv(node.axes[0], 2),)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode):
    scales = [1.0, 1.0, 2.0, 1.5]
    agree(f"y = Upsample{attributes(mode=mode, scales=scales)}(x)", *IMAGES, opset=7)
    agree(f'y = Upsample<mode="{mode}">(x, s)', *IMAGES, opset=9, s=scales)
    agree(f'y = Resize<mode="{mode}">(x, s)', *IMAGES, opset=10, s=[1.0, 1.0, 0.75, 2.5])
    empty = np.float32([])
    agree(f'y = Resize<mode="{mode}">(x, e, e, n)', IMAGES[0], opset=11, e=empty, n=[2, 2, 7, 4])


def test_a_scale_means_what_it_was_rounded_from():
    agree('y = Resize<mode="linear">(x, "", s)', *shaped((1, 10), (1, 20)), s=[1.0, 0.7])


def test_scales_that_come_from_sizes_compile_once():
    nodes = """
        all = Shape(x) old = Slice<starts=[2], ends=[4]>(all) f = Cast<to=1>(old)
        ratio = Div(new, f) s = Concat<axis=0>(ones, ratio) y = Upsample(x, s)
    """
    agree(nodes, *shaped((1, 2, 4, 8), (2, 1, 16, 2)), opset=9, new=[16.0, 20.0], ones=[1.0, 1.0])


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio(policy):
    given = attributes(mode="linear", axes=[2, 3], keep_aspect_ratio_policy=policy)
    agree(f'y = Resize{given}(x, "", "", n)', *IMAGES, n=[7, 8])


def test_crops_of_fed_regions_compile_once():
    given = '<mode="linear", coordinate_transformation_mode="tf_crop_and_resize", axes=[2, 3]>'
    regions = [[0.1, 0.2, 0.9, 0.7], [0.0, 0.0, 1.0, 1.0], [-0.3, 0.9, 0.5, 0.1]]
    runs = [{"roi": roi, **IMAGES[0]} for roi in regions]
    agree(f'y = Resize{given}(x, roi, "", n)', *runs, n=[4, 3])


def test_a_nan_stays_in_its_own_item_when_all_sizes_are_fed():
    x = np.float32([[1, 3], [np.nan, 0]])
    [y] = run('y = Resize<mode="linear">(x, "", "", n)', {"x": x, "n": [2, 4]})
    assert y[0].tolist() == [1, 1.5, 2.5, 3]
