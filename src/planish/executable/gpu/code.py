"""A segment compiled for a GPU: its launches, their candidates, and the machine code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from planish.executable.gpu.candidates import Candidate, TritonSource
from planish.executable.gpu.target import Target
from planish.ir.dims import Dim, Symbol
from planish.ir.expr import Value


@dataclass(frozen=True, eq=False)
class GpuKernel:
    """At any sizes, the guards of at least one candidate hold."""

    key: str
    """A digest of the candidates, under which the autotuner keeps its winners."""
    candidates: tuple[Candidate, ...]
    symbols: tuple[Symbol, ...]
    extents: tuple[Dim, ...]
    """Of its loops. If one is empty, nothing is launched."""
    can_fail: bool
    """Whether it may report a fault."""
    is_dense: bool
    """Whether it reads all of its weights, which are then worth prefetching."""
    is_repeatable: bool
    """Whether it can be run again with the launches around it. An update in place cannot."""


@dataclass(frozen=True, eq=False)
class GpuLaunch:
    kernel: GpuKernel
    values: tuple[Value, ...]
    """What each of the kernel's buffers is. The first is the output."""
    starts: tuple[int, ...]
    """The element of each value at which its buffer begins."""
    arguments: Mapping[Symbol, int]
    """The bits of the constants that are passed in, so that launches can share a kernel."""
    node: int
    """Which of the segment's nodes it computes."""
    origins: tuple[str, ...]


@dataclass(frozen=True)
class Transfers:
    """The kernels that copy a call's inputs into a CUDA graph's memory, and its results out."""

    STEP_BYTES: ClassVar[int] = 8192
    """What a program copies at a time."""
    receive: TritonSource
    copy: TritonSource


@dataclass(frozen=True, eq=False)
class GpuCode:
    target: Target
    triton: str
    """The release that made the images. No other can load them."""
    launches: tuple[GpuLaunch, ...]
    transfers: Transfers
    images: Mapping[TritonSource, bytes]
    """Triton's metadata, which is JSON, then a zero and the machine code. Segments share it."""
    lengths: tuple[Symbol, ...]
    """The sizes that kernels read on the device, for they may grow with a cache."""
    winners: dict[str, int] = field(default_factory=dict)
    """The candidates that autotuning has picked so far. The runtime adds to it."""

    def listing(self) -> Sequence[str]:
        """Name each kernel's candidates, and give the source of the first."""
        texts = [""] * (self.launches[-1].node + 1)
        for launch in self.launches:
            candidates = launch.kernel.candidates
            names = dict.fromkeys(candidate.name for candidate in candidates)
            sources = dict.fromkeys(routine.source.text for routine in candidates[0].routines)
            texts[launch.node] += "\n".join([f"# candidates: {'; '.join(names)}", *sources])
        return texts
