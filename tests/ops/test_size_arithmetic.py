"""Exporters compute shapes with tensors. None of that may be left to run time."""

import numpy as np
import pytest
from support.arrays import noise
from support.onnx_models import agree, make_model, shaped
from support.onnx_text import read
from support.peer import check_against_onnxruntime

import planish
from planish.ir.graph import ReadSizes

CONSTANTS = {"zero": [0], "one": [1], "seven": [7], "half": [0.5], "seven_f": [7.0], "rest": [-1]}


@pytest.mark.parametrize(
    "size",
    [
        "a = Sub(n, one) b = Div(a, seven) m = Add(b, one)",
        "a = Neg(n) m = Mod(a, seven)",
        "a = Neg(n) b = Div(a, seven) m = Neg(b)",
        "a = Cast<to=1>(n) b = Div(a, seven_f) c = Ceil(b) m = Cast<to=7>(c)",
        "a = Cast<to=1>(n) b = Div(a, seven_f) c = Add(b, seven_f) d = Ceil(c) m = Cast<to=7>(d)",
        "a = Cast<to=1>(n) b = Mul(a, half) c = Floor(b) m = Cast<to=7>(c)",
        "a = Cast<to=1>(n) b = Add(a, half) c = Mul(b, seven_f) m = Cast<to=7>(c)",
        "a = Sub(n, one) b = Equal(a, rest) m = Where(b, one, a)",
        "a = Concat<axis=0>(n, seven, n) m = ReduceProd(a)",
        "a = Min(n, seven) m = Max(a, one)",
    ],
)
def test_sizes_are_formulas(size):
    runs = shaped((9,), (1,), (6,), (7,), (8,), (50,))
    model = make_model(f"n = Shape(x) {size} y = ConstantOfShape(m)", runs[0], **CONSTANTS)
    graph, _ = read(model).build(None)
    assert not any(isinstance(node, ReadSizes) for node in graph.nodes)
    check_against_onnxruntime(model, *runs)


def test_a_slice_about_the_centre_of_a_table_has_a_plain_size():
    nodes = "n = Shape(x) a = Sub(seven, n) b = Add(n, six) y = Slice(table, a, b)"
    runs = shaped((3,), (1,), (7,), (9,), (30,))
    model = make_model(nodes, runs[0], six=[6], table=noise(13), **CONSTANTS)
    graph, _ = read(model).build(None)
    assert graph.outputs[0].shape == (2 * graph.inputs[0].size - 1,)
    check_against_onnxruntime(model, *runs, variants=2)


def test_fed_paddings_in_residual_layers_leave_short_formulas():
    layer = "a{0} = Pad(x{0}, p) b{0} = Pad(x{0}, q) x{1} = Add(a{0}, b{0}) "
    feeds = {"x0": noise(5), "p": np.array([2, 1]), "q": np.array([0, 3])}
    model = make_model("".join(layer.format(n, n + 1) for n in range(6)), feeds, fixed="pq")
    graph, _ = read(model).build(None)
    assert len(str(graph.outputs[0].size)) < 1000
    check_against_onnxruntime(model, feeds)


def test_a_size_that_floats_round_is_still_right():
    nodes = "n = Shape(x) a = Cast<to=1>(n) b = Mul(a, c) m = Cast<to=7>(b) y = ConstantOfShape(m)"
    runs = shaped(*((n,) for n in (10, 20, 90, 170)))
    check_against_onnxruntime(make_model(nodes, runs[0], c=[0.7]), *runs)


def test_a_long_chain_of_broadcasts_on_data_dependent_sizes():
    layers = [f"c{k} = Compress<axis=0>(x, keep) y{k + 1} = Add(y{k}, c{k})" for k in range(40)]
    runs = [{"x": noise(3), "keep": np.bool_(keep)} for keep in ([1, 0, 1], [0, 1])]
    check_against_onnxruntime(make_model("y0 = ReduceSum(x) " + " ".join(layers), runs[0]), *runs)


def test_only_the_sizes_that_depend_on_data_are_read():
    nodes = "n = Shape(x) shape = Concat<axis=0>(seven, fed, n) y = ConstantOfShape(shape)"
    runs = [{"x": noise(n), "fed": np.int64([fed])} for n, fed in [(2, 3), (5, 0)]]
    model = make_model(nodes, runs[0], fixed=["fed"], seven=[7])
    graph, _ = read(model).build(None)
    assert graph.outputs[0].shape[::2] == (7, graph.inputs[0].shape[0])
    check_against_onnxruntime(model, *runs)


def test_a_computed_zero_in_a_reshape_copies():
    nodes = "n = Shape<end=1>(x) m = Mod(n, two) s = Concat<axis=0>(m, rest) y = Reshape(x, s)"
    program = planish.compile(make_model(nodes, {"x": noise(1, 1)}, two=[2], rest=[-1]))
    shapes = [program.run({"x": noise(rows, 3)})["y"].shape for rows in (5, 4)]
    assert shapes == [(1, 15), (4, 3)]


@pytest.mark.parametrize(
    ("step", "count"),
    [("a{1} = Sin(a{0})", 600), ("b{0} = Mul(a{0}, a{0}) a{1} = Sub(b{0}, a0)", 30)],
)
def test_long_chains_on_a_size_do_not_grow_one_formula(step, count):
    start = "n = Shape(x) a0 = Cast<to=1>(n) " if "Sin" in step else "a0 = Shape(x) "
    nodes = start + " ".join(step.format(k, k + 1) for k in range(count))
    check_against_onnxruntime(make_model(nodes, {"x": noise(1)}), *shaped((1,), (2,)))


def test_a_hash_of_positions_wraps():
    nodes = """
        n = Size(x) i = Range(start, n, step) a = Mul(i, large) b = Mul(a, large) y = Div(b, three)
    """
    model = make_model(nodes, {"x": noise(1)}, start=0, step=1, three=3, large=2**61 - 1)
    check_against_onnxruntime(model, *shaped((9,)))


def test_a_cubic_hash_of_positions_wraps():
    nodes = """n = Size(x) i = Range(zero, n, one) a = Mul(i, k) b = Mul(a, i) hash = Mul(b, i)
        bucket = Mod(hash, prime) negative = Less(hash, zero)"""
    agree(nodes, *shaped((3000,), (3,)), zero=0, one=1, k=2**38 - 1, prime=1009)
