"""`precision=` on a CPU with no 16-bit unit, where it narrows weights alone."""

import numpy as np
import pytest
from support.arrays import noise
from support.built import Built, assert_close
from support.narrowing import loud_t5, rounded
from support.onnx_text import parse
from support.passes import stages

import planish
from planish.data.feeds.graphs import all_nodes
from planish.ir.dtypes import DType
from planish.ir.graph import Map
from planish.ir.reductions import anchor_of
from planish.ir.scalar import Op
from planish.numerics.precision import Precision
from planish.ops.core import elementwise, linear, reduction, spectral, views
from planish.ops.quant import quantization

pytestmark = pytest.mark.usefixtures("no_bfloat16_unit")
each_precision = pytest.mark.parametrize("precision", ["float16", "bfloat16"])
X, W = noise(5, 32), noise(32, 32, seed=1)


def dense(weight):
    return parse("g (float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=weight)


def run(model, precision, x=X):
    return planish.compile(model, precision=precision).run({"x": x})["y"]


def expect(weight, x=X):
    return (x.astype(np.float64) @ weight).astype(np.float32)


def changed(place, value):
    weight = W.copy()
    weight[place] = value
    return weight


@each_precision
def test_weights_are_rounded_and_sums_are_not(precision):
    assert_close(run(dense(W), precision, X * 1e6), expect(rounded(W, precision), X * 1e6), 1e-6)
    assert np.abs(expect(rounded(W, precision)) - expect(W)).max() > 1e-3


@each_precision
def test_many_rows_share_a_widened_copy_of_each_block_of_weights(precision):
    weight = noise(2100, 70, seed=1)
    source = Built(lambda x: linear.matmul(x, x.graph.weight(weight)), x=["n", 2100])
    program, x = source.program(precision=precision), noise(601, 2100)
    whole = program.run({"x": x})["y0"]
    assert_close(whole, expect(rounded(weight, precision), x), 2e-6)
    for rows in (1, 7, 45, 170):
        np.testing.assert_array_equal(program.run({"x": x[:rows]})["y0"], whole[:rows])


@each_precision
def test_weights_take_half_the_memory(precision):
    [variant] = planish.compile(dense(W), precision=precision)._variants
    assert sum(x.nbytes for x in variant.weights.values()) == W.nbytes // 2


@pytest.mark.parametrize(
    ("precision", "weight"),
    [
        ("float16", changed((3, 4), -65520)),
        ("bfloat16", changed((3, 4), 3.4e38)),
        ("float16", W * 1e-7),
        ("float16", changed(np.s_[3], W[3] * 1e-7)),
        ("float16", changed(np.s_[:, 3], W[3] * 1e-7)),
        ("float16", np.arange(3000, 4024, dtype=np.float32).reshape(32, 32)),
        ("bfloat16", np.arange(1024, dtype=np.float32).reshape(32, 32)),
    ],
    ids=["huge", "huge bfloat16", "tiny", "tiny row", "tiny column", "whole", "whole bfloat16"],
)
def test_a_weight_that_does_not_suit_stays_wide(precision, weight):
    x = X / 8
    np.testing.assert_array_equal(run(dense(weight), precision, x), run(dense(weight), None, x))


def test_a_row_of_zeros_or_one_tiny_element_is_no_reason_to_stay_wide():
    weight = changed(np.s_[3], 0)
    weight[5, 5] = 1e-12
    assert_close(run(dense(weight), "float16"), expect(rounded(weight, "float16")), 1e-6)


def test_a_weight_is_judged_after_the_work_on_it():
    def scaled(factor):
        def model(x):
            weight = elementwise.pointwise(lambda w: w * factor, x.graph.weight(W))
            return linear.matmul(x, weight)

        return Built(model, x=[5, 32]).program(precision="float16").run({"x": X})["y0"]

    assert_close(scaled(2), expect(rounded(W * 2, "float16")), 1e-6)
    assert_close(scaled(1e6), expect(W * 1e6), 1e-6)


def types_on_a_gpu(function, **inputs):
    """Return the type in which each matmul multiplies, where activations are narrowed too."""
    graph, _ = Built(function, **inputs).build()
    passes = dict(stages(graph, precision=Precision(DType.float16, activations=True)))
    nodes = [node for node in all_nodes(passes["narrow_matmuls"]) if isinstance(node, Map)]
    anchors = [anchor_of(node.body) for node in nodes]
    return [anchor.precision.name for anchor in anchors if anchor is not None]


def times_weight(x):
    return linear.matmul(x, x.graph.weight(W.astype(x.dtype.numpy)))


def as_float(x):
    return elementwise.cast(x, DType.float32)


def dequantized(x):
    return quantization.dequantize(x, x.graph.constant(np.float32(0.1)))


@pytest.mark.parametrize(
    ("function", "dtype", "expected"),
    [
        (times_weight, "float32", "float16"),
        (times_weight, "float64", "float64"),
        (times_weight, DType.bfloat16.numpy, "bfloat16"),
        (lambda x: times_weight(as_float(x)), "int64", "float32"),
        (lambda x: times_weight(dequantized(x)), "int8", "float32"),
        (lambda x: times_weight(dequantized(x)), DType.float8_e4m3fn.numpy, "float32"),
        (lambda x: times_weight(as_float(x)), "bool", "float16"),
        (lambda x: elementwise.apply(Op.sin, times_weight(x)), "float32", "float32"),
        (lambda x: elementwise.cast(times_weight(x), DType.int64), "float32", "float32"),
    ],
    ids=["plain", "float64", "bfloat16", "positions", "int8", "float8", "bool", "angles", "index"],
)
def test_which_matmuls_are_narrowed(function, dtype, expected):
    assert types_on_a_gpu(function, x=(dtype, [5, 32])) == [expected]


def test_an_integer_mask_does_not_keep_what_follows_wide():
    def masked(x, mask):
        return times_weight(elementwise.apply(Op.mul, x, as_float(mask)))

    assert types_on_a_gpu(masked, x=[5, 32], mask=("int64", [5, 1])) == ["float16"]


def test_a_rounded_result_does_not_keep_a_whole_residual_stream_wide():
    def image(x):
        return elementwise.cast(elementwise.apply(Op.add, x, times_weight(x)), DType.uint8)

    assert types_on_a_gpu(image, x=[5, 32]) == ["float16"]


def test_fourier_transforms_stay_wide():
    def fourier(x):
        return spectral.stft(x, 8, None, 400, onesided=True)

    assert set(types_on_a_gpu(fourier, x=[2, 800])) == {"float32"}


def test_an_infinity_stays_in_its_windows_under_winograd():
    filters, x = noise(32, 32, 3, 3, seed=1), noise(1, 32, 18, 18)
    x[0, 3, 5, 5] = np.inf

    def convolution(weight):
        return Built(
            lambda x: linear.conv(x, x.graph.weight(weight), [linear.Window(3)] * 2), x=[*x.shape]
        )

    [want] = convolution(rounded(filters, "bfloat16").astype(np.float32)).expected({"x": x})
    assert_close(convolution(filters).program(precision="bfloat16").run({"x": x})["y0"], want, 1e-5)


def test_attention_is_still_one_kernel():
    def attention(x):
        scores = linear.matmul(x, views.transpose(x, [1, 0]))
        return linear.matmul(reduction.softmax(scores, [1]), x)

    assert types_on_a_gpu(attention, x=[5, 32]) == ["float16"]


def test_weights_in_a_loop_are_narrowed():
    model = parse(
        """g (float[5, 32] x) => (float[5, 32] y) {
        count = Constant<value = int64 {2}>()
        y = Loop(count, "", x) <body = turn (int64 i, bool go, float[5, 32] h)
            => (bool on, float[5, 32] next) { on = Identity(go)  next = MatMul(h, w) }>
    }""",
        w=W,
    )
    half = rounded(W, "float16")
    assert_close(run(model, "float16"), expect(half @ half), 1e-6)


def test_t5_is_finite_and_close():
    model, feeds, expected = loud_t5(layers=2, hidden_gain=3e4)
    [got] = planish.compile(model, precision="float16").run(feeds).values()
    assert_close(got, expected, 2e-3)


@each_precision
def test_a_saved_program_keeps_its_precision(precision, tmp_path, monkeypatch):
    path, want = tmp_path / "model.planish", expect(rounded(W, precision))
    planish.compile(dense(W), precision=precision).save(path)
    assert_close(planish.load(path).run({"x": X})["y"], want, 1e-6)
    monkeypatch.setattr("planish.executable.saved.objects.fingerprint", lambda: "a later release")
    assert_close(planish.load(path).run({"x": X})["y"], want, 1e-6)
    assert_close(run(path, None), want, 1e-6)
    assert_close(run(path, "bfloat16"), expect(rounded(W, "bfloat16")), 1e-6)


@pytest.mark.parametrize("precision", ["fp16", "float32", 16, ["float16"], ""])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(planish.PlanishError, match="'float16', 'bfloat16' or 'tf32'"):
        planish.compile(dense(W), precision=precision)
