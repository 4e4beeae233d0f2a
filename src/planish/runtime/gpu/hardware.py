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

    def capture(self, *steps: Work | Timeline) -> Work:
        """Return a quick way to launch the same kernels again, on the same addresses.

        A timeline among the steps is marked there.
        """
        works = [x.mark if isinstance(x, Timeline) else x for x in steps]
        return lambda: [work() for work in works]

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

    def mark_in_graph(self) -> None:
        """Have the graph that is being captured make a mark at each replay."""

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

    def capture(self, *steps: Work | Timeline) -> Work:
        if torch.version.hip:  # Its graphs cannot record an event, so each step has its own.
            parts = (x if isinstance(x, Timeline) else self._graph([x], None).replay for x in steps)
            return super().capture(*parts)
        works = [x.mark_in_graph if isinstance(x, Timeline) else x for x in steps]
        replay: Work = self._graph(works, None).replay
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
        # In one fixed order, a periodic interruption could hit the same trial each time.
        numbers = [*range(len(graphs))]
        order = (numbers + numbers[::-1]) * 2 + numbers
        marks = [torch.cuda.Event(enable_timing=True) for _ in order]
        for number, mark in zip(order, marks, strict=True):
            graphs[number].replay()
            mark.record(stream)
        marks[-1].synchronize()
        times = zip(order[1:], map(torch.cuda.Event.elapsed_time, marks, marks[1:]), strict=True)
        least = dict(sorted(times, reverse=True))
        graphs.clear()
        if torch.cuda.memory_reserved(self.place) > reserved:
            with _capturing:
                torch.cuda.empty_cache()  # What libraries took during the captures.
        return [least[number] / 1000 for number in numbers]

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
        self._mark = self._stream.record_event(torch.cuda.Event(external=not torch.version.hip))

    def follow(self, memory: Iterable[Any]) -> bool:
        if self._current_handle(self._number) == self._handle:
            return False
        self._stream = torch.cuda.current_stream(self._number)
        self._handle = self._stream.cuda_stream
        self._stream.wait_event(self._mark)
        # Once freed, it must not be handed out again before this stream is done with it.
        for tensor in memory:
            tensor.record_stream(self._stream)
        return True

    def mark(self) -> None:
        self._mark.record(self._stream)

    def mark_in_graph(self) -> None:
        self._mark.record()

    def wait(self) -> None:
        self._mark.synchronize()
