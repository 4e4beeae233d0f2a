"""A GPU's kernels, streams and graphs, or the interpreter's stand-ins for them."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton

from planish.backends.gpu import build
from planish.backends.gpu.target import H100, Target
from planish.backends.gpu.writer import Source

Binary = Callable[[int, Sequence[Any], Sequence[int]], None]
"""Launches so many programs, with these tensors and sizes, on the current stream."""
Work = Callable[[], None]

_capturing = threading.Lock()
_LAUNCHES_PER_TIMING = 8


class Hardware:
    """This one runs everything at once, in Triton's interpreter."""

    def __init__(self) -> None:
        self.place = torch.device("cpu")
        self.model = "interpreter"
        self.target = Target(H100.backend, H100.arch, 32, 8, H100.shared_bytes, interpreted=True)

    def load(self, sources: Sequence[Source]) -> Sequence[Binary]:
        from planish.backends.gpu.interpreted import Interpreted

        return [Interpreted(source) for source in sources]

    def record(self, work: Work) -> Work:
        """Return a quick way to launch the same kernels again, on the same addresses."""
        return work

    def seconds(self, work: Work) -> float:
        """Return how long some launches take, which may be made many times."""
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def words_on_host(self, count: int) -> Any:
        """Return zeros that kernels can write, and that the host can read after `finish`."""
        return torch.zeros(count, dtype=torch.int32)

    def finish(self) -> None:
        """Wait for the current stream."""

    def turns(self) -> Turns:
        return Turns()


class Turns:
    """Lets one call at a time use some memory, whatever its thread and its stream."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def take(self, *memory: Any) -> Iterator[None]:
        with self._lock:
            yield


class Card(Hardware):
    def __init__(self, number: int) -> None:
        self.place = torch.device("cuda", number)
        self.model = torch.cuda.get_device_name(number)
        with torch.cuda.device(number):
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

    def load(self, sources: Sequence[Source]) -> Sequence[Binary]:
        return build.compile_all(sources, self.target, self._loaded)

    def _loaded(self, kernel: Any) -> Binary:
        with torch.cuda.device(self.place):
            kernel[1, 1, 1]  # Loads the module, which cannot be done during a capture.

        def launch(programs: int, tensors: Sequence[Any], sizes: Sequence[int]) -> None:
            kernel[programs, 1, 1](*[tensor.data_ptr() for tensor in tensors], *sizes)

        return launch

    def record(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.stream(self._recording_stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        replay: Work = graph.replay
        return replay

    def seconds(self, work: Work) -> float:
        def repeatedly() -> None:
            for _ in range(_LAUNCHES_PER_TIMING):
                work()

        return seconds_of(self.record(repeatedly)) / _LAUNCHES_PER_TIMING

    def words_on_host(self, count: int) -> Any:
        return torch.zeros(count, dtype=torch.int32, pin_memory=True)

    def finish(self) -> None:
        torch.cuda.current_stream(self.place).synchronize()

    def turns(self) -> Turns:
        return _StreamTurns(self.place)


class _StreamTurns(Turns):
    def __init__(self, place: Any) -> None:
        super().__init__()
        self._number = place.index
        self._stream = torch.cuda.current_stream(place)
        self._done = self._stream.record_event()

    @contextlib.contextmanager
    def take(self, *memory: Any) -> Iterator[None]:
        with self._lock, torch.cuda.device(self._number):
            stream = torch.cuda.current_stream(self._number)
            if stream != self._stream:
                stream.wait_event(self._done)
                self._stream = stream
                # Once freed, it must not be handed out again before this stream is done.
                for tensors in memory:
                    for tensor in tensors:
                        tensor.record_stream(stream)
            try:
                yield
            finally:
                self._done.record(stream)


def seconds_of(replay: Work) -> float:
    """Time some work on the current stream. The least of several tries ignores other users."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
    for mark in marks:
        replay()
        mark.record()
    marks[-1].synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / 1000
