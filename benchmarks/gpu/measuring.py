"""How the GPU's benchmarks time a call and judge its result."""

import contextlib
import fcntl
import os
import tempfile
import time
from pathlib import Path

import torch

TURNS = 5
_TURN_SECONDS = 0.1
_LOCK = Path(tempfile.gettempdir(), f"planish-gpu-{os.getuid()}.lock")


@contextlib.contextmanager
def holding_gpu(*, alone):
    """Engines are prepared side by side, but nothing is timed beside anything else."""
    with open(_LOCK, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


def at_two_addresses(inputs):
    """Inputs take turns there, so that no engine can count on where they are."""
    return [[*inputs], [x.clone() for x in inputs]]


def turn(function, input_sets):
    """Return the seconds of some whole calls, each from an idle GPU until it is idle again."""
    times, deadline = [], time.perf_counter() + _TURN_SECONDS
    while len(times) < 10 or time.perf_counter() < deadline:
        inputs = input_sets[len(times) % 2]
        start = time.perf_counter()
        function(*inputs)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return times[3:]


def error(got, exact):
    return (got.double() - exact).norm() / exact.double().norm()


def converted(inputs, dtype):
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


class AsFunction:
    """Calls a program of one output as PyTorch's modules are called."""

    def __init__(self, program):
        self.program, self.names = program, [port.name for port in program.inputs]

    def __call__(self, *inputs):
        [result] = self.program.run(dict(zip(self.names, inputs, strict=True))).values()
        return result
