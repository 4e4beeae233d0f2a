"""What inspect prints."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import astuple

from planish.data.values import describe_port
from planish.text import counted, duration, figure, memory, printable, table
from planish.tools.inspection.limits import Limits
from planish.tools.inspection.outline import Outline
from planish.tools.inspection.plan import Plan, Step
from planish.tools.inspection.profile import Cost, Profile


def of_outline(outline: Outline) -> Iterator[str]:
    nodes = counted(sum(outline.counts.values()), "node")
    weights = memory(outline.weight_bytes)
    yield printable(f"{outline.path}: {outline.format}, {nodes}, {weights} of weights")
    for title, ports in (("inputs", outline.inputs), ("outputs", outline.outputs)):
        yield _section(title, table([(port.name, describe_port(port)) for port in ports], "<<"))
    yield _section("operators", table(outline.counts.items(), "<>"))


def summary(plan: Plan) -> str:
    kernels, segments = counted(len(plan.kernels), "kernel"), counted(len(plan.segments), "segment")
    once = f"; {counted(plan.preparing, 'more kernel')} run once, on the weights"
    calls = counted(len(plan.host_calls), "host call")
    return f"{kernels} in {segments}, {calls}, arena {plan.arena}" + once * bool(plan.preparing)


def of_plan(plan: Plan) -> str:
    def fused(step: Step) -> str:
        return ", ".join(f"{name} ({operator})" for name, operator in step.origins.items())

    rows = [(step.number, step.kind, step.result, fused(step)) for step in plan.steps]
    return _section("kernels", table([("#", "kind", "result", "nodes"), *rows], "><<<"))


def of_profile(plan: Plan, profile: Profile, limits: Limits) -> Iterator[str]:
    heading = ["time", "share", "GFLOP/s", "GB/s", "of limit", "bound"]

    def figures(cost: Cost) -> list[str]:
        share, bound = limits.share(cost)
        return [
            duration(cost.seconds),
            f"{cost.seconds / profile.kernel_seconds:.1%}",
            figure(cost.operations / cost.seconds / 1e9),
            figure(cost.bytes / cost.seconds / 1e9),
            f"{share:.0%}",
            bound,
        ]

    ran = [(step, profile.costs[step.node]) for step in plan.kernels if step.node in profile.costs]
    chosen: dict[object, str] = {
        span.node: f" ({span.choice})" if span.choice else "" for span in profile.spans
    }
    rows = [[s.number, *figures(c), s.kind + chosen[s.node], s.result, s.operators] for s, c in ran]
    title = ["#", *heading, "kind", "result", "operators"]
    yield _section("profile", table([title, *rows], ">>>>>><<<<"))
    kinds: dict[str, list[Cost]] = defaultdict(list)
    for step, cost in ran:
        kinds[step.kind].append(cost)
    totals = sorted(kinds.items(), key=lambda item: -_total(item[1]).seconds)
    rows = [[kind, len(costs), *figures(_total(costs))] for kind, costs in totals]
    yield _section("by kind", table([["kind", "kernels", *heading], *rows], "<>>>>>><"))
    yield (
        f"\nThe kernels take {duration(profile.kernel_seconds)}, and a whole run "
        f"{duration(profile.run_seconds)}. Measured limits: "
        f"{figure(limits.operations_per_second / 1e9)} GFLOP/s, "
        f"{figure(limits.bytes_per_second / 1e9)} GB/s from memory (caches give more)."
    )


def _total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*map(astuple, costs), strict=True)))


def _section(title: str, body: str) -> str:
    return f"\n{title}\n{textwrap.indent(body or 'none', '  ')}"
