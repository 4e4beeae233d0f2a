"""A C library gives the results of `Program.run`, and turns every failure into a message."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.c_library import (
    CONTROL,
    LAYER,
    SUFFIX,
    CallError,
    Library,
    assert_identical,
    described,
    written,
)
from support.onnx_text import parse

import planish
from planish.errors import ModelError
from planish.export.abi import Result
from planish.system.host import host

pytestmark = pytest.mark.skipif(
    sys.platform == "darwin", reason="planish links no library for macOS"
)


def rows(count, sign=1):
    return sign * np.arange(4 * count, dtype=np.float32).reshape(count, 4)


def expected(model, *inputs):
    program = planish.compile(model)
    feeds = {port.name: x for port, x in zip(program.inputs, inputs, strict=True)}
    return [*program.run(feeds).values()]


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    library = Library(written(tmp_path_factory.mktemp("c") / f"libcontrol{SUFFIX}", CONTROL), 2)
    yield library
    library.close()


def test_branches_loops_and_sizes_that_depend_on_data(control):
    for x, at in [(rows(3), [2, -1]), (rows(50, -1), [7]), (rows(1), []), (rows(0), [])]:
        assert_identical(control.run(x, np.int64(at)), expected(CONTROL, x, np.int64(at)))


def test_calls_from_many_threads(control):
    calls = [(rows(count), np.int64([count - 1])) for count in (1, 9, 20_000)]
    alone = [control.run(*call) for call in calls]
    with ThreadPoolExecutor(4) as threads:
        for number, found in enumerate(threads.map(lambda x: control.run(*x), calls * 8)):
            assert_identical(found, alone[number % len(calls)])


def test_what_it_asks_of_the_system(tmp_path):
    """Cores, threads, random numbers, and a deleter that is not the library's own."""
    model = parse("g (float[n,4] x) => (float[n,4] y) { y = RandomUniformLike(x) }")
    path = written(tmp_path / f"librandom{SUFFIX}", model)
    for threads in 0, 3, 1:
        library = Library(path, threads)
        [first], [second] = (library.run(rows(50_000)) for _ in range(2))
        assert abs(first.mean() - 0.5) < 0.01 and (first != second).mean() > 0.99
        [output] = library.call(rows(1))
        library.close()
        deleter = output.contents.deleter
        assert ctypes.cast(deleter, ctypes.c_void_p).value == host.address_of_function("free")
        deleter(output)


def changed(x, **fields):
    tensor = described(x)
    for name, value in fields.items():
        setattr(tensor, name, value)
    tensor.kept = x
    return tensor


@pytest.mark.parametrize(
    ("x", "result", "message"),
    [
        (rows(2).astype(np.float64), Result.invalid_input, "'x' has dtype {2, 64, 1}, expected f"),
        (rows(2).ravel(), Result.invalid_input, "'x' has rank 1, expected 2"),
        (rows(2).reshape(4, 2), Result.invalid_input, "'x' has size 2 on axis 1, expected 4"),
        (rows(4)[::2], Result.invalid_input, "'x' is not contiguous"),
        (changed(rows(2), data=None), Result.invalid_input, "'x' has no data"),
        (changed(rows(2), device=(2, 0)), Result.invalid_input, "device type 2"),
        (rows(1), Result.run_failed, "index out of range in "),
    ],
)
def test_a_bad_call_is_an_error(control, x, result, message):
    with pytest.raises(CallError) as caught:
        control.run(x, np.int64([1]))
    assert caught.value.args[0] == result
    assert message in caught.value.args[1]
    assert control.run(rows(2), np.int64([1]))[-1].tolist() == [[4, 5, 6, 7]]


def test_a_lack_of_memory_and_a_failed_requirement_are_errors(tmp_path):
    model = parse("g (int64[2] shape) => (float[?,?] y) { y = ConstantOfShape(shape) }")
    library = Library(written(tmp_path / f"libfill{SUFFIX}", model))
    for shape in [1 << 25, 1 << 25], [1 << 40, 1 << 40]:
        with pytest.raises(CallError, match="out of memory"):
            library.run(np.int64(shape))
    with pytest.raises(CallError) as caught:
        library.run(np.int64([-3, 2]))
    with pytest.raises(planish.PlanishError) as in_python:
        expected(model, np.int64([-3, 2]))
    assert caught.value.args[1] == str(in_python.value)
    assert library.run(np.int64([2, 3]))[0].shape == (2, 3)


def test_every_way_to_broadcast_is_compiled(tmp_path):
    model = parse("g (float[a] x, float[b] y) => (float[?] z) { z = Sub(x, y) }")
    library = Library(written(tmp_path / f"libbroadcast{SUFFIX}", model))
    for a, b in (5, 5), (1, 5), (5, 1), (0, 1), (0, 0):
        x, y = np.arange(a, dtype=np.float32), np.full(b, 2, np.float32)
        assert_identical(library.run(x, y), [x - y])
    with pytest.raises(CallError) as caught:
        library.run(np.zeros(2, np.float32), np.zeros(3, np.float32))
    message = "expected (x.shape[0] == y.shape[0]) to be true"
    assert caught.value.args == (Result.invalid_input, message)


def test_a_variant_for_huge_inputs_takes_no_memory_to_compile(tmp_path):
    model = parse(
        """g (float[n,8192] x) => (float[n,8192] y) {
            n = Shape <end = 1> (x)
            many = Greater(n, limit)
            y = If(many) <then_branch = t () => (float[n,8192] a) { a = Neg(x) },
                          else_branch = e () => (float[n,8192] b) { b = Abs(x) }>
        }""",
        limit=np.int64([10_000_000]),
    )
    x = np.full((2, 8192), -1, np.float32)
    assert_identical(Library(written(tmp_path / f"libhuge{SUFFIX}", model)).run(x), [-x])


def test_a_port_promises_only_what_every_variant_keeps_to(tmp_path):
    model = parse("g (float[n,4] x) => (float[n,4] y) { y = Squeeze(x) }")
    library = Library(written(tmp_path / f"libsqueeze{SUFFIX}", model))
    assert [library.run(rows(n))[0].shape for n in (1, 2)] == [(4,), (2, 4)]
    assert '"y" float32 of any rank' in (tmp_path / "squeeze.h").read_text()


def test_structure_that_depends_on_an_input_needs_an_example(tmp_path):
    model = parse("g (float[n,4] x, int64[1] axes) => (float[?] y) { y = Unsqueeze(x, axes) }")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    with pytest.raises(ModelError, match=r"structure depends on .*'axes'"):
        written(tmp_path / f"libaxes{SUFFIX}", model)
    example = {"x": rows(2), "axes": np.int64([1])}
    library = Library(written(tmp_path / f"libaxes{SUFFIX}", model, example=example))
    assert library.run(rows(3), np.int64([1]))[0].shape == (3, 1, 4)
    with pytest.raises(CallError, match="'axes' differs from the example"):
        library.run(rows(3), np.int64([0]))


def test_a_model_that_needs_python_is_refused_by_name(cli, save, tmp_path):
    model = save("g (string[n] x) => (string[n] y) { [join] y = StringConcat(x, x) }")
    outcome = cli("compile", model, "-o", f"libtext{SUFFIX}")
    assert outcome.status
    assert "'join': concatenate strings" in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o model.dylib", "or NAME.dll for Windows"),
        ("-o model.dll --target aarch64", "only be for x86-64"),
        ("-o model.LIB", "or NAME.dll for Windows"),
        ("-o libmodel.so --target x86_64-pc-windows-msvc", "a .so is for Linux"),
        ("-o model.dll --target x86_64-linux-gnu", "a .dll is for Windows"),
        ("-o lib1.so --target x86-64", "starts with a letter"),
        ("-o libmodel.so --target x86-64,aarch64", "of one architecture"),
        ("-o model.planish --target x86-64 --target x86-64-v3", "several targets"),
    ],
)
def test_what_cannot_be_written_is_refused(cli, tmp_path, options, message):
    (tmp_path / "model.onnx").write_bytes(LAYER)
    assert message in cli("compile", "model.onnx", *options.split()).err
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_model_with_too_many_variants_is_refused(tmp_path):
    model = parse("g (float[a,b,c,d] x, float[e,f,g,h] y) => (float[?,?,?,?] z) { z = Sub(x, y) }")
    path = tmp_path / f"libmany{SUFFIX}"
    with pytest.raises(ModelError, match=r"more than 16 variants.*x.shape.0. == y.shape.0."):
        written(path, model)
    x, y = rows(3).reshape(3, 1, 2, 2), rows(2).reshape(1, 2, 2, 2)
    library = Library(written(path, model, example={"x": x, "y": y}))
    assert_identical(library.run(x, y), [x - y])
    with pytest.raises(CallError) as caught:
        library.run(y, x)
    assert caught.value.args[0] == Result.not_compiled


def test_partial_vectors_of_narrow_types_beside_weights(tmp_path):
    text = (
        "g (int16[3,5] x) => (int16[3,5] y, int4[3,5] z) { y = Add(x, w) z = Cast <to = 22> (y) }"
    )
    model, x = parse(text, w=np.int16([1, 2, 3, 4, 5])), np.full((3, 5), -3, np.int16)
    found = Library(written(tmp_path / f"libnarrow{SUFFIX}", model)).run(x)
    assert_identical(found, expected(model, x))


def test_sequences_inside_a_model(tmp_path):
    model = parse(
        """g (float[n,4] x, int64 at, int64[k] parts) => (float[?,4] a, float[?,?,?] b, int64 c) {
            rows = SplitToSequence(x, parts)
            first = SequenceAt(rows, at)
            fewer = SequenceErase(rows, at)
            more = SequenceInsert(fewer, x, at)
            most = SequenceInsert(more, first)
            a = ConcatFromSequence <axis = 0> (most)
            columns = SplitToSequence <axis = 0, keepdims = 0> (a)
            c = SequenceLength(columns)
            pair = SequenceConstruct(first, first)
            again = SequenceInsert(pair, first, at)
            flat = ConcatFromSequence <axis = -1, new_axis = 1> (columns)
            deep = ConcatFromSequence <axis = 1, new_axis = 1> (again)
            sum = ReduceSum(flat)
            b = Add(deep, sum)
        }"""
    )
    library = Library(written(tmp_path / f"libsequences{SUFFIX}", model))
    for at, parts in (1, [2, 0, 3]), (-1, [1, 4]):
        inputs = rows(5), np.array(at), np.int64(parts)
        assert_identical(library.run(*inputs), expected(model, *inputs))
    with pytest.raises(CallError, match="position 2 is out of range for a sequence of 2"):
        library.run(rows(5), np.array(2), np.int64([1, 4]))
    with pytest.raises(CallError, match="cannot split a size of 5"):
        library.run(rows(5), np.array(0), np.int64([1, 5]))
