"""Measures the error of a quantised model against the original, and the latency of each."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from planish.data.values import tensors_in, widened
from planish.executable.signature import Feeds
from planish.ir.dtypes import Array
from planish.jit.program import Program
from planish.system.timing import rounds_for, seconds_of, take_turns

_SECONDS_OF_TIMING = 1.0
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 50
_LOGITS_AT_ONCE = 1 << 20


class ErrorLimits(NamedTuple):
    error: float
    """Half of it is the share of labels that may change."""
    divergence: float
    on_noise: float = 1
    """By this the divergence may be greater on made-up inputs."""

    def for_made_up_inputs(self) -> ErrorLimits:
        return self._replace(divergence=self.divergence * self.on_noise)


class Distance:
    """Accumulates each output's error over any number of runs. The worst speaks for the model.

    Logits can be close as vectors and yet give other predictions, for most of their norm may be an
    offset that softmax ignores. So the square roots of their probabilities are compared as well.
    """

    def __init__(self, vocabularies: Collection[int] = ()) -> None:
        self._vocabularies = vocabularies
        self._sums: dict[tuple[str, str], Array] = {}
        """Of the squared error, the reference's squares, ours, and their products."""
        self._divergences: dict[str, Array] = {}
        """The sum over rows, and the count of rows."""
        self.spoiled: set[str] = set()
        """The outputs with NaN or infinity where the reference has none."""
        self.reshaped: set[str] = set()
        """The outputs whose shape has changed."""

    def add(self, ours: Mapping[str, Any], reference: Mapping[str, Any]) -> None:
        for output, value in reference.items():
            got, want = (dict(tensors_in({output: x})) for x in (ours[output], value))
            for name in want.keys() | got.keys():
                if name in got and name in want and got[name].shape == want[name].shape:
                    self._compare(output, widened(got[name]), widened(want[name]))
                else:
                    self.reshaped.add(output)

    def _compare(self, output: str, got: Array, want: Array) -> None:
        if want.dtype.kind != "f":  # Labels and indices are right or wrong.
            wrong = np.count_nonzero(got != want)
            sums = [wrong, want.size, want.size, want.size - wrong]
            _accumulate(self._sums, (output, "labels"), sums)
            return
        finite = np.isfinite(want)
        if (finite & ~np.isfinite(got)).any():
            self.spoiled.add(output)
            return
        a, b = (got, want) if finite.all() else (got[finite], want[finite])
        _accumulate(self._sums, (output, "values"), _sums(a, b))
        width = want.shape[-1] if want.ndim and want.size else 0
        if width > 1 and ("logit" in output.lower() or width in self._vocabularies):
            for ours, theirs in _log_probabilities(got, want):
                roots = np.exp(ours / 2), np.exp(theirs / 2)
                _accumulate(self._sums, (output, "probabilities"), _sums(*roots))
                divergence = (roots[1] ** 2 * (theirs - ours)).sum()
                _accumulate(self._divergences, output, [divergence, len(theirs)])

    def _errors(self) -> dict[tuple[str, str], float]:
        return {
            key: math.sqrt(wrong / (whole or ours or 1))
            for key, (wrong, whole, ours, _) in self._sums.items()
        }

    @property
    def error(self) -> float:
        """The norm of the difference over the norm of the reference."""
        is_comparable = not (self.spoiled or self.reshaped)
        return max(self._errors().values(), default=0) if is_comparable else math.inf

    @property
    def cosine(self) -> float:
        each = (ab / math.sqrt(a * b) if a and b else a == b for _, a, b, ab in self._sums.values())
        return 0 if self.spoiled or self.reshaped else float(min(each, default=1))

    @property
    def divergence(self) -> float | None:
        """The mean KL divergence of a row of logits, in nats."""
        means = (max(total / rows, 0) for total, rows in self._divergences.values() if rows)
        return max(map(float, means), default=None)

    def excesses(self, limits: ErrorLimits, chance: Distance) -> Iterator[str]:
        """Say how each output passes the limits, and twice what chance alone changes in it."""
        noise = chance._errors()
        if chance.reshaped:
            return
        for output, (total, rows) in self._divergences.items():
            if total > rows * (limits.divergence + 2 * (chance.divergence or 0)):
                yield (
                    f"the distributions that the logits {output!r} give have a KL divergence of "
                    f"{total / rows:.3g}, and the limit is {limits.divergence:g}"
                )
        for (output, kind), error in self._errors().items():
            excess = error - 2 * noise.get((output, kind), 0)
            if kind == "labels" and excess > math.sqrt(limits.error / 2):
                yield f"{error**2:.0%} of the output {output!r} changes"
            elif kind == "values" and excess > limits.error:
                yield (
                    f"the output {output!r} has a relative error of {error:.3g}, "
                    f"and the limit is {limits.error:g}"
                )


def _accumulate(totals: dict[Any, Array], key: object, terms: Sequence[Any]) -> None:
    totals[key] = totals.get(key, 0) + np.array(terms, np.float64)


def _sums(ours: Array, reference: Array) -> list[float]:
    a, b = (x.astype(np.float64, copy=False).ravel() for x in (ours, reference))
    return [np.einsum("i,i", x, y) for x, y in ((a - b, a - b), (b, b), (a, a), (a, b))]


def _log_probabilities(ours: Array, reference: Array) -> Iterator[tuple[Array, Array]]:
    """Yield a few rows at a time. A logit that is not finite in the reference is left out."""
    a, b = (x.reshape(-1, x.shape[-1]) for x in (ours, reference))
    step = max(1, _LOGITS_AT_ONCE // b.shape[1])
    for start in range(0, len(b), step):
        finite = np.isfinite(b[start : start + step])
        pair = np.where(finite, np.array([x[start : start + step] for x in (a, b)], float), -1e300)
        pair -= pair.max(-1, keepdims=True)
        pair -= np.log(np.exp(pair).sum(-1, keepdims=True))
        yield pair[0], pair[1]


def distance(
    ours: Program, reference: Program, samples: Sequence[Feeds], vocabularies: Collection[int] = ()
) -> Distance:
    found = Distance(vocabularies)
    for feeds in samples:
        found.add(ours.run(feeds), reference.run(feeds))
    return found


def latencies(programs: Sequence[Program], feeds: Feeds) -> list[float]:
    """Medians, in seconds."""
    rounds = rounds_for(_SECONDS_OF_TIMING, _FEWEST_ROUNDS, _MOST_ROUNDS)
    times = take_turns(dict(enumerate(programs)), lambda each: seconds_of(each.run, feeds), rounds)
    return [statistics.median(own) for own in times.values()]
