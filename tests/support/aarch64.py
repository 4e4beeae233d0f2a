"""A device whose code is cross-compiled for AArch64, and run on two threads under qemu-user."""

import math
import os
import platform
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from planish.errors import ExecutionError
from planish.executable.cpu import abi
from planish.executable.cpu.abi import Base
from planish.ir import dims
from planish.runtime.cpu.device import CpuDevice
from planish.runtime.cpu.table import header, launch_table
from planish.runtime.state import when_copied

PREFIX = "aarch64-linux-gnu-"
_ORIGIN = 0x20_0000_0000
_HEAD_WORDS = 7
_QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        # CI installs them only there.
        is_equipped = (platform.system(), platform.machine()) == ("Linux", "x86_64")
        stop = pytest.fail if is_equipped and os.environ.get("CI") == "true" else pytest.skip
        stop(f"needs {', '.join(missing)} (Debian: qemu-user, gcc-aarch64-linux-gnu)")


def _execute(*command):
    subprocess.run(command, check=True, timeout=120)


class Emulator:
    def __init__(self, folder):
        require("qemu-aarch64", f"{PREFIX}gcc")
        self.folder, self.driver = folder, folder / "driver"
        macros = {"ORIGIN": _ORIGIN, "SEMAPHORE": abi.SEMAPHORE}
        defined = [f"-D{name}={value}" for name, value in macros.items()]
        source = Path(__file__).with_name("aarch64_driver.c")
        libraries = ["-pthread", "-Wl,--no-as-needed", "-lm"]
        _execute(f"{PREFIX}gcc", *defined, source, "-o", self.driver, *libraries)

    def run(self, segment, code, tensors, sizes):
        """Take the place of a segment's runner."""
        memory, sizes = _Memory(), when_copied(segment.states, sizes)
        size = partial(dims.evaluate, sizes=sizes)
        image, worker = memory.load(code.image), memory.load(code.worker)
        shapes = {value: [*map(size, value.shape)] for value in segment.results}
        addresses = {value: memory.add(np.asarray(tensors[value])) for value in segment.inputs}
        addresses |= {v: memory.junk(math.prod(s) * v.dtype.itemsize) for v, s in shapes.items()}
        bases = np.zeros(Base.tensors, np.int64)
        bases[Base.scratch] = memory.junk(abi.SCRATCH_BYTES)
        bases[Base.zeros] = memory.add(np.zeros(abi.ZERO_BYTES, np.uint8))
        bases[Base.arena] = memory.junk(size(segment.arena_bytes))
        frame = memory.add(np.int64([2, *map(size, code.symbols), *bases]))
        pool, seat = np.zeros(abi.POOL_BYTES // 8, np.int64), abi.SEATS + abi.LINE
        pool[seat + abi.NUMBER] = 1
        pool[seat + abi.SCRATCH] = memory.junk(abi.SCRATCH_BYTES)
        pool, table = memory.add(pool), launch_table(code, image, [], addresses)
        words = table.shape[1]
        head = memory.add(np.int64(header(code, image, pool, memory.add(table), words, 0)))
        values = memory.junk(8 * (code.value_count + words))
        imports = memory.add(np.int64([*memory.imports, 0]))
        start = [image + code.run, worker, head, frame, values, pool + 8 * seat, imports]
        memory.data[: 8 * _HEAD_WORDS] = np.int64(start).tobytes()
        after = self._emulate(memory.data, code.image.target)
        if np.frombuffer(after, np.int64, 1, frame - _ORIGIN + 8 * (1 + len(code.symbols))):
            raise ExecutionError("a kernel reported a fault")
        return [
            np.ndarray(shape, value.dtype.numpy, after, addresses[value] - _ORIGIN).copy()
            for value, shape in shapes.items()
        ]

    def _emulate(self, memory, target):
        path, cpu = self.folder / "image", "neoverse-n1" if target.has("dotprod") else "cortex-a53"
        cpu = "max" if target.has("i8mm") else cpu
        path.write_bytes(memory)
        _execute(*_QEMU, "-cpu", cpu, self.driver, path)
        return path.read_bytes()


class _Memory:
    def __init__(self):
        self.data, self.imports = bytearray(8 * _HEAD_WORDS), []

    def load(self, image):
        """Code gets pages of its own, or qemu would translate it again after every store."""
        self.data += bytes(-len(self.data) % 4096)
        address = self.add(np.frombuffer(image.content + bytes(4096), np.uint8))
        for name, offset in image.imports:
            self.imports += [self.add(np.frombuffer(f"{name}\0".encode(), "B")), address + offset]
        return address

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
