"""A compiled segment as plain data, which a saved file can hold. Routines are object code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from planish.backends.cpu.target import Target
from planish.backends.cpu.work import Work
from planish.ir.dims import Dim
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


class Plan(NamedTuple):
    target: Target
    steps: Sequence[Step]
    runner: bytes
    worker: bytes
