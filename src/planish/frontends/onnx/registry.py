"""Maps each operator and opset to its decoder.

A decoder takes the node's inputs by position (None for one left out) and its attributes by
keyword, with the specification's defaults. One that declares the keyword `node` gets a `Context`.
It returns a tensor or a sequence of them; outputs that the node does not name are dropped.

Inputs and attributes are checked against the decoder's annotations. A tensor attribute arrives as
an array, and a graph as an `importer.Subgraph`.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from planish.frontends.decoders import Decoder
from planish.ops.builder import Builder

F = TypeVar("F", bound=Callable[..., Any])

NEWEST_OPSETS = {
    "": 29,
    "ai.onnx.ml": 5,
    "ai.onnx.preview": 1,
    "ai.onnx.preview.training": 1,
}
"""The standard domains. A later opset may give an operator another meaning, so it is refused."""


@dataclass(frozen=True)
class Context:
    """What a decoder may need beside inputs and attributes."""

    graph: Builder
    opset: int
    outputs: Sequence[str]
    """Their names; one that is left out has an empty one."""


_decoders: dict[tuple[str, str], dict[int, Decoder]] = {}
"""By domain and name, and then by the first opset."""


def operator(
    name: str, *, since: int = 1, domain: str = "", strings: bool = False, boxes: bool = False
) -> Callable[[F], F]:
    """Register a decoder for the opsets from `since` up to that of the next decoder."""

    def register(function: F) -> F:
        decoder = Decoder(function, strings or boxes, boxes)
        _decoders.setdefault((domain, name), {})[since] = decoder
        return function

    return register


def find(domain: str, name: str, opset: int) -> Decoder | None:
    if (domain, name) not in _decoders:
        import_all()
    versions = _decoders.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def operators() -> list[tuple[str, str]]:
    """Return the domain and the name of each operator that has a decoder."""
    import_all()
    return list(_decoders)


@cache
def import_all() -> None:
    """Register every decoder. All the opsets of an operator must be in one module."""
    package = importlib.import_module("planish.frontends.onnx.operators")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
