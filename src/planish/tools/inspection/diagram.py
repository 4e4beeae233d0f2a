"""Draws the fused graph: a row for each depth, and lanes at the side for edges that skip rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from planish.ir.expr import Value
from planish.ir.graph import Node
from planish.text import duration
from planish.tools.inspection.breakdown import Breakdown, Step
from planish.tools.inspection.markup import Markup, tag
from planish.tools.inspection.profile import Profile

_WIDTH, _HEIGHT, _GAP_X, _GAP_Y = 232, 46, 14, 26
_LANE, _MARGIN = 9, 16
_MOST_COLUMNS = 3
_LETTERS = 30


@dataclass(eq=False)
class _Box:
    title: str
    detail: str
    sources: list[_Box] = field(default_factory=list)
    step: Step | None = None
    row: int = 0
    x: float = 0

    @property
    def y(self) -> float:
        return _MARGIN + self.row * (_HEIGHT + _GAP_Y)


def diagram(breakdown: Breakdown, profile: Profile, outputs: Sequence[str]) -> Markup:
    boxes = _boxes(breakdown, outputs)
    rows = _rows(boxes)
    lanes = _lanes(boxes)
    left = _MARGIN + _LANE * (max(lanes.values(), default=0) + 1)
    inner = max(map(len, rows)) * (_WIDTH + _GAP_X)
    for row in rows:
        row.sort(key=lambda box: sum(s.x for s in box.sources) / max(len(box.sources), 1))
        for place, box in enumerate(row):
            box.x = left + inner / 2 + (place - (len(row) - 1) / 2) * (_WIDTH + _GAP_X)
    longest = max((cost.seconds for cost in profile.costs.values()), default=1)
    width, height = left + inner + _MARGIN, rows[-1][0].y + _HEIGHT + _MARGIN
    return tag(
        "svg",
        (_edge(s, box, left - _LANE * lanes.get(s, 0)) for box in boxes for s in box.sources),
        (_drawn(box, profile, longest) for box in boxes),
        viewBox=f"0 0 {width} {height}",
        width=width,
        role="img",
        aria_label="the fused graph",
    )


def _boxes(breakdown: Breakdown, outputs: Sequence[str]) -> list[_Box]:
    boxes = [_Box(value.name, "input") for value in breakdown.graph.inputs]
    maker: dict[Value, _Box] = dict(zip(breakdown.graph.inputs, boxes, strict=True))

    def sources(values: Sequence[Value]) -> list[_Box]:
        return list({maker[value]: None for value in values if value in maker})

    for step in breakdown.steps:
        box = _Box(step.operators or step.kind, step.result, sources(_needs(step.node)), step)
        maker |= dict.fromkeys(step.node.outputs, box)
        boxes.append(box)
    pairs = zip(outputs, breakdown.graph.outputs, strict=True)
    return boxes + [_Box(name, "output", sources([value])) for name, value in pairs]


def _needs(node: Node) -> list[Value]:
    return [*node.inputs, *(value for inner in node.graphs for value in inner.outputs)]


def _rows(boxes: Sequence[_Box]) -> list[list[_Box]]:
    """Put each box in the first row below its sources that is not full."""
    rows: dict[int, list[_Box]] = defaultdict(list)
    for box in boxes:
        box.row = max((source.row + 1 for source in box.sources), default=0)
        while len(rows[box.row]) == _MOST_COLUMNS:
            box.row += 1
        rows[box.row].append(box)
    return [rows[number] for number in sorted(rows)]


def _lanes(boxes: Sequence[_Box]) -> dict[_Box, int]:
    """Give a lane to each box that is used more than a row below; short edges get inner ones."""
    ends: dict[_Box, int] = {}
    for box in boxes:
        for source in box.sources:
            if box.row > source.row + 1:
                ends[source] = max(ends.get(source, 0), box.row)
    taken: dict[int, set[int]] = defaultdict(set)
    lanes = {}
    for source in sorted(ends, key=lambda box: ends[box] - box.row):
        gaps = range(source.row, ends[source])
        lanes[source] = next(n for n in range(len(ends)) if taken[n].isdisjoint(gaps))
        taken[lanes[source]].update(gaps)
    return lanes


def _edge(source: _Box, target: _Box, lane: float) -> Markup:
    x0, y0, x1, y1 = source.x, source.y + _HEIGHT, target.x, target.y
    bend = _GAP_Y / 2
    if target.row == source.row + 1:
        way, kind = f"M{x0} {y0}C{x0} {y0 + bend} {x1} {y1 - bend} {x1} {y1}", "edge"
    else:
        x0, x1, r = x0 - _WIDTH / 3, x1 - _WIDTH / 3, 7
        way, kind = (
            (
                f"M{x0} {y0}q0 {r} -{r} {r}H{lane + r}q-{r} 0 -{r} {r}"
                f"V{y1 - 2 * r}q0 {r} {r} {r}H{x1 - r}q{r} 0 {r} {r}"
            ),
            "edge far",
        )
    ends = " ".join(str(box.step.number) for box in (source, target) if box.step)
    return tag("path", d=way, class_=kind, data_ends=ends)


def _drawn(box: _Box, profile: Profile, longest: float) -> Markup:
    step = box.step
    marks: Mapping[str, object] = {"class_": "box port"}
    if step is not None:
        marks = {"class_": f"box {step.family}", "data_step": step.number}
    place = f"translate({box.x - _WIDTH / 2} {box.y})"
    return tag("g", _contents(box, profile, longest), transform=place, **marks)


def _contents(box: _Box, profile: Profile, longest: float) -> Iterator[Markup]:
    title = box.title if box.step is None else f"{box.step.number}  {box.title}"
    yield tag("title", title)
    yield tag("rect", width=_WIDTH, height=_HEIGHT, rx=7)
    yield tag("text", _cut(title, _LETTERS), x=10, y=18, class_="name")
    yield tag("text", _cut(box.detail, _LETTERS - 3), x=10, y=34, class_="detail")
    if box.step is not None and (cost := profile.costs.get(box.step.node)):
        yield tag("text", duration(cost.seconds), x=_WIDTH - 10, y=34, class_="detail end")
        length = (_WIDTH - 20) * cost.seconds / longest
        yield tag("rect", x=10, y=_HEIGHT - 7, width=length, height=3, rx=1.5, class_="bar")


def _cut(text: str, letters: int) -> str:
    return text if len(text) <= letters else text[: letters - 1] + "…"
