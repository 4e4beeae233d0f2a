"""Decides whether a change in speed is real.

A change counts if what is left of it, once the noise is taken off, is still past the threshold. And
since other work on a machine only ever adds time, the fastest rounds must show half of it.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planish.tools.speed.records import Record

_STANDARD_ERRORS = 2.5
_DEVIATIONS_PER_MAD = 1.4826
_MEDIAN_INEFFICIENCY = 1.2533
"""The standard error of a median, over that of a mean."""


class Verdict(enum.StrEnum):
    same = "no change"
    faster = "faster"
    slower = "SLOWER"
    unclear = "too noisy to tell"
    wrong = "WRONG"
    new = "new"


@dataclass(frozen=True)
class Change:
    new: Record
    old: Record | None
    verdict: Verdict
    ratio: float = 1
    noise: float = 0
    """As a fraction of the time."""

    @property
    def is_regression(self) -> bool:
        return self.verdict in (Verdict.slower, Verdict.wrong)


def changes(new: Sequence[Record], old: Sequence[Record], threshold: float) -> list[Change]:
    """Judge each of planish's records. `threshold` is a fraction."""
    before = {(r.case, r.engine): r for r in old if r.round_medians_ms}
    pairs = [(r, before.get((r.case, r.engine))) for r in new if r.round_medians_ms]

    def drift(record: Record) -> float:
        """A peer that has not changed shows how much the machine has."""
        shifts = [
            _shift(peer, earlier)
            for peer, earlier in pairs
            if peer.case == record.case and peer is not record and earlier is not None
            if (peer.version, peer.threads) == (earlier.version, earlier.threads)
        ]
        return min(shifts, key=abs, default=0.0)

    return [
        Change(record, None, Verdict.new)
        if earlier is None
        else _judged(record, earlier, drift(record), math.log1p(threshold))
        for record, earlier in pairs
        if record.engine == "planish"
    ]


def _judged(new: Record, old: Record, drift: float, threshold: float) -> Change:
    """All in logarithms, where twice as slow and twice as fast are equally far."""
    shift = _shift(new, old)
    direction = math.copysign(1, shift)
    noise = _STANDARD_ERRORS * math.hypot(_standard_error(new), _standard_error(old))
    noise += max(drift * direction, 0)
    best = math.log(min(new.round_medians_ms) / min(old.round_medians_ms))
    if new.accuracy and not new.accuracy.matches and (not old.accuracy or old.accuracy.matches):
        verdict = Verdict.wrong
    elif abs(shift) - noise > threshold and best * direction > max(threshold, abs(shift) / 2):
        verdict = Verdict.slower if shift > 0 else Verdict.faster
    else:
        verdict = Verdict.unclear if abs(shift) > threshold else Verdict.same
    return Change(new, old, verdict, math.exp(shift), math.expm1(noise))


def typical_ms(record: Record) -> float:
    return float(np.median(record.round_medians_ms))


def _shift(new: Record, old: Record) -> float:
    return math.log(typical_ms(new) / typical_ms(old))


def _standard_error(record: Record) -> float:
    logs = np.log(record.round_medians_ms)
    deviation = _DEVIATIONS_PER_MAD * float(np.median(np.abs(logs - np.median(logs))))
    return _MEDIAN_INEFFICIENCY * deviation / math.sqrt(len(logs))
