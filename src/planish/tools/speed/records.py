"""Holds a benchmark's results, and reads and writes their JSON file."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.system.disk import replacing

_FORMAT = "planish bench 1"


@dataclass(frozen=True)
class Accuracy:
    reference: str
    matches: bool
    error: float | None
    """The largest of any output, over its largest magnitude. None if there is no such number."""

    def __str__(self) -> str:
        error = "" if self.error is None else f" ({self.error:.0e})"
        return ("ok" if self.matches else "MISMATCH") + error


@dataclass(frozen=True)
class Record:
    """One engine on one model, with one set of inputs. Every figure is None if it failed."""

    model: str
    batch: int
    inputs: str
    engine: str
    version: str
    device: str
    threads: int
    latency_ms: dict[str, float] | None = None
    items_per_second: float | None = None
    compile_seconds: float | None = None
    peak_memory_bytes: int | None = None
    accuracy: Accuracy | None = None
    round_medians_ms: list[float] = field(default_factory=list)
    """Their spread is the noise: calls that follow each other are too alike to show it."""
    note: str | None = None

    @property
    def case(self) -> tuple[str, str, str]:
        """What two records must share to be compared."""
        return self.model, self.inputs, self.device


def percentiles(seconds: Sequence[float]) -> dict[str, float]:
    names = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {name: float(np.percentile(seconds, rank)) * 1e3 for name, rank in names.items()}


@dataclass(frozen=True)
class Report:
    machine: str
    records: list[Record]

    def save(self, path: Path) -> None:
        document = {"format": _FORMAT, **asdict(self)}
        with replacing(path) as file:
            file.write(json.dumps(document, indent=1, allow_nan=False).encode() + b"\n")

    @staticmethod
    def load(path: Path) -> Report:
        try:
            document = json.loads(path.read_bytes())
            if document["format"] != _FORMAT:
                raise ValueError(f"its format is {document['format']!r}")
            return Report(str(document["machine"]), [*map(_record, document["records"])])
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            what = f"{str(path)!r} is not a file of `planish bench --json`"
            raise InputError(f"{what}: {reason}") from None


def _record(item: dict[str, Any]) -> Record:
    """Fields that a later release adds are passed over."""
    known = {f.name: item[f.name] for f in fields(Record)}
    if not all(0 < median < math.inf for median in known["round_medians_ms"]):
        raise ValueError("it has a time that is not positive")
    if accuracy := known["accuracy"]:
        known["accuracy"] = Accuracy(*(accuracy[f.name] for f in fields(Accuracy)))
    return Record(**known)
