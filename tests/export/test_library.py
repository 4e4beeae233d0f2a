"""A C library gives the results of `Program.run`, and turns every failure into a message."""

import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.aarch64 import PREFIX, require
from support.c_library import CallError, Library, assert_identical, described, written
from support.onnx_text import parse

import planish
from planish.errors import ModelError
from planish.executable.cpu.target import named_target
from planish.executable.signature import Port
from planish.export.abi import Result
from planish.export.header import header_text

EXAMPLE = Path(__file__).parents[2] / "examples/run_library.c"
WEIGHT = np.random.default_rng(0).integers(-3, 4, (4, 512)).astype(np.float32)
LAYER = parse(
    "g (float[n,4] x) => (float[n,512] y) { h = MatMul(x, w) y = Relu(h) }", w=WEIGHT
).SerializeToString()
CONTROL = parse(
    """g (float[n,4] x, int64[k] at) => (float[?,?,4] stack, float[?,4] grown, int64[2,?] found,
                                         float[n,4] same, float[?,4] chosen, float[k,4] picked) {
        yes = Constant <value = bool {1}> ()
        limit = Constant <value = int64 {40}> ()
        picked = Gather(x, at)
        found = NonZero(x)
        same = Identity(x)
        grown, stack = Loop(limit, yes, picked) <body = b (int64 i, bool go, float[?,4] rows)
                => (bool again, float[?,4] more, float[?,4] item) {
            step = Cast <to = 1> (i)
            item = Add(picked, step)
            more = Concat <axis = 0> (rows, item)
            last = Constant <value = int64 {20}> ()
            again = Less(i, last)
        }>
        total = ReduceSum <keepdims = 0> (x)
        zero = Constant <value = float {0}> ()
        positive = Greater(total, zero)
        chosen = If(positive) <
            then_branch = t () => (float[?,4] a) { a = Sin(x) },
            else_branch = e () => (float[?,4] b) { b = Identity(grown) }>
    }"""
).SerializeToString()
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's levels")


def rows(count, sign=1):
    return sign * np.arange(4 * count, dtype=np.float32).reshape(count, 4)


def expected(model, *inputs):
    program = planish.compile(model)
    feeds = {port.name: x for port, x in zip(program.inputs, inputs, strict=True)}
    return [*program.run(feeds).values()]


def execute(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    library = Library(written(tmp_path_factory.mktemp("c") / "libcontrol.so", CONTROL), 2)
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
    library = Library(written(tmp_path / "libfill.so", model))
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
    library = Library(written(tmp_path / "libbroadcast.so", model))
    for a, b in (5, 5), (1, 5), (5, 1):
        x, y = np.arange(a, dtype=np.float32), np.full(b, 2, np.float32)
        assert_identical(library.run(x, y), [x - y])
    with pytest.raises(CallError):
        library.run(np.zeros(2, np.float32), np.zeros(3, np.float32))


def test_structure_that_depends_on_an_input_needs_an_example(tmp_path):
    model = parse("g (float[n,4] x, int64[1] axes) => (float[?] y) { y = Unsqueeze(x, axes) }")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    with pytest.raises(ModelError, match=r"structure depends on .*'axes'"):
        written(tmp_path / "libaxes.so", model)
    example = {"x": rows(2), "axes": np.int64([1])}
    library = Library(written(tmp_path / "libaxes.so", model, example=example))
    assert library.run(rows(3), np.int64([1]))[0].shape == (3, 1, 4)
    with pytest.raises(CallError, match="'axes' differs from the example"):
        library.run(rows(3), np.int64([0]))


def test_a_model_that_needs_python_is_refused_by_name(cli, save, tmp_path):
    model = save("g (string[n] x) => (string[n] y) { [join] y = StringConcat(x, x) }")
    outcome = cli("compile", model, "-o", "libtext.so")
    assert outcome.status
    assert "'join': concatenate strings" in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o model.dll", "only be for Linux"),
        ("-o lib1.so", "starts with a letter"),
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
    with pytest.raises(ModelError, match="more than 8 variants"):
        written(tmp_path / "libmany.so", model)


def test_partial_vectors_of_narrow_types_beside_weights(tmp_path):
    text = (
        "g (int16[3,5] x) => (int16[3,5] y, int4[3,5] z) { y = Add(x, w) z = Cast <to = 22> (y) }"
    )
    model, x = parse(text, w=np.int16([1, 2, 3, 4, 5])), np.full((3, 5), -3, np.int16)
    found = Library(written(tmp_path / "libnarrow.so", model)).run(x)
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
    library = Library(written(tmp_path / "libsequences.so", model))
    for at, parts in (1, [2, 0, 3]), (-1, [1, 4]):
        inputs = rows(5), np.array(at), np.int64(parts)
        assert_identical(library.run(*inputs), expected(model, *inputs))
    with pytest.raises(CallError, match="position 2 is out of range for a sequence of 2"):
        library.run(rows(5), np.array(2), np.int64([1, 4]))
    with pytest.raises(CallError, match="cannot split a size of 5"):
        library.run(rows(5), np.array(0), np.int64([1, 5]))


def test_names_are_escaped_in_the_header(tmp_path):
    name = 'a */ #error "x" /* ??/\n\\'
    port = Port(name, np.dtype("f"), (name, 4))
    (tmp_path / "odd.h").write_text(header_text("odd", ["x86-64"], [port], [port]))
    strict = "-std=c99", "-Wall", "-Werror", "-pedantic", "-fsyntax-only"
    execute("gcc", *strict, tmp_path / "odd.h")


def example_output(folder, compiler="gcc"):
    options = "-I", folder, "-L", folder, f"-Wl,-rpath,{folder}", "-lmodel", "-lm", "-pthread"
    execute(compiler, "-Wall", "-Werror", EXAMPLE, *options, "-o", folder / "example")
    return folder / "example"


def assert_example_prints(text):
    x = np.float32([[1, -2, 3, -4], [5, 6, -7, 8]])
    assert [*map(float, text.split())] == np.maximum(x @ WEIGHT, 0).ravel().tolist()


@pytest.mark.parametrize("output", ["libmodel.so", "libmodel.a"])
def test_the_example(cli, tmp_path, output):
    (tmp_path / "model.onnx").write_bytes(LAYER)
    assert cli("compile", "model.onnx", "-o", output).status == 0
    assert_example_prints(execute(example_output(tmp_path)))


def test_the_example_on_aarch64(tmp_path):
    require("qemu-aarch64", f"{PREFIX}gcc")
    written(tmp_path / "libmodel.so", LAYER, "aarch64", "neoverse-v1")
    example = example_output(tmp_path, f"{PREFIX}gcc")
    for cpu in "cortex-a53", "max":
        qemu = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu
        assert_example_prints(execute(*qemu, example))


@on_x86
def test_the_best_level_that_runs_is_picked(tmp_path):
    require("qemu-x86_64")
    written(tmp_path / "libmodel.so", LAYER, "x86-64-v2", "sapphirerapids", "x86-64-v3")
    example = example_output(tmp_path)
    for cpu in "Nehalem", "Haswell":
        assert_example_prints(execute("qemu-x86_64", "-cpu", cpu, example))
    old = subprocess.run(["qemu-x86_64", "-cpu", "core2duo", example], capture_output=True)
    assert old.returncode == 1
    assert b"this processor lacks" in old.stderr


@on_x86
def test_closing_gives_everything_back(tmp_path):
    """LeakSanitizer sees each block that the libraries allocate."""
    target = "x86-64-v3" if named_target("x86-64-v3").runs_here else "x86-64"
    first = written(tmp_path / "libfirst.a", LAYER, target)
    second = written(tmp_path / "libsecond.a", CONTROL, target)
    source, program = Path(__file__).with_name("cycles.c"), tmp_path / "cycles"
    execute("gcc", "-fsanitize=leak", "-I", tmp_path, source, first, second, "-lm", "-o", program)
    execute(program, 30)
