"""Runs a segment: kernel by kernel the first time a shape is seen, and then as one CUDA graph."""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from planish.backends.gpu import tensors
from planish.backends.gpu.choices import Call, Choices
from planish.backends.gpu.hardware import Hardware, Work, take
from planish.backends.gpu.lowering.slices import SlicedLaunch
from planish.backends.kernel import Launch
from planish.errors import ExecutionError
from planish.executable.gpu.candidates import AHEAD, LENGTH, Sizes
from planish.ir import dims
from planish.ir.dtypes import DType
from planish.ir.expr import Check, Fault, Value
from planish.ir.graph import Segment
from planish.ir.reductions import anchor_of
from planish.ir.terms import walk
from planish.numerics.precision import NarrowingOverflowError
from planish.runtime.device import Runner

MOST_SHAPES = 32
"""How many graphs a segment keeps. They share one arena, which is as big as the biggest needs."""
_FEWEST_LAUNCHES = 3
"""For fewer, a graph saves less than its copies of inputs and results cost."""
_LAUNCHES_BEFORE_TRIAL = 2
"""Kernels overlap, so a race times each plan after those that it follows in the model."""
_ALIGNMENT = 256
_MOST_BYTES_AHEAD = 12 << 20


@dataclass(frozen=True)
class GpuCode:
    segment: Segment
    launches: Sequence[SlicedLaunch]
    choices: Choices
    hardware: Hardware

    def bind(self, weights: Mapping[Value, Any]) -> Runner:
        with tensors.reporting_memory():
            return _Runner(self, weights)

    def listing(self) -> Sequence[str]:
        texts: dict[object, str] = dict.fromkeys(self.segment.nodes, "")
        for launch in self.launches:
            texts[launch.node] += self.choices.listing(launch.kernel)
        return list(texts.values())


@dataclass
class _Shape:
    """What is kept for one set of sizes."""

    calls: list[Call]
    addresses: list[int | None]
    """Where each input has always been. A graph reads it there; one that has moved is copied."""
    replay: list[Work] | None = None
    copied: dict[int, Any] = field(default_factory=dict)
    results: list[Any] = field(default_factory=list)


class _Runner:
    def __init__(self, code: GpuCode, weights: Mapping[Value, Any]) -> None:
        self.code, self.segment, self.hardware = code, code.segment, code.hardware
        self.place = place = code.hardware.place
        inputs = code.segment.inputs
        self.weights = {v: tensors.on_device(weights[v], place) for v in inputs if v in weights}
        self.fed = [value for value in inputs if value not in weights]
        self.shapes: OrderedDict[tuple[int, ...], _Shape] = OrderedDict()
        self.arena = tensors.empty(DType.uint8, [0], place)
        self.ahead = self._weights_ahead()
        failing = (n for n, launch in enumerate(code.launches, 1) if _can_fail(launch))
        self.fallible = len(code.launches) if self.segment.prepares else max(failing, default=0)
        """A call waits for this many launches, to hear of faults. The rest run on after it."""
        self.faults = self.hardware.words_on_host(len(code.launches))
        self.faults_on_host = self.faults.numpy()
        self.lock, self.timeline = threading.Lock(), self.hardware.timeline()
        self.checkpoint = self.hardware.timeline()

    def _weights_ahead(self) -> list[Any]:
        """Return for each launch the bytes that it should bring into the cache for the next."""
        nothing = tensors.empty(DType.uint8, [0], self.place)
        result = []
        for launch in self.code.launches[1:]:
            is_dense = anchor_of(launch.kernel.body) is not None
            used = [self.weights[v] for v in launch.values if v in self.weights and is_dense]
            biggest = max(used, key=lambda tensor: tensor.nbytes, default=nothing)
            count = min(biggest.nbytes // 16 * 16, _MOST_BYTES_AHEAD)
            result.append(biggest.view(-1).view(torch.uint8)[:count] if count else nothing)
        return [*result, nothing]

    def __call__(self, given: Mapping[Value, Any], sizes: Sizes) -> Sequence[Any]:
        inputs = [given[value] for value in self.fed]
        with self.lock:
            self.timeline.follow(self._memory())
            if self.fallible:
                self.checkpoint.follow(())
            try:
                results = self._run(inputs, sizes)
            except torch.OutOfMemoryError as error:
                self.checkpoint.mark()
                self.checkpoint.wait()
                self.faults_on_host[:] = 0
                raise tensors.out_of_memory(error) from None
            finally:
                self.timeline.mark()
            results = [
                x if value.dtype in tensors.TORCH_TYPES else tensors.on_host(x, value.dtype)
                for value, x in zip(self.segment.results, results, strict=True)
            ]
            if self.fallible:
                self.checkpoint.wait()
                self._raise_any_fault(results)
        return results

    def time_nodes(self, given: Mapping[Value, Any], sizes: Sizes) -> list[float]:
        seconds: dict[object, float] = dict.fromkeys(self.segment.nodes, 0.0)

        def timed(launch: Launch, work: Work) -> None:
            seconds[launch.node] += self.hardware.seconds(work)

        with self.lock, tensors.reporting_memory():
            self.timeline.follow(self._memory())
            self._step_through([], [given[value] for value in self.fed], sizes, timed)
            self.faults_on_host[:] = 0  # A scatter that is repeated may add up to a bad index.
        launched = {launch.node for launch in self.code.launches}
        for source, copy in pairwise(self.segment.nodes):
            if source not in launched:  # One kernel makes both.
                seconds[source] = seconds[copy] = seconds[copy] / 2
        return list(seconds.values())

    def _memory(self) -> Iterator[Any]:
        yield from (self.arena, *self.weights.values())

    def _run(self, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        key = tuple([sizes[symbol] for symbol in self.segment.symbols])
        shape = self.shapes.get(key)
        if shape is not None and len(shape.calls) >= _FEWEST_LAUNCHES:
            self.shapes.move_to_end(key)
            return self._replay(shape, inputs, sizes)
        calls = [] if shape is None else shape.calls
        results = self._step_through(calls, inputs, sizes)
        self.shapes[key] = _Shape(calls, [*map(_address, inputs)])
        if len(self.shapes) > MOST_SHAPES:
            self.shapes.popitem(last=False)
        return results

    def _step_through(
        self,
        calls: list[Call],
        inputs: Sequence[Any],
        sizes: Sizes,
        run: Callable[[Launch, Work], None] = lambda _, work: work(),
    ) -> list[Any]:
        """Each tensor lives only while it is needed. Fills `calls` if it is empty."""
        live = self.weights | dict(zip(self.fed, inputs, strict=True))
        last_use = {value: x for x in self.code.launches for value in x.values}
        results = set(self.segment.results)
        latest: deque[Work] = deque(maxlen=0 if self.segment.prepares else _LAUNCHES_BEFORE_TRIAL)
        for number, launch in enumerate(self.code.launches):
            output = launch.values[0]
            for value in launch.values:
                if value not in live:
                    live[value] = tensors.empty(value.dtype, _shape(value, sizes), self.place)
                live[value] = tensors.on_device(live[value], self.place)
            ready = partial(self._ready, number, live, None)
            if number == len(calls):
                own = {LENGTH: live[output].numel(), AHEAD: len(self.ahead[number])}
                trial = partial(_after, tuple(latest), ready)
                known = {**sizes, **own, **launch.arguments}
                calls.append(self.code.choices.call(launch.kernel, known, trial))
            run(launch, work := ready(calls[number]))
            latest.append(work)
            if launch.kernel.kind == "scatter":  # It would add its updates again.
                latest.clear()
            if number + 1 == self.fallible:
                self.checkpoint.mark()
            for value in launch.values:
                if last_use[value] is launch and value not in results:
                    del live[value]
        return [live[value] for value in self.segment.results]

    def _ready(self, number: int, live: Mapping[Value, Any], scratch: Any, call: Call) -> Work:
        if scratch is None:
            scratch = tensors.empty(DType.uint8, [call.scratch_bytes], self.place)
        launch = self.code.launches[number]
        pairs = zip(launch.values, launch.starts, strict=True)
        buffers = [live[v].view(-1)[start:] if start else live[v] for v, start in pairs]
        return partial(call, [*buffers, scratch, self.ahead[number], self.faults[number:]])

    def _replay(self, shape: _Shape, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        for slot, address in enumerate(shape.addresses):
            if address is not None and address != _address(inputs[slot]):
                shape.addresses[slot] = shape.replay = None
        if shape.replay is None:
            with torch.inference_mode(False):  # Or a later call, outside it, could not write.
                shape.replay = self._record(shape, inputs, sizes)
        for slot, tensor in shape.copied.items():
            tensors.fill(tensor, inputs[slot])
        for work in shape.replay:
            work()
        return [result.clone() for result in shape.results]

    def _record(self, shape: _Shape, inputs: Sequence[Any], sizes: Sizes) -> list[Work]:
        """The arena holds inner values, then results, copies of inputs, and scratch."""
        copied = [slot for slot, address in enumerate(shape.addresses) if address is None]
        offsets = {value: dims.evaluate(at, sizes) for value, at in self.segment.offsets.items()}
        end = dims.evaluate(self.segment.arena_bytes, sizes)
        for value in (*self.segment.results, *(self.fed[slot] for slot in copied)):
            offsets[value] = end
            end += _padded(dims.evaluate(value.size, sizes) * value.dtype.itemsize)
        self._reserve(end + _padded(max(call.scratch_bytes for call in shape.calls)))
        live = self.weights | dict(zip(self.fed, inputs, strict=True))
        for value, offset in offsets.items():
            live[value] = tensors.carve(self.arena, offset, value.dtype, _shape(value, sizes))
        steps = [self._ready(n, live, self.arena[end:], call) for n, call in enumerate(shape.calls)]

        shape.copied = {slot: live[self.fed[slot]] for slot in copied}
        shape.results = [live[value] for value in self.segment.results]

        def recorded(part: slice) -> list[Work]:
            launches = any(call.steps for call in shape.calls[part])  # PyTorch warns of none.
            return [self.hardware.record(steps[part])] if launches else []

        head = [*recorded(slice(self.fallible)), self.checkpoint.mark] if self.fallible else []
        return head + recorded(slice(self.fallible, None))

    def _reserve(self, count: int) -> None:
        if count > len(self.arena):
            for shape in self.shapes.values():
                shape.replay, shape.copied, shape.results = None, {}, []
            self.arena = self.arena.new_empty(0)  # Free the old one first.
            self.arena = self.arena.new_empty(count)

    def _raise_any_fault(self, results: Sequence[Any]) -> None:
        """The first one decides, for it may have caused the rest."""
        words, launches = self.faults_on_host, self.code.launches
        faults = [(Fault(words[n]), launches[n].node.origins) for n in words.nonzero()[0]]
        for fault, origins in faults[:1]:
            words[:] = 0
            if fault is not Fault.overflow:
                raise ExecutionError(fault.describe(origins))
            flagged = [name for kind, names in faults if kind is fault for name in names]
            raise NarrowingOverflowError(flagged, results)


def _after(earlier: Sequence[Work], ready: Callable[[Call], Work], call: Call) -> Work:
    return partial(take, [*earlier, ready(call)])


def _can_fail(launch: Launch) -> bool:
    return any(isinstance(term, Check) for term in walk(launch.kernel.body, launch.kernel.target))


def _address(tensor: Any) -> int | None:
    return None if isinstance(tensor, np.ndarray | np.generic) else int(tensor.data_ptr())


def _shape(value: Value, sizes: Sizes) -> list[int]:
    return [dims.evaluate(dim, sizes) for dim in value.shape]


def _padded(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT
