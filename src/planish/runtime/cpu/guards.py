"""Binds a call's sizes and checks its guards in generated code."""

from __future__ import annotations

import ctypes
from struct import Struct

from planish.executable.cpu.abi import Status
from planish.executable.cpu.code import GuardCode
from planish.executable.executable import Executable
from planish.ir.dims import Symbol
from planish.runtime.binding import Shapes, bind
from planish.runtime.cpu.loader import load


class NativeBinder:
    def __init__(self, executable: Executable, code: GuardCode) -> None:
        self._executable, self._symbols = executable, code.symbols
        self._ranks = [*map(len, executable.input_shapes)]
        self._dimensions = Struct(f"{sum(self._ranks)}q")
        self._values = ctypes.c_int64 * (1 + len(code.symbols))
        self._guard = load(code.image).function(code.entry, 2)

    def __call__(self, shapes: Shapes) -> dict[Symbol, int] | None:
        if [*map(len, shapes)] != self._ranks:
            return None
        values = self._values()
        self._guard(self._dimensions.pack(*[size for shape in shapes for size in shape]), values)
        status, *sizes = values[:]
        if status == Status.requirement_failed:
            return bind(self._executable, shapes)  # It says which.
        return None if status else dict(zip(self._symbols, sizes, strict=True))
