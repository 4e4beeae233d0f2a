"""Gets a program for a file that the user named."""

from __future__ import annotations

from collections.abc import Sequence

import planish
from planish.executable.saved.archive import is_archive
from planish.jit.program import Program


def open_program(
    model: str,
    device: str,
    threads: int | None,
    precision: str | None,
    quantize: str | None,
    outputs: Sequence[str] | None = None,
) -> Program:
    """A saved program runs its own code."""
    if is_archive(model) and outputs is None and precision is None and quantize is None:
        return planish.load(model, device, threads)
    return planish.compile(model, device, None, outputs, precision, threads, quantize)
