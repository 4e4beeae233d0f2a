"""Sequences, optionals, strings and weights that are fed."""

import numpy as np
import pytest
from support.onnx_text import kinds_of_nodes, parse
from support.peer import check_against_onnxruntime

import planish
from planish.errors import ExecutionError, InputError, ModelError


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def words(*items):
    return np.array(items, object)


def test_a_sequence_of_known_length_vanishes():
    model = parse("""g (float[n, 7] x) => (float[] y) <int64 three = {3}, int64 one = {1}> {
        parts = SplitToSequence<axis = 1>(x, three)
        middle = SequenceAt(parts, one)
        fewer = SequenceErase(parts, one)
        more = SequenceInsert(fewer, middle)
        y = ConcatFromSequence<axis = -1>(more)
    }""")
    assert kinds_of_nodes(model) == {"Map"}
    check_against_onnxruntime(model, {"x": ramp(2, 7)})


@pytest.mark.parametrize("new_axis", [0, 1])
def test_a_sequence_whose_length_varies(new_axis):
    model = parse(f"""g (float[n, 2] x, int64 at) => (float[] y, float[] z, int64 count) {{
        rows = SplitToSequence<keepdims = 0>(x)
        row = SequenceAt(rows, at)
        y = Neg(row)
        fewer = SequenceErase(rows, at)
        more = SequenceInsert(fewer, y)
        count = SequenceLength(fewer)
        joined = ConcatFromSequence<axis = 0, new_axis = {new_axis}>(more)
        z = Relu(joined)
    }}""")
    calls = [{"x": ramp(n, 2), "at": np.array(at)} for n, at in [(3, 0), (1, -1), (5, -2)]]
    check_against_onnxruntime(model, *calls)
    with pytest.raises(ExecutionError, match="node 'row': position 3 is out of range"):
        planish.compile(model).run({"x": ramp(3, 2), "at": np.array(3)})


def test_sequence_map_over_items_of_any_size():
    model = parse("""g (seq(float[?]) xs, float[1] k) => (seq(float[]) ys, seq(int64[]) ns) {
        ys, ns = SequenceMap(xs, k) <
            body = b (float[?] x, float[1] by) => (float[?] y, int64[1] n) {
            y = Mul(x, by) n = Shape(x) }>
    }""")
    calls = ({"xs": [ramp(n) for n in sizes], "k": np.float32([3])} for sizes in [(2, 5, 1), (4,)])
    check_against_onnxruntime(model, *calls)
    assert planish.compile(model).run({"xs": [], "k": ramp(1)}) == {"ys": [], "ns": []}


def test_the_rank_of_a_sequences_items_is_learnt_from_the_call():
    text = "g (seq(float[]) xs) => (float[] y) { j = ConcatFromSequence<axis = 0>(xs) y = Neg(j) }"
    calls = ({"xs": [ramp(*shape)] * 2} for shape in [(2,), (2, 3), (5,)])
    check_against_onnxruntime(parse(text), *calls, variants=2)


def test_a_returned_sequence_shares_nothing_with_the_inputs():
    program = planish.compile(
        parse("g (seq(float[2]) xs) => (seq(float[2]) ys) { ys = Identity(xs) }")
    )
    xs = [ramp(2)]
    [y] = program.run({"xs": xs})["ys"]
    assert y.tolist() == [0, 1] and not np.shares_memory(y, xs[0])
    with pytest.raises(InputError, match="expected a list"):
        program.run({"xs": ramp(2)})
    with pytest.raises(InputError, match="has dtype int64, expected float32"):
        program.run({"xs": [np.int64([1, 2])]})


def test_an_operator_on_tensors_refuses_a_sequence():
    with pytest.raises(ModelError, match="input 0 is a sequence of float32"):
        planish.compile(parse("g (seq(float[2]) xs) => (float[] y) { y = Neg(xs) }"))


def test_an_optional_input_may_be_none_or_left_out():
    program = planish.compile(
        parse("""g (float[2] x, optional(float[2]) bias) => (float[2] y) {
            given = OptionalHasElement(bias)
            y = If(given) <
                then_branch = a () => (float[2] p) { b = OptionalGetElement(bias) p = Add(x, b) },
                else_branch = b () => (float[2] q) { q = Identity(x) }>
        }""")
    )
    for bias, want in [({"bias": ramp(2)}, [0, 2]), ({"bias": None}, [0, 1]), ({}, [0, 1])]:
        assert program.run({"x": ramp(2), **bias})["y"].tolist() == want


def test_an_empty_optional_has_no_element():
    model = parse("g (optional(float[2]) x) => (float[2] y) { y = OptionalGetElement(x) }")
    with pytest.raises(ExecutionError, match="the optional is empty"):
        planish.compile(model).run({"x": None})


def test_feeding_a_weight_overrides_it_for_that_call():
    model = parse("""g (float[2] x, float[2] a = {3, 4}, float[2] b = {5, 6}) => (float[2] y) {
        t = Mul(x, a) y = Add(t, b) }""")
    fed = [{}, {"a": ramp(2)}, {"b": ramp(2)}, {"a": -ramp(2)}, {}]
    check_against_onnxruntime(model, *({"x": ramp(2), **more} for more in fed), variants=3)


def test_operators_that_move_elements_take_strings():
    model = parse("""g (string[n] x, int64[k] at) => (string[] y, string[] z, int64[] s)
        <string[2] extra = {"b", ""}, string[1] b = {"b"}, string[1] other = {"é"}> {
        all = Concat<axis = 0>(x, extra)
        picked = Gather(all, at)
        is_b = Equal(picked, b)
        y = Where(is_b, other, picked)
        z = Unique(all)
        s = Shape(all)
    }""")
    calls = [{"x": words("c", "b", "a"), "at": np.int64([0, -2, 1, 4])}]
    check_against_onnxruntime(model, *calls, {"x": words("q"), "at": np.int64([0])})


def test_arithmetic_refuses_strings():
    with pytest.raises(ModelError, match="does not take strings"):
        planish.compile(parse("g (string[2] x) => (string[2] y) { y = Add(x, x) }"))


@pytest.mark.parametrize(
    "fed", [np.array(["ab", "c1"]), np.array([b"ab", b"c1"]), words("ab", "c1")]
)
def test_strings_of_any_numpy_kind_match_patterns_in_re2s_syntax(fed):
    model = parse(
        'g (string[2] x) => (bool[2] y) { y = RegexFullMatch<pattern = "[[:alpha:]]+">(x) }'
    )
    assert planish.compile(model).run({"x": fed})["y"].tolist() == [True, False]


def test_casts_to_and_from_strings():
    program = planish.compile(
        parse("""g (string[n] s, float[m] f) => (float[] a, int64[] b, string[] c) {
            a = Cast<to = 1>(s) b = Cast<to = 7>(s) c = Cast<to = 8>(f) }""")
    )
    f = np.float32([0.1, -3, np.nan, -np.inf])
    a, b, c = program.run({"s": words("1e3", "-2.5", "9007199254740993"), "f": f}).values()
    assert a.tolist() == [1000, -2.5, 2**53]
    assert b.tolist() == [1000, -2, 2**53 + 1]
    assert c.tolist() == ["0.1", "-3", "NaN", "-INF"]
    with pytest.raises(ExecutionError, match="'many'"):
        program.run({"s": words("many"), "f": f})


def test_an_image_that_cannot_be_decoded_is_empty():
    program = planish.compile(parse("g (uint8[n] x) => (uint8[] y) { y = ImageDecoder(x) }"))
    assert program.run({"x": np.frombuffer(b"P5 2 1 255\n\1\2", np.uint8)})["y"].tolist() == [
        [[1, 1, 1], [2, 2, 2]]
    ]
    assert program.run({"x": np.uint8([1, 2, 3])})["y"].shape == (0, 0, 3)
