import numpy as np
import pytest
from support.onnx_text import parse, read

from planish.tools.accuracy.comparison import compare
from planish.tools.accuracy.tolerances import Tolerance, tolerances_for

FLOAT32 = Tolerance(arithmetic="float32")


def compared(got, want, tolerance=FLOAT32):
    [comparison] = compare({"y": got}, {"y": want}, {"y": tolerance})
    return comparison


def test_the_figures():
    errors = compared(np.float32([3, 0, 4, np.nan]), np.float32([4, 0, 2, np.nan])).errors
    assert (errors.absolute, errors.relative) == (2, 1)
    assert errors.rms == pytest.approx((5 / 3) ** 0.5)
    assert errors.cosine == pytest.approx(20 / 5 / 20**0.5)


def test_nan_and_infinity_must_be_in_the_same_places():
    same = np.float32([np.nan, np.inf, 1])
    assert compared(same, same).faults == ()
    assert compared(same, np.float32([1, -np.inf, np.nan])).faults == (
        "only planish has NaN at [0]",
        "only the reference has NaN at [2]",
        "only planish has +Inf at [1]",
        "only the reference has -Inf at [1]",
    )


def test_a_masks_fill_hides_no_error():
    fill = np.finfo(np.float32).min
    assert compared(np.float32([fill, 1.5]), np.float32([fill, 1])).faults


def test_small_values_are_judged_by_their_own_scale():
    assert compared(np.float32([2e-9, 0]), np.float32([1e-9, 0])).faults
    assert not compared(np.float32([1, 1e-6]), np.float32([1, 0])).faults


def test_integers_are_exact_however_large():
    comparison = compared(np.int64([2**62 + 1, -1]), np.int64([2**62, -1]), Tolerance())
    assert comparison.errors.absolute == 1
    assert "1 of 2 values differ" in comparison.faults[0]


@pytest.mark.parametrize(
    ("got", "want"),
    [
        (np.zeros((2, 1), "f"), np.zeros(2, "f")),
        (np.int32([1]), np.int64([1])),
        (np.array(["a"], object), np.array(["b"], object)),
        (np.array(True), np.array(False)),
        (np.array(np.nan, "f"), np.array(1, "f")),
        ([np.float32([1]), np.float32([1])], [np.float32([1])]),
        (None, np.float32([1])),
    ],
)
def test_shapes_types_and_containers_must_match(got, want):
    assert compared(got, want).faults
    assert not compared(want, want).faults


def test_empty_tensors_match():
    assert not compared(np.zeros((0, 3), "f"), np.zeros((0, 3), "f")).faults


def test_a_tolerance_suits_the_coarsest_step_on_the_way():
    model = parse("""g (float[99] x) => (float[99] a, float[99] b, float[99] c, int64[1] d) {
        a = Relu(x)
        half = Cast <to = 10> (x)
        b = Cast <to = 1> (half)
        scale = Constant <value_float = 0.1> ()
        codes = QuantizeLinear(x, scale)
        c = DequantizeLinear(codes, scale)
        d = ArgMax(b)
    }""")
    for inner, arithmetic in ((False, "exact"), (True, "quantised")):
        graph, _ = read(model, ["codes"]).build(None)
        assert tolerances_for(graph, Tolerance(), inner=inner)[0].arithmetic == arithmetic
    found = tolerances_for(read(model).build(None)[0], Tolerance())
    assert [each.arithmetic for each in found] == ["float32", "float16", "quantised", "exact"]
