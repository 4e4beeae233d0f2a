"""What the runtime needs of a device: memory, and a way to run each segment's code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from planish.executable.executable import Executable
from planish.ir.control import Loop
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.ir.graph import Segment
from planish.runtime.binding import Binder

Tensors = Mapping[Value, Any]
"""On any device, a tensor may be a C-contiguous NumPy array."""
Sizes = Mapping[Symbol, int]


class Runner(Protocol):
    """Runs a segment, from any number of threads."""

    def __call__(self, tensors: Tensors, sizes: Sizes, /) -> Sequence[Any]:
        """Take the tensors and sizes so far; return new tensors for the segment's results."""

    def time_nodes(self, tensors: Tensors, sizes: Sizes, /) -> Sequence[float]:
        """Return the seconds that each of the segment's nodes takes in such a call."""


@runtime_checkable
class DirectRunner(Protocol):
    """A runner that can settle beforehand all that sizes decide."""

    def for_sizes(self, sizes: Sizes) -> Callable[[Sequence[Any]], list[Any]]:
        """Return a function from the segment's inputs, less its weights, to its results."""


@runtime_checkable
class AutotunedRunner(Protocol):
    """A runner that has several ways to run a kernel."""

    def choices(self, sizes: Sizes, /) -> Sequence[str]:
        """Name the way in which each node ran in the last call, which had these sizes."""


@runtime_checkable
class LoopingRunner(Protocol):
    """A runner that can go through a loop whose whole body is its segment."""

    def looped(self, loop: Loop, tensors: Tensors, sizes: Sizes) -> list[Any] | None:
        """Return the results of a loop of at least one trip, or None if it must be stepped."""


class InPlaceRunner(Protocol):
    """The runner of a segment that has state."""

    def in_place(self, sizes: Sizes, buffers: Tensors, /) -> Callable[[Tensors], Sequence[Any]]:
        """Take those of a `state.Placement`. Return a function of the other tensors."""


class Memory(Protocol):
    """What placing a call's state needs to know of a device's tensors."""

    def holds(self, x: Any, /) -> bool:
        """Tell whether it is a tensor on the device."""

    def span(self, x: Any, /) -> tuple[int, int] | None:
        """Return the address and the bytes of a dense tensor on the device, or else None."""

    def is_writable(self, x: Any, /) -> bool: ...

    def dense(self, x: Any, /) -> Any:
        """Return an input as kernels can read it, which may take a copy."""

    def copy(self, x: Any, /) -> Any:
        """Return a dense copy on the device."""

    def reserve(self, count: int, /) -> Any:
        """Return a block of so many zero bytes. It takes attributes, and lives as its views do."""

    def block_of(self, x: Any, /) -> Any:
        """Return the block that a tensor lies in, or None."""

    def viewed(self, block: Any, dtype: Any, shape: Sequence[int], /) -> Any: ...


class Device(Protocol):
    name: str
    memory: Memory
    target: Any
    """What code must be made for to run on it."""
    multiplies_narrow: bool
    """Whether 16-bit activations make a matmul faster. If so, its runners report overflows."""

    def load(self, segment: Segment, code: Any, weights: Tensors, /) -> Runner:
        """Fix the inputs that are among `weights`, which are on the device and never move."""

    def binder(self, executable: Executable) -> Binder:
        """Return what binds the executable's sizes to a call's shapes, and checks its guards."""

    def export(self, code: Any, /) -> Any:
        """Return code as plain data, of the kinds that `saved.objects` stores."""

    def restore(self, segment: Segment, exported: Any, /) -> Any:
        """Return saved code, or None if it cannot run here."""

    def restore_weight(self, array: Array) -> Any:
        """Return an array of a mapped file as a tensor on the device, in place if it can be."""

    def memory_bytes(self) -> int:
        """Return how much memory this process may use on it."""

    def upload(self, array: Array) -> Any:
        """Return a copy on the device."""

    def download(self, tensor: Any) -> Array:
        """Return a tensor as a NumPy array, which may share its memory."""

    def copy(self, tensor: Any) -> Any: ...

    def takes(self, x: Any, dtype: np.dtype[Any] | None, /, *, keep_strides: bool) -> bool:
        """Tell quickly whether it is a tensor of this type that `adopt` would return as it is."""

    def adopt(self, foreign: Any, *, keep_strides: bool = False) -> tuple[Any, np.dtype[Any]]:
        """Return another library's tensor (DLPack) as one that a runner takes, and its type."""
