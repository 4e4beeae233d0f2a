"""Compares every output of two engines."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from planish.data.values import describe, tensors_in, widened
from planish.ir.dtypes import Array
from planish.tools.accuracy.tolerances import Tolerance

_MOST_POSITIONS = 3


@dataclass(frozen=True)
class Errors:
    """Over the elements that are finite on both sides."""

    absolute: float
    relative: float
    """Where the reference is not zero."""
    rms: float
    cosine: float
    scaled: float
    """The largest error over the reference's largest magnitude."""


@dataclass(frozen=True)
class Comparison:
    """The comparison of one tensor, which is `output` or is in it."""

    output: str
    name: str
    type: str
    faults: tuple[str, ...]
    errors: Errors | None = None
    nans: tuple[int, int] = (0, 0)
    """Ours, then the reference's."""
    infinities: tuple[int, int] = (0, 0)
    allowed: str = "exact"

    @property
    def is_finite(self) -> bool:
        return not any(self.nans + self.infinities)


def compare(
    ours: Mapping[str, Any], reference: Mapping[str, Any], tolerances: Mapping[str, Tolerance]
) -> list[Comparison]:
    """Compare the outputs that `tolerances` names."""
    comparisons = []
    for output, tolerance in tolerances.items():
        got, want = (dict(tensors_in({output: side.get(output)})) for side in (ours, reference))
        if got.keys() != want.keys():
            fault = f"it holds {list(got)[:8]}, but the reference's holds {list(want)[:8]}"
            comparisons.append(Comparison(output, output, "", (fault,)))
        else:
            comparisons += [_tensors(output, key, got[key], want[key], tolerance) for key in got]
    return comparisons


def mismatched(comparisons: list[Comparison]) -> list[str]:
    return list({each.output: None for each in comparisons if each.faults})


def _tensors(output: str, name: str, got: Array, want: Array, tolerance: Tolerance) -> Comparison:
    kind = describe(got.dtype, got.shape)
    is_text = [array.dtype.kind in "OUST" for array in (got, want)]
    # Only the float64 reference has reason to answer in another type.
    same_type = got.dtype == want.dtype or all(is_text)
    is_widened = want.dtype == np.float64 and widened(got).dtype.kind == "f"
    if got.shape != want.shape or not (same_type or is_widened):
        fault = f"it is {kind}, but the reference's is {describe(want.dtype, want.shape)}"
        return Comparison(output, name, kind, (fault,))
    if all(is_text):
        return Comparison(
            output, name, kind, tuple(_differences(got != want, got, want, got != want))
        )
    got, want = widened(got), widened(want)
    ours, theirs = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    with np.errstate(all="ignore"):
        distance = np.where(finite, _distance(got, want), 0)
        rtol, atol = tolerance.bounds(theirs)
        excess = np.where(finite, distance - (atol + rtol * np.abs(theirs)), 0)
        errors = _errors(ours[finite], theirs[finite], distance[finite])
    faults = [
        *_differences(excess > 0, got, want, excess),
        *_positions("NaN", np.isnan(ours), np.isnan(theirs)),
        *_positions("+Inf", np.isposinf(ours), np.isposinf(theirs)),
        *_positions("-Inf", np.isneginf(ours), np.isneginf(theirs)),
    ]
    nans, infinities = ((int(f(ours).sum()), int(f(theirs).sum())) for f in (np.isnan, np.isinf))
    allowed = f"rtol {rtol:.2g}, atol {atol:.2g}" if rtol or atol else "exact"
    if rtol and tolerance.rtol is None:
        allowed += f" ({tolerance.arithmetic})"
    return Comparison(output, name, kind, tuple(faults), errors, nans, infinities, allowed)


def _distance(a: Array, b: Array) -> Any:
    """Integers are subtracted before they are rounded, or 2**60 would equal 2**60 + 1."""
    if a.dtype.kind == "f":
        return np.abs(a.astype(np.float64) - b)
    high, low = (np.asarray(f(a, b)).astype(np.uint64) for f in (np.maximum, np.minimum))
    return (high - low).astype(np.float64)


def _errors(ours: Array, theirs: Array, distance: Array) -> Errors:
    worst = float(distance.max(initial=0))
    relative = distance[theirs != 0] / np.abs(theirs[theirs != 0])
    # Each is scaled first, so that no square overflows.
    peaks = [float(np.abs(side).max(initial=0)) for side in (ours, theirs)]
    a, b = ours / (peaks[0] or 1), theirs / (peaks[1] or 1)
    cosine = (
        (a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum()) if all(peaks) else not any(peaks)
    )
    rms = worst * np.sqrt(np.mean((distance / worst) ** 2)) if worst else 0
    scaled = worst / (peaks[1] or 1)
    return Errors(worst, float(relative.max(initial=0)), float(rms), float(cosine), scaled)


def _differences(wrong: Any, got: Array, want: Array, badness: Any) -> Iterator[str]:
    if count := np.count_nonzero(wrong):
        at = [int(i) for i in np.unravel_index(np.argmax(badness), got.shape)]
        yield (
            f"{count} of {got.size} values differ; the worst, at {at}, "
            f"is {got[*at]!s} where the reference has {want[*at]!s}"
        )


def _positions(what: str, ours: Array, theirs: Array) -> Iterator[str]:
    for side, alone in (("planish", ours & ~theirs), ("the reference", theirs & ~ours)):
        if count := int(alone.sum()):
            places = ", ".join(map(str, np.argwhere(alone)[:_MOST_POSITIONS].tolist()))
            more = f" and {count - _MOST_POSITIONS} more" * (count > _MOST_POSITIONS)
            yield f"only {side} has {what} at {places}{more}"
