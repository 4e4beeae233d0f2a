"""Writes one self-contained HTML page about a model and its profile."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from planish.system.disk import replacing
from planish.text import counted, duration, figure, memory
from planish.tools.inspection.breakdown import Breakdown, Step
from planish.tools.inspection.diagram import diagram
from planish.tools.inspection.limits import Limits
from planish.tools.inspection.markup import Markup, tag
from planish.tools.inspection.outline import Outline
from planish.tools.inspection.profile import Cost, Profile
from planish.tools.inspection.roofline import roofline

_NUMBERS = ["time", "share", "GFLOP/s", "GB/s", "of limit"]


def write_page(
    path: Path,
    outline: Outline,
    breakdown: Breakdown,
    profile: Profile,
    limits: Limits,
    setting: str,
) -> None:
    style, script = (
        Markup(resources.files(__package__).joinpath(name).read_text("utf-8"))
        for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        Markup('<meta charset="utf-8">'),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
        tag("title", f"{outline.path}: planish"),
        tag("style", style),
    )
    graph = diagram(breakdown, profile, [port.name for port in outline.outputs])
    families = dict.fromkeys(sorted(step.family for step in breakdown.steps))
    legend = tag("p", (tag("span", name, class_=f"key {name}") for name in families))
    body = tag(
        "body",
        tag("header", tag("h1", outline.path), tag("p", f"{outline.format}. On {setting}.")),
        tag("dl", _facts(outline, breakdown, profile)),
        tag(
            "main",
            tag("section", tag("h2", "Fused graph"), tag("div", graph, class_="pane"), id="graph"),
            tag(
                "section",
                tag("h2", "Roofline"),
                roofline(breakdown, profile, limits),
                legend,
                tag(
                    "p",
                    "A dot is a kernel, sized by its time. Caches and Winograd can beat the roof.",
                ),
                tag("div", "Choose a kernel to see the model's nodes in it.", id="chosen"),
                id="roofline",
            ),
            tag(
                "section",
                tag("h2", "Kernels"),
                tag("div", _table(breakdown, profile, limits), class_="pane"),
                id="kernels",
            ),
        ),
        tag("script", script),
    )
    with replacing(path) as file:
        file.write(f"<!doctype html>\n{tag('html', head, body, lang='en')}\n".encode())


def _facts(outline: Outline, breakdown: Breakdown, profile: Profile) -> Iterator[Markup]:
    operations = sum(cost.operations for cost in profile.costs.values())
    facts = {
        "a run": duration(profile.run_seconds),
        "GFLOP/s overall": figure(operations / profile.run_seconds / 1e9),
        "nodes": str(sum(outline.counts.values())),
        f"kernels, in {counted(len(breakdown.segments), 'segment')}": str(len(breakdown.kernels)),
        "host calls": str(len(breakdown.host_calls)),
        "arena": breakdown.arena,
        "weights": memory(outline.weight_bytes),
    }
    return (tag("div", tag("dt", name), tag("dd", fact)) for name, fact in facts.items())


def _table(breakdown: Breakdown, profile: Profile, limits: Limits) -> Markup:
    def heading(name: str) -> Markup:
        kind = "number" if name in ("#", *_NUMBERS) else "text"
        return tag("th", tag("button", name), class_=kind)

    def figures(step: Step, cost: Cost) -> Iterator[Markup]:
        (near, bound), share = limits.share(cost), cost.seconds / profile.total_seconds
        yield _number(duration(cost.seconds), cost.seconds)
        yield _number(f"{share:.1%}", share)
        if not step.is_kernel:
            yield from (*[_number("", -1)] * 3, tag("td"))
            return
        for rate in (cost.operations / cost.seconds / 1e9, cost.bytes / cost.seconds / 1e9):
            yield _number(figure(rate), rate)
        yield _number(f"{near:.0%}", near)
        yield tag("td", bound)

    def row(step: Step) -> Markup:
        cost = profile.costs.get(step.node)
        nodes = (tag("li", tag("b", op), " ", name) for name, op in step.origins.items())
        return tag(
            "tr",
            _number(str(step.number), step.number),
            tag("td", tag("span", step.kind, class_=f"key {step.family}")),
            figures(step, cost) if cost else [*[_number("", -1)] * len(_NUMBERS), tag("td")],
            tag("td", step.result, class_="result"),
            tag("td", tag("details", tag("summary", step.operators), tag("ul", nodes))),
            data_step=step.number,
        )

    names = ["#", "kind", *_NUMBERS, "bound", "result", "nodes"]
    head = tag("thead", tag("tr", map(heading, names)))
    return tag("table", head, tag("tbody", map(row, breakdown.steps)))


def _number(text: str, value: float) -> Markup:
    return tag("td", text, class_="number", data_value=value)
