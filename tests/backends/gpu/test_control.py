"""Branches, loops and host calls between segments on the GPU."""

import numpy as np
import pytest
from support.onnx_text import parse
from support.peer import check_against_onnxruntime


@pytest.fixture(autouse=True)
def on_gpu(gpu, monkeypatch):
    monkeypatch.setattr("planish.jit.compiler.open_device", lambda *_: gpu)


def test_a_loop_over_a_branch_and_a_sequence():
    model = parse("""g (float[n] x, int64 trips) => (seq(float[]) kept, float[] sums)
        <int64 one = {1}> {
        none = SequenceEmpty()
        last, kept, sums = Loop(trips, "", x, none) <body = b (int64 i, bool on, float[?] s,
            seq(float[]) old) => (bool more, float[?] t, seq(float[]) new, float[] sum) {
            more = Identity(on)
            early = Less(i, one)
            t = If(early) <
                then_branch = p () => (float[?] u) { u = Concat<axis = 0>(s, x) },
                else_branch = q () => (float[?] v) { v = Neg(s) }>
            new = SequenceInsert(old, t)
            sum = ReduceSum(t)
        }>
    }""")
    check_against_onnxruntime(model, {"x": np.float32([1, 2, 4]), "trips": np.array(3)})


def test_suppression_whose_first_block_has_no_box_to_compare_with():
    model = parse("""g (float[1, n, 4] boxes, float[1, c, n] scores) => (int64[k, 3] kept)
        <int64[1] most = {9}, float[1] iou = {0.3}, float[1] least = {0.1}> {
        kept = NonMaxSuppression(boxes, scores, most, iou, least)
    }""")
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]]])
    scores = np.float32([[[0.5, 0.7, 0.2], [0.9, 0.3, 0]]])
    check_against_onnxruntime(model, {"boxes": boxes, "scores": scores})
