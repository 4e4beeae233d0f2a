"""`precision=` where activations are narrowed too, and so can overflow."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import noise
from support.built import assert_close
from support.narrowing import loud_t5, matmul_types, rounded
from support.onnx_text import parse
from support.pytorch import counting_compiles

import planish
from planish.frontends import read
from planish.jit.compiler import compile_source

X, W = noise(5, 32), noise(32, 32, seed=1) / 32**0.5
HALF, WIDE = "float16", "float32"


@pytest.fixture
def compiled(gpu):
    def compile_text(text, precision=HALF, **weights):
        model = parse(text, **{"w": W} | weights)
        return compile_source(read(model, None, None), gpu, precision)

    return compile_text


DENSE = "g (float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }"
TWO_LAYERS = """g (float[n, 32] x) => (float[n, 32] y) {
    hidden = MatMul(x, w)  normal = LpNormalization(hidden)  y = MatMul(normal, w)
}"""


def two_layers(x):
    hidden = x.astype(np.float64) @ W
    return (hidden / np.linalg.norm(hidden, axis=1, keepdims=True) @ W).astype(np.float32)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_operands_are_rounded_and_the_residual_is_not(compiled, precision):
    text = "g (float[n, 32] x) => (float[n, 32] y) { matmul = MatMul(x, w)  y = Add(matmul, x) }"
    expected = rounded(X, precision) @ rounded(W, precision) + X
    assert_close(compiled(text, precision).run({"x": X})["y"], expected.astype(np.float32), 2e-6)


def test_a_convolution_is_narrowed_in_the_kernel_before_it(compiled):
    text = """g (float[1, 16, 6, 6] x) => (float[1, 16, 6, 6] y) {
        first = Conv<pads = [1, 1, 1, 1]>(x, filters)  hidden = Relu(first)
        y = Conv<pads = [1, 1, 1, 1]>(hidden, filters)
    }"""
    filters, feeds = noise(16, 16, 3, 3) / 10, {"x": noise(1, 16, 6, 6)}
    program = compiled(text, filters=filters)
    assert_close(
        program.run(feeds)["y"], compiled(text, None, filters=filters).run(feeds)["y"], 2e-3
    )
    assert matmul_types(program) == [HALF, HALF]
    kernels = program._variants[0].graph.nodes[0].nodes
    assert sum(node.output.dtype.bits == 16 and node.body.loops for node in kernels) == 1


def test_faint_rows_and_columns_of_a_weight_keep_their_digits(compiled):
    weight, x = W / 1e3, X / 1e2
    weight[:, 3] *= 1e-20
    weight[:, 4] = 0
    weight[7] *= 1e-6
    x[:, 7] *= 1e6
    program, want = compiled(DENSE, w=weight), x.astype(np.float64) @ weight
    error = np.abs(program.run({"x": x})["y"] - want)
    assert (error <= 2e-3 * np.abs(want).max(axis=0)).all()
    assert matmul_types(program) == [HALF]


def test_faint_filters_keep_their_digits(compiled):
    text = "g (float[1, 32, 9] x) => (float[1, 32, 7] y) { y = Conv<group = 2>(x, filters) }"
    gains = np.float32(10) ** -(np.arange(32, dtype=np.float32)[:, None] ** 0.9)
    filters, feeds = noise(32, 16, 3) * gains[:, None], {"x": noise(1, 32, 9)}
    program, want = (
        compiled(text, filters=filters),
        compiled(text, None, filters=filters).run(feeds),
    )
    assert_close(program.run(feeds)["y"] / gains, want["y"] / gains, 2e-3)
    assert matmul_types(program) == [HALF]


def test_an_overflow_is_redone_and_remembered(compiled, monkeypatch):
    program = compiled(TWO_LAYERS)
    with counting_compiles(monkeypatch) as compiles:
        for x in (X, X, X, X * 1e6, X * 1e7, X):  # The third replays a CUDA graph.
            assert_close(program.run({"x": x})["y"], two_layers(x), 2e-3)
    assert len(compiles) == 1
    assert matmul_types(program) == [WIDE, HALF]


@pytest.mark.parametrize(
    ("precision", "value", "expected"),
    [
        (HALF, 65519.996, HALF),
        (HALF, -65520, WIDE),
        (HALF, np.inf, HALF),
        (HALF, np.nan, HALF),
        ("bfloat16", 3.39e38, "bfloat16"),
        ("bfloat16", -3.4e38, WIDE),
    ],
)
def test_only_a_finite_value_that_becomes_infinite_overflows(compiled, precision, value, expected):
    program, x = compiled(DENSE, precision), X.copy()
    x[2, 3] = value
    got = program.run({"x": x})["y"]
    assert matmul_types(program) == [expected]
    np.testing.assert_allclose(got, x @ W, rtol=2e-2, atol=2e-2)


def test_t5_needs_no_redo_for_its_residual_stream_or_its_mask(gpu):
    model, feeds, expected = loud_t5(layers=1, hidden_gain=100)
    program = compile_source(read(model, None, None), gpu, HALF)
    assert_close(*program.run(feeds).values(), expected, 3e-3)
    assert set(matmul_types(program)) == {HALF}


def test_many_overflows_take_few_compiles_and_widen_nothing_else(gpu, monkeypatch):
    model, feeds, expected = loud_t5(layers=4, hidden_gain=5e4)
    program = compile_source(read(model, None, None), gpu, HALF)
    assert set(matmul_types(program)) == {HALF}
    with counting_compiles(monkeypatch) as compiles:
        assert_close(*program.run(feeds).values(), expected, 3e-3)
    assert len(compiles) == 3
    assert matmul_types(program) == [HALF, HALF, HALF, HALF, WIDE] * 4


def test_overflows_in_and_after_a_loop_are_found_together(compiled, monkeypatch):
    program = compiled("""g (float[5, 32] x) => (float[5, 32] y) {
        count = Constant<value = int64 {2}>()
        first = MatMul(x, w)
        looped = Loop(count, "", first) <body = turn (int64 i, bool go, float[5, 32] h)
            => (bool on, float[5, 32] next) { on = Identity(go)  next = MatMul(h, w) }>
        last = MatMul(looped, w)
        y = MatMul(last, w)
    }""")
    with counting_compiles(monkeypatch) as compiles:
        got = program.run({"x": X * 1e6})["y"]
    assert_close(got, X * 1e6 @ np.linalg.matrix_power(W, 5), 1e-5)
    assert len(compiles) == 3


def test_a_bad_index_is_still_an_error(compiled):
    program = compiled("""g (float[n, 32] x, int64[2] rows) => (float[2, 32] y) {
        matmul = MatMul(x, w)  y = Gather(matmul, rows)
    }""")
    with pytest.raises(planish.PlanishError, match="index out of range"):
        program.run({"x": X * 1e6, "rows": np.array([0, 9])})


def test_a_donated_input_outlasts_a_redo(compiled, gpu):
    text = "g (float[n, 32] x) => (float[n, 32] y) { matmul = MatMul(x, w)  y = Add(matmul, x) }"
    got = compiled(text).run({"x": gpu.upload(X * 1e6)}, donate=["x"])["y"]
    assert_close(gpu.download(got), X * 1e6 @ W + X * 1e6, 1e-5)


def test_threads_that_overflow_together_compile_once(compiled, monkeypatch):
    program, inputs = compiled(TWO_LAYERS), [X * 1e6, X] * 8
    with counting_compiles(monkeypatch) as compiles, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: program.run({"x": x})["y"], inputs))
    for got, x in zip(results, inputs, strict=True):
        assert_close(got, two_layers(x), 2e-3)
    assert len(compiles) == 1


def test_what_overflowed_is_saved(compiled, gpu, tmp_path, monkeypatch):
    program = compiled(TWO_LAYERS)
    program.run({"x": X * 1e6})
    program.save(tmp_path / "model.planish")
    monkeypatch.setattr("planish.jit.saving.open_device", lambda *_: gpu)
    monkeypatch.setattr("planish.executable.saved.objects.fingerprint", lambda: "another release")
    assert matmul_types(planish.load(tmp_path / "model.planish")) == [WIDE, HALF]
