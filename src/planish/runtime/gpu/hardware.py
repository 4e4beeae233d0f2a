"""A GPU's modules, streams and CUDA graphs, or the interpreter's stand-ins for them."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import triton

from planish.executable.gpu.candidates import Matrix, Routine, Source
from planish.executable.gpu.target import H100, Target
from planish.runtime.gpu import modules

Launcher = Callable[[int, Sequence[Any], Sequence[int | Matrix]], None]
"""Launches so many programs, with these tensors, sizes and matrices, on the current stream."""
Work = Callable[[], object]

_capturing = threading.Lock()


class Hardware:
    """This one runs everything at once, in Triton's interpreter."""

    def __init__(self) -> None:
        self.place = torch.device("cpu")
        self.model = "interpreter"
        self.target = replace(H100, processors=8, interpreted=True)

    def prepare(self, images: Mapping[Source, bytes]) -> None:
        """Do for all of these at once what `load` would do for one at a time."""

    def load(self, routine: Routine, image: bytes) -> Launcher:
        from planish.runtime.gpu.interpreter import Interpreted

        return Interpreted(routine.source)

    def capture(self, work: Work) -> Work:
        """Return a quick way to launch the same kernels again, on the same addresses."""
        return work

    def seconds(self, work: Work, repeats: int = 8) -> float:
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
        with torch.cuda.device(number), modules.our_cache():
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
        self._capture_stream = torch.cuda.Stream(self.place, priority=-1)
        self._modules = weakref.WeakValueDictionary[tuple[Source, bool], modules.Module]()
        self._unused: list[Any] = []

    def prepare(self, images: Mapping[Source, bytes]) -> None:
        """Also unloads the modules of the programs that have gone since the last time."""
        with _capturing:
            if count := len(self._unused):
                with torch.cuda.device(self.place):
                    torch.cuda.synchronize()
                    for _ in range(count):
                        modules.unload(self._unused.pop(0))
        modules.build_launchers(images, self.target)

    def load(self, routine: Routine, image: bytes) -> Launcher:
        key = routine.source, routine.alone
        if (module := self._modules.get(key)) is None:
            kernel = modules.opened(image, self.target, alone=routine.alone)
            module = self._modules[key] = modules.Module(kernel, self.place, self._unused)
        return module

    def capture(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.stream(self._capture_stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        replay: Work = graph.replay
        return replay

    def seconds(self, work: Work, repeats: int = 8) -> float:
        """The least of several tries, which leaves out the GPU's other users."""

        def repeated() -> None:
            for _ in range(repeats):
                work()

        replay = self.capture(repeated)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        for mark in marks:
            replay()
            mark.record(torch.cuda.current_stream(self.place))
        marks[-1].synchronize()
        milliseconds: float = min(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))
        return milliseconds / 1000 / repeats

    def words_on_host(self, count: int) -> Any:
        return torch.zeros(count, dtype=torch.int32, device="cpu", pin_memory=True)

    def timeline(self) -> Timeline:
        return _StreamTimeline(self.place.index)


card = cache(Card)
"""There is one for each GPU, so that programs share their modules."""


class _StreamTimeline(Timeline):
    def __init__(self, number: int) -> None:
        self._number = number
        self._current_handle = triton.runtime.driver.active.get_current_stream
        self._stream = torch.cuda.current_stream(number)
        self._handle = self._stream.cuda_stream
        self._mark = self._stream.record_event()

    def follow(self, memory: Iterable[Any]) -> None:
        if self._current_handle(self._number) != self._handle:
            self._stream = torch.cuda.current_stream(self._number)
            self._handle = self._stream.cuda_stream
            self._stream.wait_event(self._mark)
            # Once freed, it must not be handed out again before this stream is done with it.
            for tensor in memory:
                tensor.record_stream(self._stream)

    def mark(self) -> None:
        self._mark.record(self._stream)

    def wait(self) -> None:
        self._mark.synchronize()
