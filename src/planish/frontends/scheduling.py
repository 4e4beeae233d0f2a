"""Sorts nodes topologically."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

from planish.errors import ModelError


class Labelled(Protocol):
    @property
    def label(self) -> str: ...


N = TypeVar("N", bound=Labelled)


def in_order(nodes: Sequence[N], needs: Mapping[N, Sequence[N]]) -> list[N]:
    """Keep the model's own order wherever it can run."""
    done: dict[N, None] = {}
    for root in nodes:
        path = {root: iter(needs[root])}
        while path:
            node = next(reversed(path))
            need = next((need for need in path[node] if need not in done), None)
            if need is None:
                done[path.popitem()[0]] = None
            elif need in path:
                cycle = [each.label for each in path][list(path).index(need) :]
                raise ModelError(f"the graph has a cycle, through the nodes {cycle[:8]}")
            else:
                path[need] = iter(needs[need])
    return list(done)
