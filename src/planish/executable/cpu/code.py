"""A compiled segment as plain data, which a saved file can hold. Routines are object code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from planish.executable.cpu.target import Target
from planish.executable.cpu.work import Work
from planish.ir.dims import Dim, Symbol
from planish.ir.expr import Value


class Step(NamedTuple):
    """One launch of a kernel."""

    function: bytes
    helper: bytes | None
    work: Work
    values: tuple[Value, ...]
    sizes: tuple[Dim, ...]
    node: int
    """Its node's place in the segment."""
    origins: tuple[str, ...]


class Caches(NamedTuple):
    """Inputs of one form, each with the result that repeats it but for some rows along `axis`."""

    pairs: tuple[tuple[Value, Value], ...]
    axis: int
    past_room: Symbol
    present_room: Symbol
    """How many rows there is room for, which decides the strides."""
    filled: Symbol
    """How many of the last rows are copied or cleared before the update."""

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return self.past_room, self.present_room, self.filled


class CpuCode(NamedTuple):
    target: Target
    steps: Sequence[Step]
    runner: bytes
    worker: bytes
    caches: Sequence[Caches]
    sources: Sequence[str]
    """The LLVM IR of each node. A saved file has none."""

    def listing(self) -> Sequence[str]:
        return self.sources
