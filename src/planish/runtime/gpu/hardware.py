"""A GPU's modules, streams and CUDA graphs, or the interpreter's stand-ins for them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import triton

from planish.executable.gpu.candidates import Matrix, Routine, TritonSource
from planish.executable.gpu.libraries import Attention, Convolution, LibraryCall, Matmul
from planish.executable.gpu.target import H100, Target
from planish.runtime.gpu import cublas, cudnn, modules
from planish.runtime.gpu.triton_cache import our_cache
from planish.system.timing import seconds_of

Launcher = Callable[[int, Sequence[Any], Sequence[int | Matrix]], None]
"""Launches so many programs, with these tensors, sizes and matrices, on the current stream."""
Step = Callable[[list[Any]], None]
"""A launch that takes a kernel's tensors. It may put a new one in the place of its output."""
Work = Callable[[], Any]

_capturing = threading.Lock()


def in_turn(*works: Work) -> Work:
    return lambda: [work() for work in works]


class Hardware:
    """This one runs everything at once, in Triton's interpreter."""

    def __init__(self) -> None:
        self.place = torch.device("cpu")
        self.model = "interpreter"
        self.target = replace(H100, processors=8, interpreted=True)

    def prepare(self, images: Mapping[TritonSource, bytes]) -> None:
        """Do for all of these at once what `load` would do for one at a time."""

    def load(self, routine: Routine, image: bytes) -> Launcher:
        from planish.runtime.gpu.interpreter import Interpreted

        return Interpreted(routine.source)

    def capture(self, work: Work) -> Work:
        """Return a quick way to launch the same kernels again, on the same addresses."""
        return work

    def capture_marking(self, head: Work, checkpoint: Timeline, tail: Work) -> Work:
        """Like `capture`, for two series of launches with a mark between them."""
        return in_turn(self.capture(head), checkpoint.mark, self.capture(tail))

    def library_step(self, call: LibraryCall) -> Step:
        """It, or the step, raises RuntimeError if the library cannot make the call."""
        from planish.runtime.gpu.interpreter import imitate

        return partial(imitate, call)

    def seconds(self, trials: Sequence[Sequence[Work]]) -> list[float]:
        """Return how long each series of launches takes. They may be made many times."""
        return [sum(map(seconds_of, works)) for works in trials]

    def words_on_host(self, count: int, dtype: Any) -> Any:
        """Return zeros that both kernels and the host can read and write."""
        return torch.zeros(count, dtype=dtype, device="cpu")

    def outlive(self, owner: object, words: Any) -> None:
        """Keep words on the host for the kernels that are still queued when their owner goes."""

    def timeline(self) -> Timeline:
        return Timeline()


class Timeline:
    """Orders the calls that use some memory, whatever their streams."""

    def follow(self, memory: Iterable[Any]) -> bool:
        """Make the current stream wait for the last mark. Tell whether that was on another."""
        return False

    def mark(self) -> None:
        """Note how far the current stream has been filled."""

    def wait(self) -> None:
        """Block until the GPU reaches the last mark."""


class Card(Hardware):
    def __init__(self, number: int) -> None:
        self.place = torch.device("cuda", number)
        self.model = torch.cuda.get_device_name(number)
        with torch.cuda.device(number), our_cache():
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
        self._modules = weakref.WeakValueDictionary[tuple[TritonSource, bool], modules.Module]()
        self._unused: list[Any] = []
        self._unused_words: list[Any] = []

    def prepare(self, images: Mapping[TritonSource, bytes]) -> None:
        """Also frees what is left of the programs that have gone since the last time."""
        with _capturing:
            count, word_count = len(self._unused), len(self._unused_words)
            if count or word_count:
                with torch.cuda.device(self.place):
                    torch.cuda.synchronize()
                    del self._unused_words[:word_count]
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
        replay: Work = self._graph([work], None).replay
        return replay

    def capture_marking(self, head: Work, checkpoint: Timeline, tail: Work) -> Work:
        if not isinstance(checkpoint, _StreamTimeline) or torch.version.hip:
            return super().capture_marking(head, checkpoint, tail)
        replay: Work = self._graph([head, checkpoint.event.record, tail], None).replay
        return replay

    def _graph(self, works: Sequence[Work], pool: Any) -> Any:
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.stream(self._capture_stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                for work in works:
                    work()
            finally:
                graph.capture_end()
        return graph

    def library_step(self, call: LibraryCall) -> Step:
        if isinstance(call, Matmul):
            return cublas.MatmulStep(call, self.place)
        if isinstance(call, Convolution):
            return partial(cudnn.convolve, call)
        assert isinstance(call, Attention)
        return cudnn.AttentionStep(call)

    def seconds(self, trials: Sequence[Sequence[Work]]) -> list[float]:
        """Each time is the least of several, which leaves out the GPU's other users.

        The trials take turns, for a GPU under load slows its clock as it goes.
        """
        reserved, graphs = torch.cuda.memory_reserved(self.place), list[Any]()
        for works in trials:
            graphs.append(self._graph(works, graphs[0].pool() if graphs else None))
        stream = torch.cuda.current_stream(self.place)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(4 * len(graphs))]
        for number, mark in enumerate(marks):
            graphs[number % len(graphs)].replay()
            mark.record(stream)
        marks[-1].synchronize()
        times = [*map(torch.cuda.Event.elapsed_time, marks, marks[1:])][len(graphs) - 1 :]
        graphs.clear()
        if torch.cuda.memory_reserved(self.place) > reserved:
            with _capturing:
                torch.cuda.empty_cache()  # What libraries took during the captures.
        return [min(times[n :: len(trials)]) / 1000 for n in range(len(trials))]

    def words_on_host(self, count: int, dtype: Any) -> Any:
        return torch.zeros(count, dtype=dtype, device="cpu", pin_memory=True)

    def outlive(self, owner: object, words: Any) -> None:
        weakref.finalize(owner, self._unused_words.append, words)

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
        # A graph can record an external event for the host to wait on. ROCm has none.
        self.event = self._stream.record_event(torch.cuda.Event(external=not torch.version.hip))

    def follow(self, memory: Iterable[Any]) -> bool:
        if self._current_handle(self._number) == self._handle:
            return False
        self._stream = torch.cuda.current_stream(self._number)
        self._handle = self._stream.cuda_stream
        self._stream.wait_event(self.event)
        # Once freed, it must not be handed out again before this stream is done with it.
        for tensor in memory:
            tensor.record_stream(self._stream)
        return True

    def mark(self) -> None:
        self.event.record(self._stream)

    def wait(self) -> None:
        self.event.synchronize()
