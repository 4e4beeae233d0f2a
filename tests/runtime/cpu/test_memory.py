import weakref

import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.onnx_text import parse

import planish
from planish.backends import backend
from planish.runtime.cpu.memory import address_of

STATUS = """
        def mebibytes(field):
            lines = dict(line.split(":") for line in open("/proc/self/status"))
            return int(lines[field].split()[0]) / 1024
"""


@pytest.fixture
def heavy(save):
    """Twelve layers with 192 MiB of weights."""
    steps = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(12))
    matrices = {f"w{n}": np.full((2048, 2048), n, np.float32) for n in range(12)}
    return save(f"g (float[n, 2048] x0) => (x12) {{ {steps} }}", **matrices)


def test_weights_are_resident_once_and_go_with_their_program(heavy, python):
    script = """
        import gc
        from planish.jit import compiler
        from planish.frontends.onnx import source
        feeds, start = {"x0": np.zeros((1, 2048), np.float32)}, mebibytes("VmRSS")
        program = planish.compile("model.onnx")
        program.run(feeds)
        program.save("model.planish")
        print(mebibytes("VmHWM") - start)
        gc.disable()
        for _ in range(2):
            held = mebibytes("VmRSS")
            del program
            print(held - mebibytes("VmRSS"))
            program = planish.load("model.planish")
            program.run(feeds)
    """
    peak, *freed = map(float, python(STATUS + script).split())
    assert peak < 192 + 150
    assert min(freed) > 192 - 8, freed


def test_changing_shapes_do_not_grow_the_process(layers, python):
    script = """
        program, rng = planish.compile("model.onnx", threads=1), np.random.default_rng(0)
        x = np.ones((600, 96), np.float32)
        for calls in (1500, 10_000):
            for rows in rng.integers(0, 600, calls) // rng.integers(1, 9, calls):
                program.run({"x": x[:rows]})
            program.run({"x": x})
            print(mebibytes("VmRSS"))
    """
    early, late = map(float, python(STATUS + script).split())
    assert late - early < 4


def test_memory_of_one_large_call_is_given_back(save, python):
    text = "g (float[n, 8] x) => (y, b) { a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, w) }"
    save(text, u=noise(8, 512), v=noise(512, 512), w=noise(512, 8))
    script = """
        from planish.runtime.cpu import memory
        memory._SPARE_SECONDS = 0.2
        program = planish.compile("model.onnx")
        program.run({"x": np.ones((4, 8), np.float32)})
        before, deadline = mebibytes("VmRSS"), time.monotonic() + 30
        program.run({"x": np.ones((30_000, 8), np.float32)})
        while mebibytes("VmRSS") - before > 20 and time.monotonic() < deadline:
            time.sleep(0.05)
        print(mebibytes("VmHWM") - before, mebibytes("VmRSS") - before)
    """
    peak, kept = map(float, python(STATUS + script).split())
    assert peak > 100 and kept <= 20


def test_pieces_keep_what_they_share(save, monkeypatch):
    monkeypatch.setattr(backend, "_PIECE_BYTES", 1)
    x, w = noise(5, 40), noise(40, 40) / 8
    model = save(
        """g (float[n, 40] x) => (y, square) {
            square = MatMul(w, w)
            soft = Softmax(square)
            cube = MatMul(soft, w)
            a = MatMul(x, cube)
            b = MatMul(a, soft)
            y = MatMul(b, w)
        }""",
        w=w,
    )
    program = planish.compile(model)
    soft = np.exp(w @ w) / np.exp(w @ w).sum(1, keepdims=True)
    assert sum(segment.prepares for segment in program._variants[0].code) > 1
    assert_same([*program.run({"x": x}).values()], [x @ soft @ w @ soft @ w, w @ w])


def test_variants_share_equal_weights(save):
    text = "g (float[n, 64] x, int64[1] axes) => (y) { a = MatMul(x, w) y = ReduceMax(a, axes) }"
    x, w = noise(3, 64), noise(64, 64)
    program = planish.compile(save(text, w=w))
    for axis in (0, 1):
        got = program.run({"x": x, "axes": np.array([axis])})["y"]
        assert_same(got, (x @ w).max(axis, keepdims=True), 1e-4)
    first, second = (max(v.weights.values(), key=np.size) for v in program._variants)
    assert first is second


def test_large_result_is_reused_only_once_every_view_has_gone():
    program = planish.compile(parse("g (float[n] x) => (y) { y = Neg(x) }"))
    x = np.ones(1 << 20, np.float32)
    result = program.run({"x": x})["y"]
    address, holders = address_of(result), [result[5:].view(np.int32), memoryview(result)]
    del result
    while holders:
        other = program.run({"x": 2 * x})["y"]
        assert address_of(other) != address
        assert (np.frombuffer(holders.pop(), np.float32) == -1).all()
    assert address_of(program.run({"x": x})["y"]) == address
    gone = weakref.ref(program)
    del program
    assert gone() is None
    assert (other == -2).all()


def test_address_is_numpys():
    for array in (np.zeros(()), np.zeros((4, 4))[1:], np.frombuffer(b"abcd", np.uint8, 2, 1)):
        assert address_of(array) == array.ctypes.data
