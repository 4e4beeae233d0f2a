"""Times a kernel's candidates as they would run in the model: after its neighbours, from memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from planish.executable.gpu.candidates import Candidate
from planish.runtime.gpu.hardware import Hardware, Step

_LONG_SECONDS = 1e-4
"""Beside this, neither the overlap of launches nor the gap between two replays matters."""
_AHEAD = -2
_ALIGNMENT = 256


@dataclass(frozen=True)
class Choice:
    """A candidate whose sizes are known, and whose modules are loaded."""

    candidate: Candidate | None = None
    """None for a kernel that has no elements."""
    steps: tuple[Step, ...] = ()
    scratch_bytes: int = 0


@dataclass(frozen=True, slots=True)
class BoundLaunch:
    """A launch that is ready to be made. It returns its output."""

    choice: Choice
    tensors: Sequence[Any]
    """The kernel's buffers, and then `scratch`, `ahead` and `fault`."""

    def __call__(self) -> Any:
        current = [*self.tensors]
        for step in self.choice.steps:
            step(current)
        return current[0]

    def having(self, slot: int, tensor: Any) -> BoundLaunch:
        tensors = [*self.tensors]
        tensors[slot] = tensor
        return BoundLaunch(self.choice, tensors)


@dataclass(frozen=True)
class TuningTrial:
    """A kernel's place in a real call."""

    bound: Callable[[Collection[Choice]], list[BoundLaunch]]
    """Returns launches on the call's tensors. They share their scratch."""
    earlier: Sequence[BoundLaunch]
    """The launches just before it, with which a short kernel overlaps."""
    matrix: int | None
    """Which buffer is its matrix of weights, if any other numbers can stand in for them."""
    matrices: Sequence[Any]
    """All the model's."""

    def seconds(self, choices: Collection[Choice], hardware: Hardware) -> list[float]:
        launches = self.bound(choices)
        whole, alone = hardware.seconds([[*self.earlier, launches[0]], launches[:1]])
        trial = self if whole < _LONG_SECONDS else replace(self, earlier=())
        repeats = 8 if alone < _LONG_SECONDS else 2
        own = None if self.matrix is None else launches[0].tensors[self.matrix]
        others = cycle([None] if own is None else _pieces_like(own, self.matrices))
        series = [
            [x for _ in range(repeats) for x in trial._on(launch, next(others))]
            for launch in launches
        ]
        return [time / repeats for time in hardware.seconds(series)]

    def _on(self, launch: BoundLaunch, weights: Any) -> list[BoundLaunch]:
        """Weights that were read again and again would be in the L2 cache, as a model's are not."""
        if self.matrix is None:
            return [*self.earlier, launch]
        ahead = (x.having(_AHEAD, weights) for x in self.earlier[-1:])
        return [*self.earlier[:-1], *ahead, launch.having(self.matrix, weights)]


def _pieces_like(own: Any, matrices: Iterable[Any]) -> Iterator[Any]:
    count = own.numel()
    yield own
    for x in (x.view(-1) for x in matrices if x.dtype == own.dtype):
        for start in range(0, len(x) - count + 1, count + -count % _ALIGNMENT):
            yield x[start : start + count]
