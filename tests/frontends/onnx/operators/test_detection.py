"""Operators on boxes, each compiled once for all sizes."""

import numpy as np
import pytest
from support.onnx_text import parse
from support.peer import check_against_onnxruntime

import planish
from planish.errors import ExecutionError


def suppression(centered=0, least=True):
    return parse(f"""g (float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most, float[1] iou,
        float[1] least) => (int64[k, 3] kept) {{
        kept = NonMaxSuppression<center_point_box = {centered}>(
            boxes, scores, most, iou {", least" * least})
    }}""")


def contest(boxes, scores, most=(1 << 63) - 1, iou=0.3, least=-1):
    floats = {"boxes": boxes, "scores": scores, "iou": [iou], "least": [least]}
    return {name: np.float32(x) for name, x in floats.items()} | {"most": np.int64([most])}


def random_contest(items, classes, count, **limits):
    """Scores tie, and some boxes are flipped or have no area."""
    rng = np.random.default_rng(count)
    corners = rng.integers(0, 40, (items, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-3, 12, corners.shape)], 2)
    return contest(boxes, rng.integers(0, 50, (items, classes, count)) / 50, **limits)


@pytest.mark.parametrize(("centered", "least"), [(0, True), (0, False), (1, True)])
def test_suppression(centered, least):
    check_against_onnxruntime(
        suppression(centered, least),
        random_contest(2, 3, 700),
        random_contest(1, 2, 600, most=130, iou=0.5, least=0.3),
        random_contest(1, 1, 256, iou=0),
        random_contest(2, 2, 9, most=2, least=0.9),
        random_contest(1, 2, 9, most=0),
        random_contest(1, 2, 9, least=2),
        random_contest(1, 1, 1),
        random_contest(1, 2, 0),
    )


def test_each_box_of_a_chain_frees_the_next_but_one():
    starts = np.arange(300.0)
    boxes = np.stack([0 * starts, starts, 0 * starts + 1, starts + 2], 1)
    kept = planish.compile(suppression()).run(contest([boxes], [[-starts]], least=-999))["kept"]
    assert kept[:, 2].tolist() == list(range(0, 300, 2))


def test_a_nan_score_is_above_no_threshold():
    boxes = [[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]]
    check_against_onnxruntime(suppression(), contest(boxes, [[[1, np.nan, 2]]]))


def pictures(count, height, width):
    """Some regions reach outside the picture, and the first is a point."""
    rng = np.random.default_rng(count)
    corners = rng.uniform(-8, 2 * width, (count, 2))
    rois = np.concatenate([corners, corners + rng.uniform(0, 20, (count, 2))], 1)
    rois[:1, 2:] = rois[:1, :2]
    x = rng.normal(size=(2, 11, height, width))
    return {"x": np.float32(x), "rois": np.float32(rois), "items": rng.integers(0, 2, count)}


def alignment(attributes, opset=16):
    text = f"""g (float[b, 11, h, w] x, float[n, 4] rois, int64[n] items) => (float[] y) {{
        y = RoiAlign<output_height = 3, output_width = 2, spatial_scale = 0.5, {attributes}>(
            x, rois, items) }}"""
    return parse(text, opset)


@pytest.mark.parametrize(
    ("attributes", "opset"),
    [
        ("sampling_ratio = 2", 10),
        ("sampling_ratio = 0", 16),
        ('mode = "max", sampling_ratio = 0', 10),
        ('mode = "max", sampling_ratio = 3', 16),
    ],
)
def test_roi_align(attributes, opset):
    calls = [pictures(13, 9, 7), pictures(5, 1, 1), pictures(0, 4, 4)]
    check_against_onnxruntime(alignment(attributes, opset), *calls)


def test_a_region_must_be_of_some_picture():
    with pytest.raises(ExecutionError, match="index out of range"):
        planish.compile(alignment("sampling_ratio = 1")).run(
            pictures(1, 4, 4) | {"items": np.int64([2])}
        )


def test_max_roi_pool():
    model = parse("""g (float[b, 11, h, w] x, float[n, 5] rois) => (float[] y) {
        y = MaxRoiPool<pooled_shape = [3, 2], spatial_scale = 0.5>(x, rois) }""")
    calls = [
        {"x": p["x"], "rois": np.float32(np.column_stack([p["items"], p["rois"]]))}
        for p in (pictures(13, 9, 7), pictures(5, 1, 1))
    ]
    check_against_onnxruntime(model, *calls)


def test_a_picture_is_resized_with_the_rounding_of_other_engines():
    model = parse("""g (float[1, 1, h, w] x, int64[4] size) => (float[] y) {
        y = Resize<mode = "linear">(x, "", "", size) }""")
    x = np.float32(np.random.default_rng(0).normal(size=(1, 1, 240, 300)))
    check_against_onnxruntime(model, {"x": x, "size": np.int64([1, 1, 256, 320])}, tolerance=2e-6)
