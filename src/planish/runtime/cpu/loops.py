"""Lays out a loop so that one native call can run many of its trips.

Each result of the body has a buffer with a row for its initial value and one for each trip, or
just two rows in turn if it is not stacked. So the trips differ only in offsets and in their index.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from planish.ir import dims
from planish.ir.control import Loop
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.ir.forms import Boxed
from planish.ir.graph import Segment
from planish.ir.requirements import check_requirements
from planish.ir.terms import variables_of
from planish.runtime.cancellation import check_cancelled
from planish.runtime.cpu import memory
from planish.runtime.device import Sizes, Tensors

_TRIPS_PER_CALL = 32
"""Ctrl-C is heeded between calls."""


def is_steady(loop: Loop, segment: Segment, sizes: Sizes) -> bool:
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


class Trips:
    """The buffers of a steady loop, and the part of each that a trip uses."""

    def __init__(self, loop: Loop, tensors: Tensors, sizes: Sizes) -> None:
        self._loop, self._sizes, body = loop, sizes, loop.body
        self._count = dims.evaluate(loop.limit, sizes)
        self._carried = body.outputs[: len(body.inputs)]
        self._stacked = body.outputs[len(body.inputs) :]
        self.buffers: dict[Value, Array] = {}
        for value in set(body.outputs):
            rows = self._count + 1 if value in self._stacked else 2
            shape = [rows, *(dims.evaluate(size, sizes) for size in value.shape)]
            self.buffers[value] = memory.empty(shape, value.dtype.numpy)
        for initial, old, new in zip(loop.initial, body.inputs, self._carried, strict=True):
            self.buffers[new][0] = tensors[initial]
            self.buffers[old] = self.buffers[new]

    def batches(self) -> Iterator[tuple[Array, dict[Value, Array]]]:
        """Yield the indices of some trips, and for each of them the byte offset in each buffer."""
        loop, body = self._loop, self._loop.body
        undecided = check_requirements(body.requirements, self._sizes)
        for first in range(0, self._count, _TRIPS_PER_CALL):
            check_cancelled()
            trips = np.arange(first, min(self._count, first + _TRIPS_PER_CALL))
            for trip in trips.tolist() if undecided else ():
                check_requirements(undecided, {**self._sizes, loop.index: trip})
            yield (
                trips,
                {
                    value: (trips + (value not in body.inputs)) % len(rows) * rows.strides[0]
                    for value, rows in self.buffers.items()
                },
            )

    def results(self) -> list[Array]:
        buffers = self.buffers
        last = [buffers[value][self._count % len(buffers[value]), ...] for value in self._carried]
        return last + [buffers[value][1:] for value in self._stacked]
