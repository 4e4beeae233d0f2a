"""Generated code is mapped while a program needs it, on any system that allows that."""

import gc

import numpy as np
import pytest
from support.onnx_text import parse

import planish
from planish.errors import DeviceError
from planish.system import posix

RUN = 'print(planish.compile("model.onnx").run({"x": np.ones((2, 96), "f")})["y"].sum().round(3))\n'


def executable_bytes():
    gc.collect()
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0] for line in maps if " r-xp 00000000 00:00 0 " in line]
    return sum(int(end, 16) - int(start, 16) for start, end in (x.split("-") for x in spans))


def doubling(size):
    text = f"g (float[n, {size}] x) => (y) {{ y = Add(x, x) }}"
    program = planish.compile(parse(text), threads=1)
    assert program.run({"x": np.ones((1, size), np.float32)})["y"].sum() == 2 * size
    return program


def test_code_goes_with_its_last_program():
    doubling(1)
    before, programs = executable_bytes(), [*map(doubling, (2, 3, 3))]
    assert executable_bytes() > before
    survivor = programs.pop()
    programs.clear()
    assert survivor.run({"x": np.ones((2, 3), np.float32)})["y"].sum() == 12
    del survivor
    assert executable_bytes() == before


def test_memory_may_not_become_executable(layers, python):
    script = """
        import ctypes
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1  # A kernel before 6.3 ignores it.
        ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0)))
    """
    assert python(script + f"\n        {RUN}") == "2.0"


def test_a_policy_against_all_generated_code_is_an_error(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(posix, "_map_memory", refuse)
    monkeypatch.setattr(posix, "_map_file", refuse)
    with pytest.raises(DeviceError, match="security policy"):
        doubling(77)
