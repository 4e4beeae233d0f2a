"""Formats tables and quantities, and escapes text for a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Escape text so that it takes one line and all of it shows, as a model's names must."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Iterable[Sequence[object]], align: str) -> str:
    """Lay out columns. `align` has a "<" or a ">" for each."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(f"{cell:{a}{w}}" for cell, a, w in zip(row, align, widths, strict=True))
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)


def markdown_table(rows: Iterable[Sequence[object]], align: str) -> str:
    """Like `table`. The first row is the heading."""
    head, *body = ([markdown(str(cell)) for cell in row] for row in rows)
    rule = ["---:" if side == ">" else "---" for side in align]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))


def markdown(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]@&])", r"\\\1", printable(text))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ["us", "ms", "s"])


def memory(count: float) -> str:
    return f"{count:.0f} B" if count < 1024 else _scaled(count / 1024, 1024, ["KiB", "MiB", "GiB"])


def _scaled(number: float, step: int, units: Sequence[str]) -> str:
    if number >= step and len(units) > 1:
        return _scaled(number / step, step, units[1:])
    return f"{figure(number)} {units[0]}"


def figure(number: float) -> str:
    """About three digits, and no exponent."""
    return f"{number:.{0 if number >= 100 else 1 if number >= 10 else 2}f}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
