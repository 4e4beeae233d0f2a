"""Captures a segment's launches as CUDA graphs on an arena, and replays them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from planish.ir.expr import Value
from planish.runtime.device import Sizes, Tensors
from planish.runtime.gpu import tensors
from planish.runtime.gpu.hardware import Work
from planish.runtime.gpu.launches import Launches, shape_of
from planish.runtime.gpu.ranges import Ranges
from planish.runtime.gpu.trials import Choice

_ALIGNMENT = 256


class Layout:
    """An arena holds inner values, then `others`, and then scratch, each at its greatest size."""

    def __init__(
        self, launches: Launches, others: Sequence[Value], ranges: Ranges, choices: Sequence[Choice]
    ) -> None:
        slot_of: dict[Value, object] = {**launches.segment.offsets, **{x: x for x in others}}
        self.shapes = {x: [max(ranges.most(dim), 0) for dim in x.shape] for x in slot_of}
        counts = defaultdict[object, int](int)
        for value, slot in slot_of.items():
            count = _padded(math.prod(self.shapes[value]) * value.dtype.itemsize)
            counts[slot] = max(counts[slot], count)
        *starts, self.scratch = accumulate(counts.values(), initial=0)
        start_of = dict(zip(counts, starts, strict=True))
        self.offsets = {value: start_of[slot] for value, slot in slot_of.items()}
        self.bytes = self.scratch + _padded(max(choice.scratch_bytes for choice in choices))

    def carved(self, arena: Any) -> dict[Value, Any]:
        offsets = self.offsets.items()
        return {x: tensors.carve(arena, at, x.dtype, self.shapes[x]) for x, at in offsets}


class Captured:
    """One graph, or two if the host must hear of faults that the first may report."""

    def __init__(
        self,
        launches: Launches,
        choices: Sequence[Choice],
        ranges: Ranges,
        given: Tensors,
        layout: Layout,
        arena: Any,
    ) -> None:
        """A tensor of `given` is used where it is, unless the layout has room for a copy."""
        segment, own = launches.segment, layout.carved(arena)
        planned = {**given, **own}
        live, scratch, results = dict(planned), arena[layout.scratch :], list[tuple[Value, Any]]()

        def launch(numbers: range) -> None:
            """An output that a library allocates is in the graph's own memory while it lives."""
            for n in numbers:
                output = launches.code.launches[n].values[0]
                live[output] = launches.bound(n, live, scratch, choices[n])()
                live.update({value: planned[value] for value in launches.dying[n]})
            results[:] = [(x, live[x] if x in own else None) for x in segment.results]

        def graph_of(numbers: range) -> list[Work]:
            if any(choices[n].steps for n in numbers):  # PyTorch warns of an empty graph.
                return [launches.hardware.capture(partial(launch, numbers))]
            launch(numbers)
            return []

        fallible = launches.fallible
        head = [*graph_of(range(fallible)), launches.checkpoint.mark] if fallible else []
        self._steps = head + graph_of(range(fallible, len(choices)))
        self._results = results
        """None for one that is updated in the caller's memory."""
        self._varying = {x for x in own if ranges.varies(*x.shape)}
        self._copied = [(slot, x, own[x]) for slot, x in enumerate(launches.fed) if x in own]
        self.arena_bytes = layout.bytes

    def replay(self, inputs: Sequence[Any], sizes: Sizes, placed: Tensors) -> list[Any]:
        varying, pairs, results = self._varying, [], []
        for slot, x, tensor in self._copied:
            pairs.append((_start_of(tensor, x, sizes) if x in varying else tensor, inputs[slot]))
        tensors.fill_all(pairs)
        for step in self._steps:
            step()
        for x, tensor in self._results:
            if tensor is None:
                results.append(placed[x])
            else:
                results.append((_start_of(tensor, x, sizes) if x in varying else tensor).clone())
        return results


def _start_of(tensor: Any, value: Value, sizes: Sizes) -> Any:
    """Return the part of a value's memory that it fills at these sizes."""
    shape = shape_of(value, sizes)
    return tensor.view(-1)[: math.prod(shape)].view(shape)


def _padded(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT
