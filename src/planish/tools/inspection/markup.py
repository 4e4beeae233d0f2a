"""Builds HTML and SVG. Text is escaped unless it is `Markup`, so no name can become a tag."""

from __future__ import annotations

import html
from collections.abc import Iterable

from planish.text import printable


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """In an attribute's name "_" stands for "-", and is dropped at the end."""
    parts = (part for c in children for part in ([c] if isinstance(c, str) else c))
    content = "".join(part if isinstance(part, Markup) else _escaped(part) for part in parts)
    settings = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{settings}>{content}</{name}>")


def _escaped(value: object) -> str:
    return html.escape(printable(f"{value:.6g}" if isinstance(value, float) else str(value)))
