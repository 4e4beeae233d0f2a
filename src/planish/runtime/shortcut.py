"""The quick way through a call like an earlier one, for a model that is one segment."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from planish.backends.device import DirectRunner
from planish.ir.dims import Symbol
from planish.runtime.variant import Variant

Shortcut = Callable[[Mapping[str, Any]], dict[str, Any]]

_strides = vars(np.ndarray)["strides"].__get__
"""Raises TypeError for all but an array."""


def likeness(feeds: Mapping[str, Any]) -> object:
    """Return all that the checks of a call look at, or None unless its inputs are arrays."""
    try:
        return tuple([(name, _strides(x), x.dtype, x.shape) for name, x in feeds.items()])
    except (AttributeError, TypeError):
        return None


def shortcut(
    variant: Variant, sizes: Mapping[Symbol, int], feeds: Mapping[str, Any], outputs: list[str]
) -> Shortcut | None:
    """Return a way to run inputs like `feeds`, which have passed every check, with no checks."""
    graph = variant.graph
    if len(graph.nodes) != 1 or variant.assumptions.fed or variant.shared_outputs:
        return None
    [segment] = graph.nodes
    runner = variant.runners.get(segment)
    if not all(map(_is_ready, feeds.values())) or not isinstance(runner, DirectRunner):
        return None
    call, names = runner.for_sizes(sizes), [value.name for value in runner.fed]
    places = [*zip(outputs, map(segment.outputs.index, graph.outputs), strict=True)]

    def run(feeds: Mapping[str, Any]) -> dict[str, Any]:
        results = call([feeds[name] for name in names])
        return {name: results[place] for name, place in places}

    return run


def _is_ready(fed: Any) -> bool:
    """Strings are checked one by one."""
    return type(fed) is np.ndarray and fed.flags.c_contiguous and not fed.dtype.hasobject
