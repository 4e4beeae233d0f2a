"""The sizes that one CUDA graph serves: a growing cache's length may be any up to its capacity."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from planish.ir import dims
from planish.ir.dims import Dim, Symbol
from planish.ir.graph import State
from planish.ir.terms import variables_of
from planish.runtime.device import Sizes

Interval = tuple[int, int]


def limits_of(lengths: Sequence[Symbol], states: Sequence[State], sizes: Sizes) -> Sizes:
    """Return the capacity for each of these that is a cache's length, or as a mask's equals it."""
    capacities: dict[object, int] = {}
    for state in states:
        if state.capacities:
            length = state.pairs[0][1].shape[state.axis]
            for sign in (*variables_of(length), dims.evaluate(length, sizes)):
                capacities[sign] = sizes[state.capacities[-1]]
    limits = {x: capacities.get(x, capacities.get(sizes[x], -1)) for x in lengths}
    return {x: limit for x, limit in limits.items() if 0 <= sizes[x] <= limit}


@dataclass(frozen=True)
class Ranges:
    sizes: Sizes
    """Of one call."""
    limits: Sizes = field(default_factory=dict)
    """In other calls, these symbols have any value from 0 to their limit."""

    def varies(self, *sizes: Dim) -> bool:
        return bool(self.limits) and not variables_of(*sizes).isdisjoint(self.limits)

    def least(self, dim: Dim) -> int:
        """It may be too low, as `most` may be too high."""
        return self._interval(dim)[0]

    def most(self, dim: Dim) -> int:
        return self._interval(dim)[1]

    def _interval(self, dim: Dim) -> Interval:
        if isinstance(dim, int) or dim.variables.isdisjoint(self.limits):
            return (value := dims.evaluate(dim, self.sizes)), value
        if isinstance(dim, Symbol):
            return 0, self.limits[dim]
        if isinstance(dim, dims.Sum):
            lows, highs = zip(*(self._product(*term) for term in dim.terms), strict=True)
            return sum(lows), sum(highs)
        (a, b), (c, d) = map(self._interval, dim.children)
        if isinstance(dim, dims.Min | dims.Max):
            pick = min if isinstance(dim, dims.Min) else max
            return pick(a, c), pick(b, d)
        if isinstance(dim, dims.Mod):
            return 0, max(d - 1, 0)
        ends = [x // max(y, 1) for x in (a, b) for y in (c, d)] + [0] * (c <= 0)
        return min(ends), max(ends)

    def _product(self, factors: Sequence[Dim], scale: int) -> Interval:
        low = high = scale
        for interval in map(self._interval, factors):
            ends = [x * y for x in (low, high) for y in interval]
            low, high = min(ends), max(ends)
        return low, high
