"""A segment compiled for the CPU, as plain data: machine code and a list of launches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from planish.executable.cpu.target import Target
from planish.ir.dims import Symbol
from planish.ir.expr import Value


class Image(NamedTuple):
    """Linked machine code, which runs from the start of any page."""

    target: Target
    content: bytes
    imports: tuple[tuple[str, int], ...]
    """The C library's functions that it calls, and the offset at which each address belongs."""


class EntryValue(NamedTuple):
    """One of the values that the entry function writes."""

    number: int


Word = int | EntryValue


class CpuLaunch(NamedTuple):
    kernel: int
    helper: int | None
    """Offsets in the image."""
    units: Word
    tasks: Word
    buffers: tuple[Value, ...]
    arguments: tuple[Word, ...]
    nodes: tuple[int, ...]
    """The places in the segment of the nodes that it computes: one, unless it interleaves them."""
    origins: tuple[str, ...]


class CpuCode(NamedTuple):
    image: Image
    entry: int
    run: int
    """Offsets in the image."""
    worker: Image
    """What the pool's threads run, from its start. They outlive the program."""
    symbols: tuple[Symbol, ...]
    """The sizes that the entry function takes."""
    value_count: int
    """How many values it writes: a status, the bytes of the arena and of the largest result, the
    results' shapes, and the rest."""
    shapes: tuple[tuple[int, int], ...]
    """For each result, where its shape starts and stops among the values."""
    offsets: Mapping[Value, Word]
    """In the arena."""
    launches: Sequence[CpuLaunch]
    sources: Sequence[str]
    """The LLVM IR of each node. A saved file has none."""

    def listing(self) -> Sequence[str]:
        return self.sources


class GuardCode(NamedTuple):
    """`void guard(dimensions, values)` takes every input's shape; it writes a status and sizes."""

    image: Image
    entry: int
    symbols: tuple[Symbol, ...]
