"""Runs a segment: kernel by kernel the first time a shape is seen, and then as one CUDA graph."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from planish.executable.gpu.code import GpuCode
from planish.executable.gpu.libraries import Matmul
from planish.ir.dtypes import DType
from planish.ir.expr import Value
from planish.ir.graph import Segment
from planish.runtime.device import Sizes, Tensors
from planish.runtime.gpu import tensors
from planish.runtime.gpu.capture import Captured, Layout
from planish.runtime.gpu.hardware import Hardware
from planish.runtime.gpu.launches import Launches, Shapes, shape_of
from planish.runtime.gpu.mailbox import Mailbox
from planish.runtime.gpu.ranges import Ranges, limits_of
from planish.runtime.gpu.trials import Choice
from planish.runtime.state import when_copied

MOST_SHAPES = 32
"""How many CUDA graphs a segment keeps. They share one arena."""
SMALL_CALLS = 16
"""After this many in a row that need under a quarter of the arena, it is given back."""
SMALL_ARENA = 64 << 20
"""One of fewer bytes is always kept."""
_FEWEST_LAUNCHES = 3
"""For fewer, a graph saves less than its copies of inputs and results cost."""

Key = tuple[object, ...]


@dataclass
class _Shape:
    """What is kept for one set of sizes, or for all the lengths of a donated cache."""

    ranges: Ranges
    choices: list[Choice] = field(default_factory=list)
    addresses: dict[int, int] = field(default_factory=dict)
    """Of the inputs that have never moved. A graph reads them there."""
    copied: list[Value] = field(default_factory=list)
    """The inputs that have moved, or were on the host. A graph reads a copy."""
    captured: Captured | None = None
    made: Shapes | None = None
    """The values that a call allocates, if it has too few launches for a graph."""
    thread: threading.local = field(default_factory=threading.local)

    @property
    def can_capture(self) -> bool:
        """PyTorch plans cuDNN's calls for each thread, and cannot do so during a capture."""
        if hasattr(self.thread, "has_run"):
            return True
        calls = (x.candidate.call for x in self.choices if x.candidate)
        return all(isinstance(call, Matmul | None) for call in calls)


class GpuRunner:
    def __init__(self, segment: Segment, code: GpuCode, weights: Tensors, gpu: Hardware) -> None:
        self.segment, self.code, self.hardware = segment, code, gpu
        self.place = place = gpu.place
        self.launches = Launches(segment, code, weights, gpu)
        self.fed = self.launches.fed
        self.shapes: OrderedDict[Key, _Shape] = OrderedDict()
        self.arena, self.small_calls = tensors.empty(DType.uint8, [0], place), 0
        self.mailbox: Mailbox | None = None
        self.fallible = self.launches.fallible
        self.lock, self.timeline = threading.Lock(), gpu.timeline()
        self.checkpoint = self.launches.checkpoint
        types = enumerate(value.dtype for value in segment.results)
        self.host_results = [(n, dtype) for n, dtype in types if dtype not in tensors.TORCH_TYPES]

    def __call__(self, given: Tensors, sizes: Sizes) -> Sequence[Any]:
        return self.for_sizes(sizes)([given[value] for value in self.fed])

    def for_sizes(self, sizes: Sizes) -> Callable[[Sequence[Any]], list[Any]]:
        sizes = when_copied(self.segment.states, sizes)
        return partial(self._call, self._key(sizes), Ranges(sizes), {})

    def in_place(self, sizes: Sizes, buffers: Tensors) -> Callable[[Tensors], list[Any]]:
        """A CUDA graph writes to fixed addresses, so those of the state are part of its key."""
        placed = {value: buffers[value] for value in self.segment.results if value in buffers}
        ranges = Ranges(sizes, limits_of(self.code.lengths, self.segment.states, sizes))
        shared = self._key({**sizes, **ranges.limits}), *ranges.limits
        known = [*map(buffers.get, self.fed)]
        others = [(slot, value) for slot, value in enumerate(self.fed) if value not in buffers]

        def call(given: Tensors) -> list[Any]:
            inputs = known.copy()
            for slot, value in others:
                inputs[slot] = given[value]
            key = *shared, *map(torch.Tensor.data_ptr, placed.values())
            return self._call(key, ranges, placed, inputs)

        return call

    def _key(self, sizes: Sizes) -> Key:
        return tuple([sizes[symbol] for symbol in self.segment.parameters])

    def _call(self, key: Key, ranges: Ranges, placed: Tensors, inputs: Sequence[Any]) -> list[Any]:
        """`placed` has the results whose memory is the caller's."""
        with self.lock:
            self._follow()
            try:
                if self.code.lengths:
                    self.launches.send_lengths(ranges.sizes)
                results = self._run(key, inputs, ranges, placed)
            except torch.OutOfMemoryError as error:
                self.checkpoint.mark()
                self.checkpoint.wait()
                self.launches.clear_faults()
                raise tensors.out_of_memory(error) from None
            finally:
                self.timeline.mark()
            for place, dtype in self.host_results:
                results[place] = tensors.on_host(results[place], dtype)
            if self.fallible:
                self.checkpoint.wait()
                self.launches.raise_any_fault(results)
        return results

    def time_nodes(self, given: Tensors, sizes: Sizes) -> list[float]:
        with self.lock, tensors.reporting_memory():
            self._follow()
            inputs = [given[value] for value in self.fed]
            return self.launches.time_nodes(inputs, when_copied(self.segment.states, sizes))

    def choices(self, sizes: Sizes) -> list[str]:
        names = [""] * (self.code.launches[-1].node + 1)
        shape = self.shapes[self._key(when_copied(self.segment.states, sizes))]
        for launch, choice in zip(self.code.launches, shape.choices, strict=True):
            names[launch.node] = choice.candidate.name if choice.candidate else ""
        return names

    def _follow(self) -> None:
        if self.timeline.follow(self._memory()):
            self.checkpoint.follow(())

    def _memory(self) -> Iterator[Any]:
        yield from (self.arena, self.launches.lengths, *self.launches.weights.values())
        if self.mailbox:
            yield self.mailbox.memory

    def _run(self, key: Key, inputs: Sequence[Any], ranges: Ranges, placed: Tensors) -> list[Any]:
        if (shape := self.shapes.get(key)) is None:
            shape = _Shape(ranges)
            results = self._first(shape, inputs, placed)
            self.shapes[key] = shape
            if len(self.shapes) > MOST_SHAPES:
                self.shapes.popitem(last=False)
        elif shape.made is not None:
            results = self.launches.again(shape.choices, inputs, shape.made, placed)
        elif shape.captured or shape.can_capture:
            results = self._captured(shape, inputs, placed).replay(inputs, ranges.sizes, placed)
        else:
            results = self.launches.step_through(shape.choices, inputs, ranges, placed)
            shape.thread.has_run = True
        if len(self.shapes) > 1:
            self.shapes.move_to_end(key)
            self._shrink(shape.captured.arena_bytes if shape.captured else 0)
        return results

    def _first(self, shape: _Shape, inputs: Sequence[Any], placed: Tensors) -> list[Any]:
        results = self.launches.step_through(shape.choices, inputs, shape.ranges, placed)
        segment, shape.thread.has_run = self.segment, True
        if len(shape.choices) < _FEWEST_LAUNCHES and not shape.ranges.limits:
            made = (x for x in (*segment.offsets, *segment.results) if x not in placed)
            shape.made = {value: shape_of(value, shape.ranges.sizes) for value in made}
        in_key = {old for state in segment.states for old, new in state.pairs if new in placed}
        for slot, (value, x) in enumerate(zip(self.fed, inputs, strict=True)):
            if isinstance(x, tensors.ON_HOST):
                shape.copied.append(value)
            elif value not in in_key:
                shape.addresses[slot] = x.data_ptr()
        return results

    def _captured(self, shape: _Shape, inputs: Sequence[Any], placed: Tensors) -> Captured:
        for slot, address in [*shape.addresses.items()]:
            if isinstance(x := inputs[slot], tensors.ON_HOST) or x.data_ptr() != address:
                del shape.addresses[slot]
                shape.copied.append(self.fed[slot])
                shape.captured = None
        if shape.captured is None:
            with torch.inference_mode(False):  # Or a later call, outside it, could not write.
                shape.captured = self._capture(shape, inputs, placed)
        return shape.captured

    def _capture(self, shape: _Shape, inputs: Sequence[Any], placed: Tensors) -> Captured:
        made = [value for value in self.segment.results if value not in placed]
        layout = Layout(self.launches, [*made, *shape.copied], shape.ranges, shape.choices)
        if layout.bytes > len(self.arena):
            self._replace_arena(layout.bytes)
        given = self.launches.given(inputs, placed)
        if self.mailbox is None:
            most_jobs = len(self.fed) + len(self.segment.results)
            self.mailbox = Mailbox(self.code, self.hardware, most_jobs)
        memory = layout, self.arena, self.mailbox
        return Captured(self.launches, shape.choices, shape.ranges, given, *memory)

    def _shrink(self, needed: int) -> None:
        is_small = self.arena.numel() > max(4 * needed, SMALL_ARENA)
        self.small_calls = self.small_calls + 1 if is_small else 0
        if self.small_calls >= SMALL_CALLS:
            self._replace_arena(0)

    def _replace_arena(self, count: int) -> None:
        for shape in self.shapes.values():
            shape.captured = None
        self.arena = self.arena.new_empty(0)  # Free the old one first.
        self.arena = self.arena.new_empty(count)
