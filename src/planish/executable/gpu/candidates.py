"""Candidates: the ways to run one kernel, among which the autotuner picks."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from planish.executable.gpu.libraries import LibraryCall
from planish.ir.dims import Dim, Symbol
from planish.ir.dtypes import DType
from planish.system.cache import key_of

ALIGNMENT = 16
"""Kernels assume it of every buffer."""

SPLITS = Symbol("splits", False)
"""Among how many programs a candidate shares each sum (split-K)."""
LENGTH = Symbol("length", False)
"""How many elements a kernel's output has."""
AHEAD = Symbol("ahead", False)
"""How many bytes of a later kernel's weights to prefetch."""
LENGTHS = Symbol("lengths", False)
"""The address on the device of the segment's `GpuCode.lengths`, as int64s."""


@dataclass(frozen=True)
class Matrix:
    """Rows in one of a kernel's buffers, which TMA loads or stores a `block` at a time."""

    slot: int
    dtype: DType
    start: int
    rows: Dim
    columns: int
    stride: int
    block: tuple[int, int] = (1, 1)


@dataclass(frozen=True)
class TritonSource:
    """All that Triton needs to compile a function named `kernel`."""

    text: str
    pointers: tuple[DType, ...]
    """The kernel's buffers, and then `scratch`, `ahead` and `fault`."""
    sizes: tuple[DType, ...]
    blocks: tuple[tuple[DType, tuple[int, int]], ...]
    """Of each `Matrix`."""
    warps: int
    stages: int

    def function(self, modules: Mapping[str, Any]) -> Callable[..., None]:
        """Return the Python function, with its text where Triton looks for it."""
        filename = f"planish_{key_of(self.text)}.py"
        linecache.cache[filename] = len(self.text), None, self.text.splitlines(True), filename
        namespace: dict[str, Any] = {"__name__": "planish_kernel", **modules}
        exec(compile(self.text, filename, "exec"), namespace)
        function: Callable[..., None] = namespace["kernel"]
        return function


@dataclass(frozen=True)
class Routine:
    """A Triton function, and how to launch it."""

    source: TritonSource
    programs: Dim
    """If it depends on a length that is read on the device, more are launched, and end at once."""
    sizes: tuple[Dim, ...]
    matrices: tuple[Matrix, ...]
    alone: bool = False
    """Whether a program claims over half of the shared memory, so that two never share an SM."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to run a kernel."""

    routines: tuple[Routine, ...]
    cost: Dim = 0
    """An estimate, to be compared only with those of the kernel's other candidates."""
    scratch_bytes: Dim = 0
    splits: int = 1
    guards: tuple[Dim, ...] = ()
    """It may run only at sizes that make each of these at least 0."""
    call: LibraryCall | None = None
    """It comes before the routines, which then get scratch as one more buffer. Only autotuning
    picks a candidate with a call, for it has no cost estimate, and the library may refuse it."""
    is_timed: bool = False
    """Whether, if its estimate wins, it is timed against the kernel's other such candidates."""

    @property
    def name(self) -> str:
        if self.call:
            return self.call.name + (" and an epilogue" if self.routines else "")
        first = self.routines[0].source
        split = f", split-K {self.splits}" if self.splits > 1 else ""
        return f"Triton, {first.warps} warps, {first.stages} stages{split}"
