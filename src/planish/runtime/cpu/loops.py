"""Runs many trips of a loop in one native call, by repeating the table of its body's launches.

Each result of the body has a buffer with a row for its initial value and one for each trip, or
just two rows in turn if it is not stacked. So the trips differ only in offsets and in their index.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from planish.ir import dims
from planish.ir.control import Loop
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.ir.forms import Boxed
from planish.ir.graph import Segment
from planish.ir.requirements import check_requirements
from planish.ir.terms import variables_of
from planish.runtime.cancellation import check_cancelled
from planish.runtime.cpu import memory

_TRIPS_PER_CALL = 32
"""Ctrl-C is heeded between calls."""

Changes: TypeAlias = Mapping[Value | Symbol, Array]
"""For each trip: the offsets of some values, and the index."""


def is_steady(loop: Loop, segment: Segment, sizes: Mapping[Symbol, int]) -> bool:
    """Tell whether `segment` makes all that each trip gives, in shapes that are known by now."""
    body = loop.body
    carried = body.outputs[: len(body.inputs)]
    values = (*body.inputs, *segment.results)
    return (
        not loop.stops
        and set(body.outputs) == set(segment.results)
        and len(set(carried)) == len(carried)
        and not any(isinstance(value, Boxed) for value in values)
        and all(old.shape == new.shape for old, new in zip(body.inputs, carried, strict=True))
        and variables_of(*(size for value in values for size in value.shape)) <= sizes.keys()
    )


def run(
    loop: Loop,
    tensors: Mapping[Value, Any],
    sizes: Mapping[Symbol, int],
    run_trips: Callable[[Mapping[Value, Array], Changes], None],
) -> list[Array]:
    """Return the results of a steady loop. `run_trips` takes the buffers of the body's values."""
    body, count = loop.body, dims.evaluate(loop.limit, sizes)
    carried, stacked = body.outputs[: len(body.inputs)], body.outputs[len(body.inputs) :]
    buffers = {
        value: memory.empty(
            [count + 1 if value in stacked else 2, *(dims.evaluate(n, sizes) for n in value.shape)],
            value.dtype.numpy,
        )
        for value in set(body.outputs)
    }
    for initial, old, new in zip(loop.initial, body.inputs, carried, strict=True):
        buffers[new][0] = tensors[initial]
        buffers[old] = buffers[new]
    undecided = check_requirements(body.requirements, sizes)
    for first in range(0, count, _TRIPS_PER_CALL):
        check_cancelled()
        trips = np.arange(first, min(count, first + _TRIPS_PER_CALL))
        for trip in trips.tolist() if undecided else ():
            check_requirements(undecided, {**sizes, loop.index: trip})
        changes: dict[Value | Symbol, Array] = {loop.index: trips}
        for value, rows in buffers.items():
            changes[value] = (trips + (value not in body.inputs)) % len(rows) * rows.strides[0]
        run_trips(buffers, changes)
    last = [buffers[value][count % len(buffers[value]), ...] for value in carried]
    return last + [buffers[value][1:] for value in stacked]
