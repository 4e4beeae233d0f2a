"""Formats the tables that `planish inspect` prints."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import astuple

from planish.data.values import describe_port
from planish.text import counted, duration, figure, memory, printable, table
from planish.tools.inspection.breakdown import Breakdown, Step
from planish.tools.inspection.limits import Limits
from planish.tools.inspection.outline import Outline
from planish.tools.inspection.profile import Cost, Profile

_REST = "runtime"
"""The row for the rest of a run: dispatch, allocation, copies, branches and loops."""


def of_outline(outline: Outline) -> Iterator[str]:
    nodes = counted(sum(outline.counts.values()), "node")
    weights = memory(outline.weight_bytes)
    yield printable(f"{outline.path}: {outline.format}, {nodes}, {weights} of weights")
    for title, ports in (("inputs", outline.inputs), ("outputs", outline.outputs)):
        yield _section(title, table([(port.name, describe_port(port)) for port in ports], "<<"))
    yield _section("operators", table(outline.counts.items(), "<>"))


def summary(breakdown: Breakdown) -> str:
    kernels, segments = (
        counted(len(breakdown.kernels), "kernel"),
        counted(len(breakdown.segments), "segment"),
    )
    once = f"; {counted(breakdown.preparing, 'more kernel')} run once, on the weights"
    calls = counted(len(breakdown.host_calls), "host call")
    return f"{kernels} in {segments}, {calls}, arena {breakdown.arena}" + once * bool(
        breakdown.preparing
    )


def of_breakdown(breakdown: Breakdown) -> str:
    def fused(step: Step) -> str:
        return ", ".join(f"{name} ({operator})" for name, operator in step.origins.items())

    rows = [(step.number, step.kind, step.result, fused(step)) for step in breakdown.steps]
    return _section("kernels", table([("#", "kind", "result", "nodes"), *rows], "><<<"))


def of_profile(breakdown: Breakdown, profile: Profile, limits: Limits) -> Iterator[str]:
    heading = ["time", "share", "GFLOP/s", "GB/s", "of limit", "bound"]

    def figures(cost: Cost) -> list[str]:
        time = [duration(cost.seconds), f"{cost.seconds / profile.total_seconds:.1%}"]
        if not (cost.operations or cost.bytes):
            return [*time, "", "", "", ""]
        share, bound = limits.share(cost)
        rates = (figure(count / cost.seconds / 1e9) for count in (cost.operations, cost.bytes))
        return [*time, *rates, f"{share:.0%}", bound]

    ran = [(x, profile.costs[x.node]) for x in breakdown.steps if x.node in profile.costs]
    rest = figures(Cost(profile.total_seconds - profile.step_seconds))
    chosen: dict[object, str] = {
        span.node: f" ({span.choice})" if span.choice else "" for span in profile.spans
    }
    rows = [[s.number, *figures(c), s.kind + chosen[s.node], s.result, s.operators] for s, c in ran]
    rows.append(["", *rest, _REST, "", ""])
    title = ["#", *heading, "kind", "result", "operators"]
    yield _section("profile", table([title, *rows], ">>>>>><<<<"))
    kinds: dict[str, list[Cost]] = defaultdict(list)
    for step, cost in ran:
        kinds[step.kind].append(cost)
    totals = sorted(kinds.items(), key=lambda item: -_total(item[1]).seconds)
    rows = [[kind, len(costs), *figures(_total(costs))] for kind, costs in totals]
    rows.append([_REST, "", *rest])
    yield _section("by kind", table([["kind", "steps", *heading], *rows], "<>>>>>><"))
    yield (
        f"\nA whole run takes {duration(profile.run_seconds)}, and its steps, timed apart, "
        f"{duration(profile.step_seconds)}. Measured limits: "
        f"{figure(limits.operations_per_second / 1e9)} GFLOP/s, "
        f"{figure(limits.bytes_per_second / 1e9)} GB/s from memory (caches give more)."
    )


def _total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*map(astuple, costs), strict=True)))


def _section(title: str, body: str) -> str:
    return f"\n{title}\n{textwrap.indent(body or 'none', '  ')}"
