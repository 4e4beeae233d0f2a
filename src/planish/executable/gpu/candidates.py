"""Candidates: the ways to run one kernel, among which the autotuner picks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from planish.ir.dims import Dim, Symbol
from planish.ir.dtypes import DType

Sizes = Mapping[Symbol, int]

SPLITS = Symbol("splits", False)
"""Among how many programs a candidate shares each sum (split-K)."""
LENGTH = Symbol("length", False)
"""How many elements a kernel's output has."""
AHEAD = Symbol("ahead", False)
"""How many bytes of a later kernel's weights to bring into the cache."""


@dataclass(frozen=True)
class Matrix:
    """Rows in one of a kernel's buffers, to be fetched or stored a `block` at a time."""

    slot: int
    dtype: DType
    start: int
    rows: Dim
    columns: int
    stride: int
    block: tuple[int, int] = (1, 1)


@dataclass(frozen=True)
class Source:
    """All that Triton needs to compile a function named `kernel`."""

    text: str
    pointers: tuple[DType, ...]
    """The kernel's buffers, and then `scratch`, `ahead` and `fault`."""
    sizes: tuple[DType, ...]
    blocks: tuple[tuple[DType, tuple[int, int]], ...]
    """Of each `Matrix`."""
    warps: int
    stages: int
    alone: bool = False
    """Whether a program claims over half of the shared memory, so that two never share it."""


@dataclass(frozen=True)
class Routine:
    """A function, and how to launch it."""

    source: Source
    programs: Dim
    sizes: tuple[Dim, ...]
    matrices: tuple[Matrix, ...]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to run a kernel."""

    routines: tuple[Routine, ...]
    cost: Dim = 0
    """An estimate, to be compared only with those of the kernel's other candidates."""
    scratch_bytes: Dim = 0
    splits: int = 1
