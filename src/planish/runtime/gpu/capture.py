"""Captures a segment's launches as a CUDA graph on an arena, and replays it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from planish.ir.expr import Value
from planish.runtime.device import Sizes, Tensors
from planish.runtime.gpu import tensors
from planish.runtime.gpu.launches import Launches, shape_of
from planish.runtime.gpu.mailbox import Mailbox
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
    """One graph, which also copies the inputs that move and the results."""

    def __init__(
        self,
        launches: Launches,
        choices: Sequence[Choice],
        ranges: Ranges,
        given: Tensors,
        layout: Layout,
        arena: Any,
        mailbox: Mailbox,
    ) -> None:
        """A tensor of `given` is used where it is, unless the layout has room for a copy."""
        segment, own = launches.segment, layout.carved(arena)
        planned, made = {**given, **own}, [x for x in segment.results if x in own]
        live, scratch = dict(planned), arena[layout.scratch :]
        self._copied = [(slot, x, own[x]) for slot, x in enumerate(launches.fed) if x in own]
        self._results = [(x, own.get(x)) for x in segment.results]
        """None for one that is updated in the caller's memory."""

        def launch(numbers: range) -> None:
            """An output that a library allocates is in the graph's own memory while it lives."""
            for n in numbers:
                output = launches.code.launches[n].values[0]
                live[output] = launches.bound(n, live, scratch, choices[n])()
                if output in made and live[output] is not own[output]:
                    live[output] = own[output].copy_(live[output])
                live.update({value: planned[value] for value in launches.dying[n]})

        def head() -> None:
            mailbox.receive()
            mailbox.copy(0, [tensor.nbytes for *_, tensor in self._copied])
            launch(range(launches.fallible))

        def tail() -> None:
            launch(range(launches.fallible, len(choices)))
            mailbox.copy(len(self._copied), [own[x].nbytes for x in made])

        checkpoint = [launches.checkpoint] if launches.fallible else []
        self._replay = launches.hardware.capture(head, *checkpoint, tail)
        self._varying = {x for x in own if ranges.varies(*x.shape)}
        self._send, self.arena_bytes = mailbox.send, layout.bytes

    def replay(self, inputs: Sequence[Any], sizes: Sizes, placed: Tensors) -> list[Any]:
        varying, jobs, results = self._varying, list[int](), []
        for slot, x, tensor in self._copied:
            if isinstance(source := inputs[slot], tensors.ON_HOST):
                array = np.asarray(source)
                tensors.fill(_start_of(tensor, x, sizes) if x in varying else tensor, array)
                jobs += 0, 0, 0
            else:
                jobs += source.data_ptr(), tensor.data_ptr(), source.nbytes
        for x, tensor in self._results:
            if tensor is None:
                results.append(placed[x])
            else:
                new = torch.empty_like(_start_of(tensor, x, sizes) if x in varying else tensor)
                jobs += tensor.data_ptr(), new.data_ptr(), new.nbytes
                results.append(new)
        self._send(jobs, self._replay)
        return results


def _start_of(tensor: Any, value: Value, sizes: Sizes) -> Any:
    """Return the part of a value's memory that it fills at these sizes."""
    shape = shape_of(value, sizes)
    return tensor.view(-1)[: math.prod(shape)].view(shape)


def _padded(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT
