"""Generated code works out guards, shapes and launches as Python's exact arithmetic does."""

import itertools

import numpy as np
import pytest
from support.onnx_text import parse

import planish
from planish.errors import ExecutionError, InputError
from planish.runtime.binding import bind
from planish.runtime.cpu.guards import NativeBinder

GUARDED = """g (float[a, b] x, float[c, b] y, float[2, d] z) => (s, r) {
    s = Add(x, y)
    r = Reshape(z, shape)
}"""


def outcome(binder, *arguments):
    try:
        return binder(*arguments)
    except InputError as error:
        return str(error)


def test_native_guards_agree_with_python():
    [variant] = planish.compile(parse(GUARDED, shape=np.int64([4, -1])))._variants
    executable, seen = variant.executable, set()
    native = variant.device.binder(executable)
    assert isinstance(native, NativeBinder)
    shapes = [(), (3,), *itertools.product((0, 1, 2, 3), repeat=2)]
    for call in itertools.product(shapes, repeat=3):
        expected = outcome(bind, executable, call)
        assert outcome(native, call) == expected, call
        seen.add(type(expected))
    assert seen == {dict, str, type(None)}


@pytest.mark.parametrize("side", [1 << 31, 1 << 32, 1 << 62])
def test_a_size_that_wraps_round_is_too_large(side):
    text = """g (float[1, 1] x, int64[2] shape) => (y) {
        wide = Expand(x, shape)
        sums = CumSum(wide, zero)
        y = ReduceMax<keepdims = 0>(sums)
    }"""
    program = planish.compile(parse(text, zero=np.int64(0)))
    x = np.ones((1, 1), np.float32)
    with pytest.raises(ExecutionError, match="out of memory"):
        program.run({"x": x, "shape": np.int64([side, side])})
    assert program.run({"x": x, "shape": np.int64([3, 2])})["y"] == 3


def test_a_small_difference_of_huge_sizes_is_exact():
    text = "g (int64 start, int64 end) => (y) { y = Range(start, end, one) }"
    start = (1 << 62) + 12345
    feeds = {"start": np.int64(start), "end": np.int64(start + 3)}
    result = planish.compile(parse(text, one=np.int64(1))).run(feeds)["y"]
    assert result.tolist() == [start, start + 1, start + 2]


FLUSHING = """
    import ctypes, struct
    libm, environment = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(64)
    x = np.full(1 << 20, 1e-39, np.float32)
    want = [(x.astype("d") * 1e30).astype("f"), np.float32([2e-39])]
    libm.fegetenv(environment)
    at, flush = (28, 0x8040) if os.uname().machine == "x86_64" else (0, 1 << 24)
    struct.pack_into("I", environment, at, struct.unpack_from("I", environment, at)[0] | flush)
    libm.fesetenv(environment)
    got = planish.compile("model.onnx", threads=2).run({"x": x}).values()
    print([a.tobytes() == b.tobytes() for a, b in zip(got, want)], (x * np.float32(1e30)).any())
"""


def test_flush_to_zero_changes_no_result_and_is_kept(save, python):
    text = "g (float[n] x) => (y, z) { y = Mul(x, large) z = Add(tiny, tiny) }"
    save(text, large=np.float32(1e30), tiny=np.float32([1e-39]))
    assert python(FLUSHING) == "[True, True] False"
