"""Binds a call's sizes and checks its guards in generated code."""

from __future__ import annotations

from array import array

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
        self._blank = (0,) * (1 + len(code.symbols))
        self._guard = load(code.image).function(code.entry, 2)

    def __call__(self, shapes: Shapes) -> dict[Symbol, int] | None:
        if [*map(len, shapes)] != self._ranks:
            return None
        words = array("q", sum(shapes, self._blank))  # The results go before the dimensions.
        address, _ = words.buffer_info()
        self._guard(address + 8 * len(self._blank), address)
        if not (status := words.pop(0)):
            return dict(zip(self._symbols, words))  # noqa: B905
        # Python's check says which requirement it is.
        return bind(self._executable, shapes) if status == Status.requirement_failed else None
