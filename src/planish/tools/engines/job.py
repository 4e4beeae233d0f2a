"""Defines the job that an engine is given, and the result that it returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from planish.errors import PlanishError
from planish.executable.signature import Feeds


class EngineError(PlanishError):
    """An engine could not run a model, which says nothing against planish or the model."""


@dataclass(frozen=True)
class Job:
    model: str
    """A path."""
    outputs: tuple[str, ...] | None = None
    """As for `planish.compile`."""
    device: str = "cpu"
    threads: int | None = None
    optimise: bool = True
    precision: str | None = None
    quantize: str | None = None
    """Only planish heeds these two."""


class Result(NamedTuple):
    outputs: dict[str, Any]
    hazards: tuple[str, ...] = ()
    """Where the first overflow and the first NaN arise, if the engine can tell."""


Session: TypeAlias = Callable[[Feeds], Result]
"""A loaded model. It is fed just the inputs that the job's outputs need."""
