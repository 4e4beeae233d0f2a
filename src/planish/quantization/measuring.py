"""How far a quantised model is from the original, and how long each takes."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planish.data.values import tensors_in, widened
from planish.executable.signature import Feeds
from planish.jit.program import Program
from planish.system.timing import rounds_for, seconds_of, take_turns

_SECONDS_OF_TIMING = 1.0
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 50


class Distance:
    """Sums, for each output, over any number of runs. The worst output speaks for the model."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = {}
        """Of the squared error, the reference's squares, ours, and their products."""
        self.spoiled: set[str] = set()
        """The outputs with NaN or infinity where the reference has none."""

    def add(self, ours: Mapping[str, Any], reference: Mapping[str, Any]) -> None:
        for output, value in reference.items():
            got, want = (dict(tensors_in({output: x})) for x in (ours[output], value))
            for name in want.keys() | got.keys():
                sums = self._compare(output, got.get(name), want.get(name))
                self._sums[output] = self._sums.get(output, 0) + np.array(sums, np.float64)

    def _compare(self, output: str, got: Any, want: Any) -> Sequence[float]:
        if got is None or want is None or got.shape != want.shape:
            return [math.inf, 1, 1, 0]
        if widened(want).dtype.kind != "f":  # Labels and indices are right or wrong.
            wrong = int(np.count_nonzero(got != want))
            return [wrong, want.size, want.size, want.size - wrong]
        a, b = (x.astype(np.float64).ravel() for x in (got, want))
        if not (finite := np.isfinite(b)).all():
            a, b = a[finite], b[finite]
        if not np.isfinite(a).all():
            self.spoiled.add(output)
            return [math.inf, 1, 1, 0]
        return [np.einsum("i,i", x, y) for x, y in ((a - b, a - b), (b, b), (a, a), (a, b))]

    @property
    def error(self) -> float:
        """The norm of the difference over the norm of the reference."""
        ratios = (wrong / (whole or ours or 1) for wrong, whole, ours, _ in self._sums.values())
        return math.sqrt(max(ratios, default=0))

    @property
    def cosine(self) -> float:
        return float(
            min(
                (
                    both / math.sqrt(a * b) if a and b else a == b
                    for _, a, b, both in self._sums.values()
                ),
                default=1,
            )
        )


def distance(ours: Program, reference: Program, samples: Sequence[Feeds]) -> Distance:
    found = Distance()
    for feeds in samples:
        found.add(ours.run(feeds), reference.run(feeds))
    return found


def latencies(programs: Sequence[Program], feeds: Feeds) -> list[float]:
    """Medians, in seconds."""
    rounds = rounds_for(_SECONDS_OF_TIMING, _FEWEST_ROUNDS, _MOST_ROUNDS)
    times = take_turns(dict(enumerate(programs)), lambda each: seconds_of(each.run, feeds), rounds)
    return [statistics.median(own) for own in times.values()]
