"""A device whose code is cross-compiled for AArch64, and run on two threads under qemu-user."""

import hashlib
import math
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from planish.errors import ExecutionError
from planish.executable.cpu import abi
from planish.executable.cpu.abi import Base, Entry
from planish.ir import dims
from planish.runtime.cpu import kv_cache, threads
from planish.runtime.cpu.device import CpuDevice
from planish.runtime.cpu.entries import Entries

PREFIX = "aarch64-linux-gnu-"
_ORIGIN = 0x20_0000_0000
_HEAD_WORDS = 7
_QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"needs {', '.join(missing)} (Debian: qemu-user, gcc-aarch64-linux-gnu)")


def _execute(*command):
    subprocess.run(command, check=True, timeout=120)


class Emulator:
    def __init__(self, folder):
        require("qemu-aarch64", f"{PREFIX}gcc")
        self.folder, self.driver = folder, folder / "driver"
        macros = {name.upper(): int(Entry[name]) for name in ("length", "function", "helper")}
        macros |= {"ORIGIN": _ORIGIN, "SEMAPHORE": threads.SEMAPHORE}
        defined = [f"-D{name}={value}" for name, value in macros.items()]
        source = Path(__file__).with_name("aarch64_driver.c")
        libraries = ["-pthread", "-Wl,--no-as-needed", "-lm"]
        _execute(f"{PREFIX}gcc", *defined, source, "-o", self.driver, *libraries)

    def library(self, code):
        path = self.folder / f"{hashlib.sha256(code).hexdigest()}.so"
        if not path.exists():
            path.with_suffix(".o").write_bytes(code)
            _execute(f"{PREFIX}ld", "-shared", path.with_suffix(".o"), "-o", path)
        return path

    def run(self, segment, plan, tensors, sizes):
        """Take the place of a segment's runner."""
        image = _Image()
        size = partial(dims.evaluate, sizes=sizes)
        shapes = {value: [*map(size, value.shape)] for value in segment.results}
        addresses = {value: image.add(np.asarray(tensors[value])) for value in segment.inputs}
        addresses |= {v: image.junk(math.prod(s) * v.dtype.itemsize) for v, s in shapes.items()}
        places = {value: (Base.arena, offset) for value, offset in segment.offsets.items()}
        places |= {value: (Base.absolute, address) for value, address in addresses.items()}
        bases = np.zeros(Base.tensors, np.int64)
        bases[Base.scratch] = image.junk(abi.SCRATCH_BYTES)
        bases[Base.zeros] = image.add(np.zeros(abi.ZERO_BYTES, np.uint8))
        bases[Base.arena] = image.junk(size(segment.arena_bytes))
        pool, seat = np.zeros(threads.POOL_BYTES // 8, np.int64), threads.SEATS + threads.LINE
        pool[seat + threads.NUMBER] = 1
        pool[seat + threads.SCRATCH] = image.junk(abi.SCRATCH_BYTES)
        numbers = {}

        def locate(routine):
            return numbers.setdefault(routine, len(numbers) + 1)

        sizes = kv_cache.when_copied(plan.caches, sizes)
        entries = Entries(plan, 2, places, locate, sizes).for_sizes(sizes)
        tables = [image.add(x) for x in (entries, bases, pool)]
        head = [locate(plan.runner), locate(plan.worker), len(plan.steps), *tables]
        image.data[: 8 * _HEAD_WORDS] = np.int64([*head, tables[-1] + 8 * seat]).tobytes()
        cpu = "neoverse-n1" if plan.target.has("dotprod") else "cortex-a53"
        cpu = "max" if plan.target.has("i8mm") else cpu
        after = self._emulate(image.data, numbers, cpu)
        if np.frombuffer(after, np.int64, 1, tables[1] - _ORIGIN + 8 * Base.fault):
            raise ExecutionError("a kernel reported a fault")
        return [
            np.ndarray(shape, value.dtype.numpy, after, addresses[value] - _ORIGIN).copy()
            for value, shape in shapes.items()
        ]

    def _emulate(self, memory, routines, cpu):
        path = self.folder / "image"
        path.write_bytes(memory)
        _execute(*_QEMU, "-cpu", cpu, self.driver, path, *map(self.library, routines))
        return path.read_bytes()


class _Image:
    def __init__(self):
        self.data = bytearray(8 * _HEAD_WORDS)

    def add(self, array):
        self.data += bytes(-len(self.data) % 256)
        address = _ORIGIN + len(self.data)
        self.data += array.tobytes()
        return address

    def junk(self, size):
        """As floats it is NaN, so reading what was never written shows."""
        return self.add(np.full(size, 0xFF, np.uint8))


class EmulatedDevice(CpuDevice):
    """The host prepares the weights, as it does for `planish compile --target`."""

    def __init__(self, emulator, target):
        super().__init__(2, target)
        self.emulator = emulator

    def load(self, segment, code, weights):
        if segment.prepares:
            return super().load(segment, code, weights)
        return lambda tensors, sizes: self.emulator.run(segment, code, weights | tensors, sizes)
