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
from planish.ir import dims
from planish.ir.dtypes import DType
from planish.ir.graph import Segment
from planish.runtime.device import Sizes, Tensors
from planish.runtime.gpu import tensors
from planish.runtime.gpu.autotune import Choice
from planish.runtime.gpu.hardware import Hardware, Work
from planish.runtime.gpu.launches import Launches, Shapes, shape_of
from planish.runtime.state import when_copied

MOST_SHAPES = 32
"""How many CUDA graphs a segment keeps. They share one arena."""
SMALL_CALLS = 16
"""After this many in a row that need under a quarter of the arena, it is given back."""
SMALL_ARENA = 64 << 20
"""One of fewer bytes is always kept."""
_FEWEST_LAUNCHES = 3
"""For fewer, a graph saves less than its copies of inputs and results cost."""
_ALIGNMENT = 256


@dataclass
class _Captured:
    """The CUDA graphs for one set of sizes, and the memory that they use."""

    steps: list[Work]
    copied: dict[int, Any]
    """Where each input that is not read in place is copied to."""
    results: list[Any]
    """None for one that is updated in the caller's memory."""
    arena_bytes: int


@dataclass
class _Shape:
    """What is kept for one set of sizes."""

    choices: list[Choice]
    addresses: list[int | None] = field(default_factory=list)
    """Where each input has always been. A graph reads it there; one that has moved is copied."""
    captured: _Captured | None = None
    made: Shapes | None = None
    """The values that a call allocates, if it has too few launches for a graph."""
    thread: threading.local = field(default_factory=threading.local)

    @property
    def can_replay(self) -> bool:
        """PyTorch plans cuDNN's calls for each thread, and cannot do so during a capture."""
        if self.captured or hasattr(self.thread, "has_run"):
            return True
        calls = (x.candidate.call for x in self.choices if x.candidate)
        return all(isinstance(call, Matmul | None) for call in calls)


class GpuRunner:
    def __init__(self, segment: Segment, code: GpuCode, weights: Tensors, gpu: Hardware) -> None:
        self.segment, self.code, self.hardware = segment, code, gpu
        self.place = place = gpu.place
        self.launches = Launches(segment, code, weights, gpu)
        self.fed = self.launches.fed
        self.shapes: OrderedDict[tuple[int, ...], _Shape] = OrderedDict()
        self.arena, self.small_calls = tensors.empty(DType.uint8, [0], place), 0
        self.fallible = self.launches.fallible
        self.lock, self.timeline = threading.Lock(), gpu.timeline()
        self.checkpoint = self.launches.checkpoint
        types = enumerate(value.dtype for value in segment.results)
        self.host_results = [(n, dtype) for n, dtype in types if dtype not in tensors.TORCH_TYPES]

    def __call__(self, given: Tensors, sizes: Sizes) -> Sequence[Any]:
        return self.for_sizes(sizes)([given[value] for value in self.fed])

    def for_sizes(self, sizes: Sizes) -> Callable[[Sequence[Any]], list[Any]]:
        sizes = when_copied(self.segment.states, sizes)
        return partial(self._call, self._key(sizes), sizes, {})

    def in_place(self, given: Tensors, sizes: Sizes, buffers: Tensors) -> Sequence[Any]:
        """A CUDA graph writes to fixed addresses, so those of the state are part of its key."""
        placed = {value: buffers[value] for value in self.segment.results if value in buffers}
        key = (*self._key(sizes), *[x.data_ptr() for x in placed.values()])
        inputs = [buffers[value] if value in buffers else given[value] for value in self.fed]
        return self._call(key, sizes, placed, inputs)

    def _key(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple([sizes[symbol] for symbol in self.segment.parameters])

    def _call(
        self, key: tuple[int, ...], sizes: Sizes, placed: Tensors, inputs: Sequence[Any]
    ) -> list[Any]:
        """`placed` has the results whose memory is the caller's."""
        with self.lock:
            self.timeline.follow(self._memory())
            if self.fallible:
                self.checkpoint.follow(())
            try:
                results = self._run(key, inputs, sizes, placed)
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
            self.timeline.follow(self._memory())
            inputs = [given[value] for value in self.fed]
            return self.launches.time_nodes(inputs, when_copied(self.segment.states, sizes))

    def choices(self, sizes: Sizes) -> list[str]:
        names = [""] * (self.code.launches[-1].node + 1)
        shape = self.shapes[self._key(when_copied(self.segment.states, sizes))]
        for launch, choice in zip(self.code.launches, shape.choices, strict=True):
            names[launch.node] = choice.candidate.name if choice.candidate else ""
        return names

    def _memory(self) -> Iterator[Any]:
        yield from (self.arena, *self.launches.weights.values())

    def _run(
        self, key: tuple[int, ...], inputs: Sequence[Any], sizes: Sizes, placed: Tensors
    ) -> list[Any]:
        shape = self.shapes.get(key)
        if shape is not None and shape.made is not None:
            self.shapes.move_to_end(key)
            return self.launches.again(shape.choices, inputs, shape.made, placed)
        if shape is not None and shape.can_replay:
            self.shapes.move_to_end(key)
            results = self._replay(shape, inputs, sizes, placed)
        else:
            shape = shape or _Shape([])
            results = self.launches.step_through(shape.choices, inputs, sizes, placed)
            if len(shape.choices) < _FEWEST_LAUNCHES:
                made = [
                    x for x in (*self.segment.offsets, *self.segment.results) if x not in placed
                ]
                shape.made = {value: shape_of(value, sizes) for value in made}
            shape.addresses, shape.thread.has_run = _addresses(inputs), True
            self.shapes[key] = shape
            if len(self.shapes) > MOST_SHAPES:
                self.shapes.popitem(last=False)
        if len(self.shapes) > 1:
            self._shrink(shape.captured.arena_bytes if shape.captured else 0)
        return results

    def _replay(
        self, shape: _Shape, inputs: Sequence[Any], sizes: Sizes, placed: Tensors
    ) -> list[Any]:
        addresses = _addresses(inputs)
        for slot in shape.captured.copied if shape.captured else ():
            addresses[slot] = None
        if addresses != shape.addresses:
            pairs = zip(addresses, shape.addresses, strict=True)
            shape.addresses, shape.captured = [a if a == b else None for a, b in pairs], None
        if (captured := shape.captured) is None:
            with torch.inference_mode(False):  # Or a later call, outside it, could not write.
                captured = shape.captured = self._capture(shape, inputs, sizes, placed)
        for slot, tensor in captured.copied.items():
            tensors.fill(tensor, inputs[slot])
        for step in captured.steps:
            step()
        made = zip(self.segment.results, captured.results, strict=True)
        return [placed[value] if result is None else result.clone() for value, result in made]

    def _capture(
        self, shape: _Shape, inputs: Sequence[Any], sizes: Sizes, placed: Tensors
    ) -> _Captured:
        """The arena holds inner values, then results, copies of inputs, and scratch."""
        copied = [slot for slot, address in enumerate(shape.addresses) if address is None]
        offsets = {value: dims.evaluate(at, sizes) for value, at in self.segment.offsets.items()}
        end = dims.evaluate(self.segment.arena_bytes, sizes)
        made = [value for value in self.segment.results if value not in placed]
        for value in (*made, *(self.fed[slot] for slot in copied)):
            offsets[value] = end
            end += _padded(dims.evaluate(value.size, sizes) * value.dtype.itemsize)
        needed = end + _padded(max(choice.scratch_bytes for choice in shape.choices))
        if needed > len(self.arena):
            self._replace_arena(needed)
        planned = self.launches.given(inputs, placed)
        for value, offset in offsets.items():
            planned[value] = tensors.carve(self.arena, offset, value.dtype, shape_of(value, sizes))
        live, scratch, results = dict(planned), self.arena[end:], list[Any]()

        def launch(numbers: range) -> None:
            """An output that a library allocates is in the graph's own memory while it lives."""
            for n in numbers:
                output = self.code.launches[n].values[0]
                live[output] = self.launches.bound(n, live, scratch, shape.choices[n])()
                live.update({value: planned[value] for value in self.launches.dying[n]})
            results[:] = [None if x in placed else live[x] for x in self.segment.results]

        def graph_of(numbers: range) -> list[Work]:
            if any(shape.choices[n].steps for n in numbers):  # PyTorch warns of an empty graph.
                return [self.hardware.capture(partial(launch, numbers))]
            launch(numbers)
            return []

        head = [*graph_of(range(self.fallible)), self.checkpoint.mark] if self.fallible else []
        steps = head + graph_of(range(self.fallible, len(shape.choices)))
        return _Captured(steps, {slot: planned[self.fed[slot]] for slot in copied}, results, needed)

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


def _addresses(inputs: Sequence[Any]) -> list[int | None]:
    """A NumPy array has none on the GPU."""
    return [None if isinstance(x, tensors.ON_HOST) else x.data_ptr() for x in inputs]


def _padded(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT
