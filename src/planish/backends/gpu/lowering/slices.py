"""Kernels that differ only in which slice of a tensor they read are compiled once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from planish.backends.kernel import Launch, offset_of
from planish.executable.gpu.candidates import ALIGNMENT
from planish.ir import dims, expr
from planish.ir.expr import Load, Value
from planish.ir.terms import Term, Visit, rewrite


@dataclass(frozen=True)
class SlicedLaunch(Launch):
    starts: tuple[int, ...]
    """The element of each value at which the kernel's buffer begins."""
    arguments: Mapping[dims.Symbol, int]
    """The bits of each of the kernel's `Argument`s."""


def sliced(launch: Launch) -> SlicedLaunch:
    """Move the constant part of a buffer's offsets out of the code, and into its address."""
    kernel = launch.kernel
    loads = expr.loads_in(kernel.target, kernel.body)

    def start(buffer: Value, value: Value) -> int:
        offsets = (offset_of(load) for load in loads if load.value is buffer)
        least = min((dict(dims.terms_of(offset)).get((), 0) for offset in offsets), default=0)
        is_inside = buffer is not kernel.target.value and dims.within(least, value.size)
        return least - least % (ALIGNMENT // value.dtype.itemsize) if is_inside else 0

    starts = dict(zip(kernel.buffers, map(start, kernel.buffers, launch.values), strict=True))

    def shifted(term: Term, visit: Visit) -> Any:
        if isinstance(term, Load):
            return Load(
                term.value, (visit(offset_of(term)) - starts[term.value],), visit(term.mask)
            )
        return None if term.reads_memory else term

    if any(starts.values()):
        target, body = (rewrite(term, shifted) for term in (kernel.target, kernel.body))
        assert isinstance(target, Load)
        kernel = replace(kernel, target=target, body=body)
    return SlicedLaunch(kernel, launch.values, launch.node, tuple(starts.values()), {})
