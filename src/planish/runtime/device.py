"""What the runtime needs of a back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from planish.ir.control import Loop
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.ir.graph import Graph, Segment
from planish.numerics.precision import Precision


class Runner(Protocol):
    """Runs a segment, from any number of threads.

    A tensor may be a C-contiguous NumPy array on any device.
    """

    def __call__(
        self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int], /
    ) -> Sequence[Any]:
        """Take the tensors and sizes so far; return new tensors for the segment's results."""

    def time_nodes(
        self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int], /
    ) -> Sequence[float]:
        """Return the seconds that each of the segment's nodes takes in such a call."""


@runtime_checkable
class DirectRunner(Protocol):
    """A runner that can settle beforehand all that sizes decide."""

    def for_sizes(self, sizes: Mapping[Symbol, int]) -> Callable[[Sequence[Array]], list[Array]]:
        """Return a function from the segment's inputs, less its weights, to its results."""


@runtime_checkable
class LoopingRunner(Protocol):
    """A runner that can go through a loop whose whole body is its segment."""

    def looped(
        self, loop: Loop, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int]
    ) -> list[Any] | None:
        """Return the results of a loop of at least one trip, or None if it must be stepped."""


class Code(Protocol):
    """A compiled segment. It holds no weights."""

    def bind(self, weights: Mapping[Value, Any]) -> Runner:
        """Fix the inputs that are among `weights`, which are on the device and never move."""

    def listing(self) -> Sequence[str]:
        """Return the generated source of each of the segment's nodes."""


class Device(Protocol):
    name: str
    multiplies_narrow: bool
    """Whether 16-bit activations make a product faster. If so, its runners report overflows."""

    def pipeline(self, precision: Precision | None = None) -> Sequence[Callable[[Graph], Graph]]:
        """Return every pass that compiles a graph for this device, in order."""

    def compile(self, segments: Sequence[Segment]) -> Sequence[Code]: ...

    def upload(self, array: Array) -> Any:
        """Return a copy on the device."""

    def download(self, tensor: Any) -> Array:
        """Return a tensor as a NumPy array, which may share its memory."""

    def copy(self, tensor: Any) -> Any: ...

    def adopt(self, foreign: Any) -> tuple[Any, np.dtype[Any]]:
        """Return another library's tensor (DLPack) as one that a runner takes, and its type."""


@runtime_checkable
class SavingDevice(Protocol):
    """A device whose code can go into a saved file."""

    def export(self, code: Code) -> Any:
        """Return plain data, of the kinds that `saved.objects` stores."""

    def restore(self, segment: Segment, exported: Any, /) -> Code | None:
        """Return None if the code cannot run here."""

    def restore_weight(self, array: Array) -> Any:
        """Return an array of the file as a tensor on the device, in place if it can be."""
