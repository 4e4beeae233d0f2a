"""The loops of every measurement, in the commands and in benchmarks/."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

K = TypeVar("K")
T = TypeVar("T")

SETTLING_SECONDS = 0.2
"""Longer than any engine's idle threads spin, so that they take nothing from the next."""


def seconds_of(function: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def rounds_for(seconds: float, fewest: int = 1, most: float = math.inf) -> Iterator[int]:
    """Count for about so long."""
    count, end = 0, time.perf_counter() + seconds
    while count < (most if time.perf_counter() < end else fewest):
        yield count
        count += 1


def take_turns(
    entrants: Mapping[K, Any], turn: Callable[[Any], T], rounds: Iterable[int], pause: float = 0
) -> dict[K, list[T]]:
    """Give each entrant a turn in each round, so that a busy machine slows all alike.

    Returns what its turns gave. Each turn comes after a `pause`, in seconds.
    """
    results: dict[K, list[T]] = {name: [] for name in entrants}
    for _ in rounds:
        for name, entrant in entrants.items():
            if pause:
                time.sleep(pause)
            results[name].append(turn(entrant))
    return results
