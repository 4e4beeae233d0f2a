"""`quantize=`, which rounds the weights of a graph as it compiles."""

import numpy as np
import pytest
from support.arrays import noise
from support.built import Built
from support.onnx_text import parse
from support.quantizing import mlp, relative_error

import planish
from planish.executable.saved.archive import Archive
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.evaluator import evaluate
from planish.ops.core import indexing, linear, views
from planish.ops.nn.grouped_matmul import grouped_matmul
from planish.quantization.ir.weights import quantize_weights

ERRORS = {"int8": (0.002, 0.02), "fp8": (0.02, 0.06), "int4": (0.06, 0.15)}
"""The least, which shows that something was rounded, and the most."""
X = {"x": noise(5, 48)}


def weight_bytes(program):
    [variant] = program._variants
    return sum(x.nbytes for x in variant.weights.values())


def stored_types(source, scheme):
    graph = quantize_weights(source.build()[0], scheme)
    return [x.dtype.name for x in graph.producers if x.dtype.bits <= 8 and x.size > 2000]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("scheme", ERRORS)
def test_a_scheme_is_close_for_few_rows_and_for_many(scheme, dtype):
    exact, rounded = (planish.compile(mlp(dtype), quantize=each) for each in (None, scheme))
    for rows in (1, 3, 41):
        feeds = {"x": noise(rows, 48).astype(dtype)}
        least, most = ERRORS[scheme]
        assert least < relative_error(rounded.run(feeds)["y"], exact.run(feeds)["y"]) < most


@pytest.mark.parametrize(("scheme", "bits"), [("int8", 8.2), ("fp8", 8.2), ("int4", 4.8)])
def test_weights_stay_packed(scheme, bits):
    text = "g (float[n, 256] x) => (float[n, 128] y) { y = MatMul(x, w) }"
    program = planish.compile(parse(text, w=noise(256, 128)), quantize=scheme)
    assert weight_bytes(program) < 256 * 128 * bits / 8 * 1.05


@pytest.mark.parametrize("scheme", ERRORS)
def test_zero_tiny_and_huge_columns_keep_their_values(scheme):
    w = noise(40, 4) * np.float32([0, 1e-20, 1e25, 1])
    model = parse("g (float[n, 40] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=w)
    got = planish.compile(model, quantize=scheme).run({"x": np.eye(40, dtype=np.float32)})["y"]
    assert (np.abs(got - w) <= 0.2 * np.abs(w).max(0)).all()


@pytest.mark.parametrize("scheme", ERRORS)
def test_a_row_does_not_depend_on_its_batch(scheme):
    program = planish.compile(mlp(), quantize=scheme)
    x = noise(20, 48)
    x[1], x[2], x[3] = x[1] * 1e20, np.nan, 0
    y = program.run({"x": x})["y"]
    for row in range(5):
        alone = program.run({"x": x[row, None]})["y"][0]
        np.testing.assert_allclose(y[row], alone, atol=1e-2 * np.nan_to_num(np.abs(alone).max()))
    assert np.isnan(y[2]).all()


def decoder(ids, is_tied):
    graph = ids.graph
    table, *others = (
        graph.weight(noise(*shape) / 12)
        for shape in [(1024, 160), (160, 16), (16, 320), (320, 160), (1024, 160)]
    )
    x = indexing.gather(table, ids, 0)
    for matrix in others[:3]:
        x = linear.matmul(x, matrix)
    return linear.matmul(x, views.transpose(table if is_tied else others[3], [1, 0]))


@pytest.mark.parametrize("is_tied", [True, False])
def test_embeddings_output_layers_and_the_smallest_matrices_are_int8(is_tied):
    source = Built(lambda ids: decoder(ids, is_tied), ids=("int64", ["n"]))
    expected = ["int8", "int8", "uint4", "uint4"] + ["int8"] * (not is_tied)
    assert stored_types(source, "int4") == expected
    feeds = {"ids": np.array([0, -1, 500])}
    program = source.program(quantize="int4")
    assert relative_error(program.run(feeds)["y0"], source.expected(feeds)[0]) < 0.15
    with pytest.raises(planish.PlanishError, match="out of range"):
        program.run({"ids": np.array([1024])})


def test_down_projections_at_either_end_are_int8():
    def blocks(x):
        for seed in range(8):
            for shape in ((32, 96), (96, 32)):
                x = linear.matmul(x, x.graph.weight(noise(*shape, seed=seed)))
        return x

    types = stored_types(Built(blocks, x=[5, 32]), "int4")
    assert types == ["uint4", "int8", *["uint4"] * 13, "int8"]


def sliced(x):
    whole = x.graph.weight(noise(96, 64))
    return linear.matmul(x, views.strided(whole, {0: (16, 48, 1)}))


def stacked(x):
    return linear.matmul(x, x.graph.weight(noise(3, 48, 40)))


def gathered(x):
    chosen = x.graph.map([5], DType.int64, lambda row: expr.select(x[row, 0] > 0, 2, -3))
    weights = indexing.gather(x.graph.weight(noise(3, 48, 40)), chosen, 0)
    return linear.matmul(views.unsqueeze(x, [1]), weights)


def experts(x, rows=5):
    ends = x.graph.map([3], DType.int64, lambda g: expr.select(x[0, 0] > 9, g, (g + 1) * rows // 3))
    return grouped_matmul(x, x.graph.weight(noise(3, x.shape[1], 64)), ends)


@pytest.mark.parametrize(("scheme", "bits"), [("int8", 9), ("fp8", 9), ("int4", 5)])
@pytest.mark.parametrize("rows", [3, 30])
def test_experts_stay_packed(rows, scheme, bits):
    source, feeds = Built(lambda x: experts(x, rows), x=[rows, 64]), {"x": noise(rows, 64)}
    program = source.program(quantize=scheme)
    assert relative_error(program.run(feeds)["y0"], source.expected(feeds)[0]) < ERRORS[scheme][1]
    assert weight_bytes(program) < 3 * 64 * 64 * bits / 8


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("layer", [sliced, stacked, gathered, experts])
def test_the_ways_in_which_a_matmul_reads_its_weights(layer, scheme):
    source = Built(layer, x=[5, 48])
    assert len(stored_types(source, scheme)) == 1
    got = source.program(quantize=scheme).run(X)["y0"]
    [rounded] = evaluate(quantize_weights(source.build()[0], scheme), [X["x"]])
    assert relative_error(got, rounded) < 0.02
    assert ERRORS[scheme][0] < relative_error(got, source.expected(X)[0]) < ERRORS[scheme][1]


def test_matmuls_in_branches_are_quantised():
    text = """g (float[n, 48] x, bool flag) => (float[n, 48] y) {
        y = If (flag) <then_branch = t () => (float[n, 48] a) { a = MatMul(x, w) },
                       else_branch = e () => (float[n, 48] b) { b = Neg(x) }>
    }"""
    program = planish.compile(parse(text, w=noise(48, 48)), quantize="int4")
    got = program.run(X | {"flag": np.array(True)})["y"]
    assert 0.04 < relative_error(got, X["x"] @ noise(48, 48)) < 0.1


@pytest.mark.parametrize(
    "text",
    [
        "g (float[n, 48] x, float[48, 8] w) => (float[n, 8] y) { y = MatMul(x, w) }",
        "g (float[1, 16, 9] x) => (float[1, 8, 7] y) { y = Conv(x, k) }",
    ],
)
def test_a_model_with_nothing_to_quantise_warns(text):
    with pytest.warns(UserWarning, match="changes nothing"):
        planish.compile(parse(text, k=noise(8, 16, 3)), quantize="int8")


def test_an_unknown_scheme_is_refused():
    with pytest.raises(planish.PlanishError, match="quantize must be None, 'int8'"):
        planish.compile(mlp(), quantize="int3")


def test_a_saved_program_keeps_its_scheme(tmp_path):
    path = tmp_path / "m.planish"
    program = planish.compile(mlp(), quantize="int4")
    program.save(path)
    assert Archive(path)["program"]["front_end"] == "onnx+int4"  # Older readers refuse this.
    planish.load(path).save(again := tmp_path / "again.planish")
    for other in (planish.load(again), planish.compile(path)):
        np.testing.assert_array_equal(other.run(X)["y"], program.run(X)["y"])
    finer = planish.compile(path, quantize="int8").run(X)["y"]
    np.testing.assert_array_equal(finer, planish.compile(mlp(), quantize="int8").run(X)["y"])


def test_the_command_line_takes_it(cli, save):
    np.savez("in.npz", **X)
    model, want = save(mlp()), planish.compile(mlp(), quantize="int4").run(X)["y"]
    assert cli("compile", model, "-o", "m.planish", "--quantize", "int4").status == 0
    for arguments in (["m.planish"], [model, "--quantize", "int4"]):
        assert cli("run", *arguments, "--inputs", "in.npz", "--output", "out.npz").status == 0
        np.testing.assert_array_equal(np.load("out.npz")["y"], want)
    assert "uint4" in cli("inspect", model, "--quantize", "int4", "--ir", "import").out
