"""Code for other systems compiles and links, and calls only what they have."""

from dataclasses import replace

import pytest
from support.built import Built
from support.kernels import MODELS

from planish.executable.cpu.target import named_target
from planish.ir.scalar import Op
from planish.ops.core.elementwise import apply
from planish.runtime.cpu.device import CpuDevice

FUNCTIONS = "exp expm1 log log1p erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
C99 = {name + f for name in [*FUNCTIONS.split(), "pow", "fmod", "rint"] for f in ("", "f")}
C99 |= {"memcpy", "memmove", "memset"}
SYSTEMS = {
    "aarch64-apple-darwin": (
        "neoverse-n1",
        {"dispatch_semaphore_wait", "dispatch_semaphore_signal", "sched_yield", "clock_gettime"},
    ),
    "x86_64-pc-windows-msvc": (
        "x86-64-v3",
        {"WaitForSingleObject", "ReleaseSemaphore", "SwitchToThread", "QueryPerformanceCounter"},
    ),
}


def every_function(x, y):
    unary = [apply(Op[name], each) for name in FUNCTIONS.split() for each in (x, y)]
    together = [apply(Op.add, apply(Op.sin, each), apply(Op.cos, each)) for each in (x, y)]
    return [*unary, *together, *(apply(op, z, z) for op in (Op.pow, Op.rem) for z in (x, y))]


@pytest.mark.parametrize("triple", SYSTEMS)
def test_imports(triple):
    level, calls = SYSTEMS[triple]
    device, found = CpuDevice(2, replace(named_target(level), triple=triple)), set()
    functions = Built(every_function, x=["n"], y=("float64", ["n"]))
    for source in (functions, MODELS["matmul"][0], MODELS["attention"][0]):
        [variant] = source.program(device)._variants
        for code in map(variant.code.get, variant.runners):
            found |= {name for image in (code.image, code.worker) for name, _ in image.imports}
    assert found - C99 - {"__chkstk"} == calls
