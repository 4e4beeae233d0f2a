"""If, Loop and Scan."""

import signal

import numpy as np
import pytest
from support.onnx_text import kinds_of_nodes, parse
from support.peer import check_against_onnxruntime

import planish
from planish.errors import ExecutionError, InputError, ModelError
from planish.ir.interpreter import Interpreter

YES, NO = np.array(True), np.array(False)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) - 2


def branching(then, otherwise, before="", after="y = Identity(z)", inputs=", bool flag"):
    return parse(f"""g (float[n, m] x {inputs}) => (float[] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] seven = {{7}}> {{
        {before}
        z = If(flag) <
            then_branch = a () => (float[] p) {{ {then} }},
            else_branch = b () => (float[] q) {{ {otherwise} }}>
        {after}
    }}""")


def test_branches_of_different_sizes_need_no_second_compile():
    model = branching("p = Concat<axis = 0>(x, x)", "q = Neg(x)", after="y = Add(z, z)")
    calls = [{"x": ramp(n, 2), "flag": flag} for n in (3, 0, 1) for flag in (YES, NO)]
    check_against_onnxruntime(model, *calls)


def test_only_the_size_of_a_branchs_result_is_used():
    after = "s = Shape(z) y = Cast<to = 1>(s)"
    model = branching("p = Concat<axis = 0>(x, x)", "q = Neg(x)", after=after)
    check_against_onnxruntime(model, *({"x": ramp(3, 2), "flag": flag} for flag in (YES, NO)))


@pytest.mark.parametrize("after", ["y = Identity(z)", "r = Relu(z) y = Transpose(r)"])
def test_branches_of_different_ranks(after):
    model = branching("p = Unsqueeze(x, zero)", "q = Neg(x)", after=after)
    check_against_onnxruntime(model, *({"x": ramp(3, 2), "flag": flag} for flag in (YES, NO, YES)))


def test_a_condition_on_sizes_vanishes():
    before = "s = Shape<start = 1>(x) flag = Equal(s, one)"
    model = branching("p = Squeeze(x, one)", "q = Identity(x)", before, inputs="")
    assert "If" not in kinds_of_nodes(model)
    calls = ({"x": ramp(2, m)} for m in (3, 1, 5, 1))
    check_against_onnxruntime(model, *calls, variants=2)


def test_a_wrong_guess_at_a_condition_does_not_fail_the_model():
    before = "s = Shape<start = 1>(x) flag = Equal(s, one)"
    program = planish.compile(branching("p = Neg(x)", "q = Squeeze(x, seven)", before, inputs=""))
    assert program.run({"x": ramp(2, 1)})["y"].tolist() == [[2], [1]]
    with pytest.raises(ModelError, match="axis 7 is out of range"):
        program.run({"x": ramp(2, 2)})


@pytest.mark.parametrize(
    ("otherwise", "message"),
    [
        ("q = Squeeze(x, seven)", "axis 7 is out of range"),
        ("q = Reshape(x, seven)", "cannot reshape"),
        ("d = Div(one, zero) c = Cast<to = 1>(d) q = Add(x, c)", "division by zero"),
    ],
)
def test_a_faulty_branch_fails_only_when_it_is_taken(otherwise, message):
    program = planish.compile(branching("p = Neg(x)", otherwise))
    assert program.run({"x": ramp(1, 2), "flag": YES})["y"].tolist() == [[2, 1]]
    with pytest.raises(planish.PlanishError, match=message):
        program.run({"x": ramp(1, 2), "flag": NO})


def test_branches_must_agree_in_type():
    with pytest.raises(ModelError, match="must give the same types"):
        planish.compile(branching("p = Neg(x)", "q = Shape(x)"))


def test_a_branchs_result_is_the_callers_own():
    x = ramp(2, 2)
    y = planish.compile(branching("p = Identity(x)", "q = Neg(x)")).run({"x": x, "flag": YES})["y"]
    assert not np.shares_memory(x, y)


def looping(body, start="trips, go"):
    return parse(f"""g (float[n] x, int64 trips, bool go) => (float[] last, float[] items)
        <float limit = {{40}}, int64[1] zero = {{0}}> {{
        last, items = Loop({start}, x) <
            body = b (int64 i, bool on, float[?] state) => (bool more, float[?] next, float[] item)
            {{ {body} }}>
    }}""")


def calls(*trips, go=YES):
    return [{"x": ramp(5), "trips": np.array(count), "go": go} for count in trips]


def test_a_carried_value_may_grow():
    body = "more = Identity(on) next = Concat<axis = 0>(state, x) item = ReduceSum(next)"
    check_against_onnxruntime(looping(body), *calls(3, 1, 7))


def test_a_value_that_is_only_appended_to_is_joined_once():
    body = "more = Identity(on) item = Gather(x, i) part = Range(item, limit, limit)"
    model = looping(body + " next = Concat<axis = -1>(state, part)")
    assert "HostCall" in kinds_of_nodes(model)
    check_against_onnxruntime(model, *calls(3, 1, 5))


@pytest.mark.parametrize("start", ["trips, go", '"", go', 'trips, ""', '"", ""'])
def test_a_loop_ends_by_count_or_by_condition(start):
    body = """next = Add(state, state) item = Neg(next)
        top = ReduceMax<keepdims = 0>(next) more = Less(top, limit)"""
    check_against_onnxruntime(looping(body, start), *calls(2, 100, (1 << 63) - 1))


def test_no_trips_keep_the_state_and_the_items_shape():
    program = planish.compile(looping("more = Identity(on) next = Neg(state) item = Neg(x)"))
    for feeds in [*calls(0, -3), *calls(4, go=NO)]:
        last, items = program.run(feeds).values()
        assert (last.tolist(), items.shape) == (ramp(5).tolist(), (0, 5))


def test_each_trip_has_sizes_of_its_own():
    body = """more = Identity(on) found = NonZero(state) kept = Gather(state, found)
        item = ReduceSum<keepdims = 0>(kept) flat = Squeeze(kept, zero)
        unit = Constant<value_float = 1.0>() next = Sub(flat, unit)"""
    check_against_onnxruntime(looping(body), *calls(5))


def test_a_carried_value_may_change_its_rank():
    model = parse("""g (float x, float[3] row, int64 trips) => (float[] y) {
        sum = Loop(trips, "", x) <body = b (int64 i, bool on, float[] s) => (bool more, float[] t) {
            more = Identity(on) t = Add(s, row) }>
        y = Neg(sum)
    }""")
    program, feeds = planish.compile(model), {"x": np.float32(1), "row": ramp(3)}
    results = [program.run(feeds | {"trips": np.array(n)})["y"].tolist() for n in (0, 2)]
    assert results == [-1, [3, 1, -1]]


def test_the_index_is_checked_on_each_trip():
    model = looping("more = Identity(on) next = Identity(state) item = Gather(x, i)")
    check_against_onnxruntime(model, *calls(5))
    with pytest.raises(InputError, match="index 5 is out of range for size 5"):
        planish.compile(model).run(*calls(6))


@pytest.mark.parametrize(
    "body",
    [
        "item = Gather(x, i) half = Div(state, limit) next = Add(half, item)",
        "at = Cast<to = 1>(i) next = Sub(at, state) item = Identity(next)",
    ],
    ids=["stacked apart", "stacked state"],
)
def test_a_steady_loop_is_not_stepped_in_python(body, monkeypatch):
    monkeypatch.delattr(Interpreter, "loop")
    runs = [{"x": ramp(80), "trips": np.array(count), "go": YES} for count in (4, 33, 64, 79)]
    check_against_onnxruntime(looping(f"more = Identity(on) {body}"), *runs)


def test_a_steady_loop_checks_each_trip():
    model = looping("more = Identity(on) next = Neg(state) item = Gather(x, i)")
    with pytest.raises(InputError, match="index 40 is out of range for size 40"):
        planish.compile(model).run({"x": ramp(40), "trips": np.array(50), "go": YES})


def test_trips_whose_work_grows_with_the_index():
    body = """more = Identity(on) end = Unsqueeze(i, zero) part = Slice(x, zero, end)
        item = ReduceSum<keepdims = 0>(part) next = Add(state, item)"""
    check_against_onnxruntime(looping(body), *calls(5, 40))


def test_stacked_items_must_have_one_shape():
    body = "more = Identity(on) next = Concat<axis = 0>(state, x) item = Neg(state)"
    with pytest.raises(ExecutionError, match="cannot stack"):
        planish.compile(looping(body)).run(*calls(2))


def test_nested_graphs_see_every_outer_value():
    body = """more = Identity(on) item = Neg(state)
        next = Loop(i, "", state) <body = c (int64 j, bool a, float[?] s) => (bool b, float[?] t) {
            b = Identity(a)
            same = Greater(j, zero)
            t = If(same) <
                then_branch = d () => (float[?] u) { u = Add(s, x) },
                else_branch = e () => (float[?] v) { v = Mul(s, limit) }>
        }>"""
    check_against_onnxruntime(looping(body), *calls(4))


def test_an_endless_loop_can_be_interrupted():
    body = "more = Identity(on) next = Neg(state) item = Identity(limit)"
    program = planish.compile(looping(body, '"", go'))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            program.run(*calls(1))
    finally:
        signal.signal(signal.SIGALRM, before)
    assert program.run(*calls(1, go=NO))["items"].shape == (0,)


SUMMING = """body = b (float[2] sum, float[2] p, float[2] q)
    => (float[2] next, float[2] a, float[2] b) {
    a = Add(sum, p) next = Mul(a, q) b = Neg(next) }"""


def test_scan_along_any_axis_in_either_direction():
    model = parse(f"""g (float[2] s, float[n, 2] x, float[2, n] z)
        => (float[] e, float[] u, float[] v) {{
        e, u, v = Scan(s, x, z) <num_scan_inputs = 2, {SUMMING},
            scan_input_axes = [0, -1], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1]>
    }}""")
    check_against_onnxruntime(
        model, *({"s": ramp(2), "x": ramp(n, 2), "z": ramp(2, n)} for n in (3, 1))
    )


def test_scan_of_opset_8_has_a_batch_and_lengths():
    text = f"""g (int64[b] n, float[b, 2] s, float[b, 4, 2] x)
        => (float[] e, float[] u, float[] v) {{
        e, u, v = Scan(n, s, x, x) <num_scan_inputs = 2, directions = [0, 1], {SUMMING}>
    }}"""
    feeds = {"n": np.int64([4, 1, 3]), "s": ramp(3, 2), "x": ramp(3, 4, 2)}
    check_against_onnxruntime(parse(text, opset=8), feeds)
