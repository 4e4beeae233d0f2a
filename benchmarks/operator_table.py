"""What the benchmarks of single operators share: their options, their timing and their table."""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

SPECIAL = {"NaN": np.nan, "infinity": np.inf, "subnormal": 1e-40}


class Race(NamedTuple):
    """Each engine is a function of the list of inputs."""

    ours: Callable
    theirs: Callable
    inputs: Sequence
    is_random: bool = False


def ratio(*runs, seconds=0.05):
    """Return the best time of the first of two calls over that of the second. They take turns."""
    best, rounds, stop, repeats = [np.inf, np.inf], 0, None, 1
    while rounds < 3 or time.thread_time() < stop:
        for side, run in enumerate(runs):
            start = time.thread_time()
            for _ in range(repeats):
                run()
            best[side] = min(best[side], (time.thread_time() - start) / repeats)
        rounds, stop = rounds + 1, stop or time.thread_time() + seconds
        repeats = 1 + int(2e-4 / max(best))  # So that reading the clock takes little of the time.
    return best[0] / best[1]


def spoilt(x, value):
    """Return a copy of an array or a tensor in which every other float is special."""
    if "float" not in str(x.dtype) or np.prod(x.shape) < 64:
        return x
    copy = x * 1  # It keeps the layout.
    copy[np.arange(np.prod(x.shape)).reshape(x.shape) % 2 == 0] = value
    return copy


def agree(ours, theirs):
    """Tell whether all but a few elements are close. Ties and sums that cancel excuse those."""
    if isinstance(theirs, dict):
        return agree([*ours.values()], [*theirs.values()])
    if isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(agree, ours[:8], theirs[:8]))
    ours, theirs = (
        np.asarray(x.float() if "bfloat" in str(getattr(x, "dtype", "")) else x)
        for x in (ours, theirs)
    )
    if ours.shape != theirs.shape:
        return False
    ours, theirs = (x.flat[:: x.size // 10007 | 1] for x in (ours, theirs))
    if theirs.dtype.kind in "fc":
        error = 1e-3 * np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-30)
        same = np.isclose(ours, theirs, rtol=2e-2, atol=error, equal_nan=True)
    else:
        same = ours == theirs
    return np.count_nonzero(~same) <= same.size // 100


def _beside_peer(races):
    """Yield each race's ratio, and whether its results agree with the peer's."""
    for ours, theirs, inputs, is_random in races:
        is_right = agree(ours(inputs), theirs(inputs)) or is_random
        yield ratio(partial(ours, inputs), partial(theirs, inputs)), is_right


def _on_special_numbers(races):
    """Time the race that is fed the most. Peers have rules of their own for NaN, so none judges."""
    *_, (ours, _, inputs, _) = races
    for value in SPECIAL.values():
        given = [spoilt(x, value) for x in inputs]
        yield ratio(partial(ours, given), partial(ours, inputs), seconds=0.02), True


def _is_named(names, family, case):
    return family.__name__ in names or case.label in names


def main(description, columns, families, races: Callable[..., Iterable[Race]]):
    """A family yields its cases for a size. `races` makes a row of a case at each size."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("names", nargs="*", help="rows or families of them; by default, all")
    parser.add_argument(
        "--special", action="store_true", help="feed NaN, infinities and subnormals"
    )
    parser.add_argument("--over", type=float, default=0, help="print only rows with a larger ratio")
    options = parser.parse_args()
    names, measure, sizes = set(options.names), _beside_peer, (1, 10)
    if options.special:
        columns, measure, sizes = SPECIAL, _on_special_numbers, (1,)
    print(f"| operator | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for family in families:
        if names and not any(_is_named(names, family, case) for case in family(1)):
            continue
        for cases in zip(*map(family, sizes), strict=True):
            label = cases[0].label
            if names and not _is_named(names, family, cases[0]):
                continue
            try:
                found = [*measure(races(*cases))]
            except Exception as error:  # Such as an operator that the peer lacks.
                found, cells = [(np.inf, False)], [" ".join(str(error).split())[:120]]
            else:
                cells = [f"{x:.2f}{'' if is_right else ' differs'}" for x, is_right in found]
            if any(x > options.over or not is_right for x, is_right in found):
                cells += [""] * (len(columns) - len(cells))
                print(f"| {label} | {' | '.join(cells)} |", flush=True)
