"""Plots each kernel's speed against its arithmetic per byte, under the machine's limits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from planish.text import duration, figure
from planish.tools.inspection.breakdown import Breakdown
from planish.tools.inspection.limits import Limits
from planish.tools.inspection.markup import Markup, tag
from planish.tools.inspection.profile import Profile

_WIDTH, _HEIGHT = 620, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, _WIDTH - 16, 14, _HEIGHT - 46


@dataclass(frozen=True)
class _Axis:
    """Logarithmic, from one power of ten to another."""

    low: int
    high: int
    start: float
    end: float

    @staticmethod
    def spanning(values: Sequence[float], start: float, end: float) -> _Axis:
        low, high = math.log10(min(values) / 1.2), math.log10(max(values) * 1.5)
        return _Axis(math.floor(low), math.ceil(high), start, end)

    def at(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return self.start + share * (self.end - self.start)

    def ticks(self) -> Iterator[tuple[float, str]]:
        return ((self.at(10.0**n), f"{10.0**n:g}") for n in range(self.low, self.high + 1))


def roofline(breakdown: Breakdown, profile: Profile, limits: Limits) -> Markup:
    """A kernel that only copies has no place on it."""
    peak, bandwidth = limits.operations_per_second / 1e9, limits.bytes_per_second / 1e9
    costs = [
        (step, profile.costs[step.node]) for step in breakdown.steps if step.node in profile.costs
    ]
    points = [
        (step, cost, cost.operations / cost.bytes, cost.operations / cost.seconds / 1e9)
        for step, cost in sorted(costs, key=lambda pair: -pair[1].seconds)
        if cost.operations and cost.bytes
    ]
    ridge = peak / bandwidth
    across = _Axis.spanning([ridge / 10, ridge * 3, *(p[2] for p in points)], _LEFT, _RIGHT)
    foot = bandwidth * 10.0**across.low
    up = _Axis.spanning([peak, foot, *(p[3] for p in points)], _BOTTOM, _TOP)
    roof = f"M{_LEFT} {up.at(foot)}L{across.at(ridge)} {up.at(peak)}H{_RIGHT}"
    slope = math.degrees(math.atan2(up.at(peak) - up.at(foot), across.at(ridge) - _LEFT))
    dots = (
        tag(
            "circle",
            tag("title", f"{step.number} {step.operators}: {duration(cost.seconds)}"),
            cx=across.at(intensity),
            cy=up.at(speed),
            r=3 + 14 * math.sqrt(cost.seconds / profile.total_seconds),
            class_=step.family,
            data_step=step.number,
        )
        for step, cost, intensity, speed in points
    )
    return tag(
        "svg",
        _grid(across, up),
        tag("path", d=f"{roof}V{_BOTTOM}H{_LEFT}Z", class_="under"),
        tag("path", d=roof, class_="roof"),
        tag("text", f"{figure(peak)} GFLOP/s", x=_RIGHT - 6, y=up.at(peak) - 8, class_="end"),
        tag(
            "text",
            f"{figure(bandwidth)} GB/s",
            transform=f"translate({_LEFT} {up.at(foot)}) rotate({slope}) translate(16 -8)",
        ),
        dots,
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label="the roofline plot",
    )


def _grid(across: _Axis, up: _Axis) -> Iterator[Markup]:
    for x, label in across.ticks():
        yield tag("path", d=f"M{x} {_TOP}V{_BOTTOM}", class_="grid")
        yield tag("text", label, x=x, y=_BOTTOM + 18, class_="middle")
    for y, label in up.ticks():
        yield tag("path", d=f"M{_LEFT} {y}H{_RIGHT}", class_="grid")
        yield tag("text", label, x=_LEFT - 8, y=y + 4, class_="end")
    yield tag("text", "FLOP per byte", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 6, class_="middle")
    place = f"translate(13 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    yield tag("text", "GFLOP/s", transform=place, class_="middle")
