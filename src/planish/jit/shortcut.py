"""The quick way through a call like an earlier one, for a model that is one segment."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from planish.ir.dims import Symbol
from planish.ir.graph import Segment
from planish.jit.variant import Variant
from planish.runtime.device import Device, DirectRunner

Shortcut = Callable[[Mapping[str, Any]], dict[str, Any]]
_Call = Callable[[Sequence[Any]], Sequence[Any]]


def likeness(feeds: Mapping[str, Any]) -> object:
    """Return all that the checks of a call look at, if it feeds NumPy's or PyTorch's tensors."""
    try:
        return tuple(
            [
                (name, x.strides if isinstance(x, np.ndarray) else x.get_device(), x.dtype, x.shape)
                for name, x in feeds.items()
            ]
        )
    except (AttributeError, RuntimeError, TypeError):
        return None


def shortcut(
    variant: Variant, sizes: Mapping[Symbol, int], feeds: Mapping[str, Any], outputs: Sequence[str]
) -> Shortcut | None:
    """Return a way to run inputs like `feeds`, which have passed every check, with no checks."""
    graph = variant.graph
    if len(graph.nodes) != 1 or variant.guards.fed or variant.shared_outputs:
        return None
    [segment] = graph.nodes
    has_own_names = feeds.keys() == {value.name for value in graph.inputs}
    if not (isinstance(segment, Segment) and has_own_names and all(map(_is_ready, feeds.values()))):
        return None
    call, names = _direct(variant, segment, sizes)
    if not all(isinstance(fed, np.ndarray) for fed in feeds.values()):
        call = _adopting(call, variant.device)
    places = [*zip(outputs, map(segment.outputs.index, graph.outputs), strict=True)]

    def run(feeds: Mapping[str, Any]) -> dict[str, Any]:
        results = call([feeds[name] for name in names])
        return {name: results[place] for name, place in places}

    return run


def _is_ready(fed: Any) -> bool:
    """Strings are checked one by one. Another library's tensor is adopted anew on every call."""
    return not isinstance(fed, np.ndarray) or (fed.flags.c_contiguous and not fed.dtype.hasobject)


def _direct(
    variant: Variant, segment: Segment, sizes: Mapping[Symbol, int]
) -> tuple[_Call, list[str]]:
    """Return a function that runs the segment, and the names of the inputs that it takes."""
    runner = variant.runners[segment]
    fed = [value for value in segment.inputs if value not in variant.weights]
    names = [value.name for value in fed]
    if isinstance(runner, DirectRunner):
        return runner.for_sizes(sizes), names
    return lambda inputs: runner(dict(zip(fed, inputs, strict=True)), sizes), names


def _adopting(call: _Call, device: Device) -> _Call:
    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        return call([x if isinstance(x, np.ndarray) else device.adopt(x)[0] for x in inputs])

    return run
