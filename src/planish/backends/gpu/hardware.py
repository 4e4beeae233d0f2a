"""A GPU's kernels, streams and graphs, or the interpreter's stand-ins for them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from planish.backends.gpu import build
from planish.errors import DeviceError
from planish.executable.gpu.candidates import Matrix, Source
from planish.executable.gpu.target import H100, Target

Binary = Callable[[int, Sequence[Any], Sequence[int | Matrix]], None]
"""Launches so many programs, with these tensors, sizes and matrices, on the current stream."""
Work = Callable[[], None]

_capturing = threading.Lock()
_LAUNCHES_PER_TIMING = 8


def take(steps: Sequence[Work]) -> None:
    for step in steps:
        step()


class Hardware:
    """This one runs everything at once, in Triton's interpreter."""

    def __init__(self) -> None:
        self.place = torch.device("cpu")
        self.model = "interpreter"
        self.target = Target(H100.backend, H100.arch, 32, 8, H100.shared_bytes, interpreted=True)

    def compile(self, sources: Sequence[Source]) -> Sequence[bytes]:
        """Return an image of each, for `load`."""
        return [b""] * len(sources)

    def load(self, images: Mapping[Source, bytes]) -> Sequence[Binary]:
        from planish.backends.gpu.interpreted import Interpreted

        return [Interpreted(source) for source in images]

    def record(self, steps: Sequence[Work]) -> Work:
        """Return a quick way to launch the same kernels again, on the same addresses."""
        return partial(take, steps)

    def seconds(self, work: Work) -> float:
        """Return how long some launches take, which may be made many times."""
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def words_on_host(self, count: int) -> Any:
        """Return zeros that kernels can write, and that the host can read once they are done."""
        return torch.zeros(count, dtype=torch.int32, device="cpu")

    def timeline(self) -> Timeline:
        return Timeline()


class Timeline:
    """Orders the calls that use some memory, whatever their streams."""

    def follow(self, memory: Iterable[Any]) -> None:
        """Make the current stream wait for the last mark."""

    def mark(self) -> None:
        """Note how far the current stream has been filled."""

    def wait(self) -> None:
        """Block until the GPU reaches the last mark."""


class Card(Hardware):
    def __init__(self, number: int) -> None:
        self.place = torch.device("cuda", number)
        self.model = torch.cuda.get_device_name(number)
        with torch.cuda.device(number), build.our_cache():
            gpu = triton.runtime.driver.active.get_current_target()
            facts = triton.runtime.driver.active.utils.get_device_properties(number)
        self.target = Target(
            gpu.backend,
            gpu.arch,
            gpu.warp_size,
            processors=facts["multiprocessor_count"],
            shared_bytes=facts["max_shared_mem"],
        )
        # Of high priority only so that it is not one of the pooled streams that callers get.
        self._recording_stream = torch.cuda.Stream(self.place, priority=-1)

    def compile(self, sources: Sequence[Source]) -> Sequence[bytes]:
        return build.compile_all(sources, self.target)

    def load(self, images: Mapping[Source, bytes]) -> Sequence[Binary]:
        kernels = [build.opened(source, image, self.target) for source, image in images.items()]
        with build.our_cache():
            build.build_launchers(kernels)
            return [*map(self._loaded, kernels)]

    def _loaded(self, kernel: Any) -> Binary:
        if kernel.metadata.shared > self.target.shared_bytes:
            needed = f"{kernel.metadata.shared} bytes of shared memory"
            raise DeviceError(f"a kernel needs {needed}, which is more than a {self.model} has")
        with torch.cuda.device(self.place):
            kernel[1, 1, 1]  # Loads the module, which cannot be done during a capture.

        def launch(programs: int, tensors: Sequence[Any], rest: Sequence[int | Matrix]) -> None:
            pointers = [tensor.data_ptr() for tensor in tensors]
            others = [_described(x, tensors) if isinstance(x, Matrix) else x for x in rest]
            with torch.cuda.device(self.place):
                kernel[programs, 1, 1](*pointers, *others)

        return launch

    def record(self, steps: Sequence[Work]) -> Work:
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.stream(self._recording_stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                take(steps)
            finally:
                graph.capture_end()
        replay: Work = graph.replay
        return replay

    def seconds(self, work: Work) -> float:
        """The least of several tries, which leaves out the GPU's other users."""
        replay = self.record([work] * _LAUNCHES_PER_TIMING)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        for mark in marks:
            replay()
            mark.record(torch.cuda.current_stream(self.place))
        marks[-1].synchronize()
        milliseconds: float = min(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))
        return milliseconds / 1000 / _LAUNCHES_PER_TIMING

    def words_on_host(self, count: int) -> Any:
        return torch.zeros(count, dtype=torch.int32, device="cpu", pin_memory=True)

    def timeline(self) -> Timeline:
        return _StreamTimeline(self.place.index)


def _described(matrix: Matrix, tensors: Sequence[Any]) -> Any:
    base = tensors[matrix.slot].view(-1)[matrix.start :]
    shape, strides = [matrix.rows, matrix.columns], [matrix.stride, 1]
    return TensorDescriptor(base, shape, strides, list(matrix.block))


class _StreamTimeline(Timeline):
    def __init__(self, number: int) -> None:
        self._number = number
        self._current_handle = triton.runtime.driver.active.get_current_stream
        self._stream = torch.cuda.current_stream(number)
        self._mark = self._stream.record_event()

    def follow(self, memory: Iterable[Any]) -> None:
        if self._current_handle(self._number) != self._stream.cuda_stream:
            self._stream = torch.cuda.current_stream(self._number)
            self._stream.wait_event(self._mark)
            # Once freed, it must not be handed out again before this stream is done with it.
            for tensor in memory:
                tensor.record_stream(self._stream)

    def mark(self) -> None:
        self._mark.record(self._stream)

    def wait(self) -> None:
        self._mark.synchronize()
