"""Launches a segment's kernels one by one, and reads the faults that they report."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from planish.errors import ExecutionError
from planish.executable.gpu.candidates import AHEAD, LENGTH, LENGTHS
from planish.executable.gpu.code import GpuCode, GpuLaunch
from planish.ir import dims
from planish.ir.dtypes import DType
from planish.ir.expr import Fault, Value
from planish.ir.graph import Segment
from planish.numerics.precision import NarrowingOverflowError
from planish.runtime.device import Sizes, Tensors
from planish.runtime.gpu import tensors
from planish.runtime.gpu.autotune import Autotuner
from planish.runtime.gpu.hardware import Hardware, Work
from planish.runtime.gpu.ranges import Ranges
from planish.runtime.gpu.trials import BoundLaunch, Choice, TuningTrial

_LAUNCHES_BEFORE_TRIAL = 2
_REPEATS = 8
_MOST_BYTES_AHEAD = 12 << 20

Shapes = Mapping[Value, Sequence[int]]


class Launches:
    def __init__(self, segment: Segment, code: GpuCode, weights: Tensors, gpu: Hardware) -> None:
        self.segment, self.code, self.hardware = segment, code, gpu
        self.place = place = gpu.place
        self.autotuner = Autotuner(code, gpu)
        inputs = segment.inputs
        self.weights = {v: tensors.on_device(weights[v], place) for v in inputs if v in weights}
        self.fed = [value for value in inputs if value not in weights]
        self._nothing = tensors.empty(DType.uint8, [0], place)
        self._matrices = [*map(self._matrix_of, code.launches)]
        distinct = (x for x in dict.fromkeys(self._matrices) if x is not None)
        self._trial_weights = [self.weights[x] for x in distinct]
        self.ahead = [*map(self._start_of, self._matrices[1:]), self._nothing]
        """The bytes that each launch should prefetch for the next."""
        last_use = {value: n for n, launch in enumerate(code.launches) for value in launch.values}
        self.dying = [
            {value for value in launch.values if last_use[value] == n}.difference(segment.results)
            for n, launch in enumerate(code.launches)
        ]
        """What each launch is the last to need."""
        failing = (n for n, launch in enumerate(code.launches, 1) if launch.kernel.can_fail)
        self.fallible = len(code.launches) if segment.prepares else max(failing, default=0)
        """A call waits for this many launches, to hear of faults. The rest run on after it."""
        faults = gpu.words_on_host(len(code.launches), torch.int32)
        self.faults, self.faults_on_host = faults.split(1), faults.numpy()
        self._no_faults = bytes(faults.nbytes)
        self.checkpoint = gpu.timeline()
        """It is marked after the last launch that may fail."""
        with torch.inference_mode(False):  # Or a later call, outside it, could not write.
            self.lengths = tensors.empty(DType.int64, [len(code.lengths)], place)

    def send_lengths(self, sizes: Sizes) -> None:
        """Do so before a call's launches, which read them on the device."""
        tensors.fill(self.lengths, np.array([sizes[x] for x in self.code.lengths], np.int64))

    def _matrix_of(self, launch: GpuLaunch) -> Value | None:
        """Return the biggest of the weights that it reads whole."""
        used = [x for x in launch.values if x in self.weights and launch.kernel.is_dense]
        return max(used, key=lambda x: self.weights[x].nbytes, default=None)

    def _start_of(self, matrix: Value | None) -> Any:
        x = self._nothing if matrix is None else self.weights[matrix]
        count = min(x.nbytes // 16 * 16, _MOST_BYTES_AHEAD)
        return x.view(-1).view(torch.uint8)[:count] if count else self._nothing

    def given(self, inputs: Sequence[Any], placed: Tensors) -> dict[Value, Any]:
        """Return the tensors that are there before the first launch."""
        live = self.weights.copy()
        live.update(zip(self.fed, inputs, strict=True))
        live.update(placed)
        return live

    def step_through(
        self,
        choices: list[Choice],
        inputs: Sequence[Any],
        ranges: Ranges,
        placed: Tensors,
        run: Callable[[GpuLaunch, Work], Any] = lambda _, work: work(),
    ) -> list[Any]:
        """Each tensor lives only while it is needed. Fills `choices` if it is empty."""
        live, sizes, chosen = self.given(inputs, placed), ranges.sizes, dict[object, Choice]()
        latest: deque[BoundLaunch] = deque(
            maxlen=0 if self.segment.prepares else _LAUNCHES_BEFORE_TRIAL
        )
        for number, launch in enumerate(self.code.launches):
            for value in launch.values:
                if value not in live:
                    live[value] = tensors.empty(value.dtype, shape_of(value, sizes), self.place)
                live[value] = tensors.on_device(live[value], self.place)
            if not launch.kernel.is_repeatable:
                latest.clear()  # Those launches may read what this one changes.
            if number == len(choices):
                own = self._own_sizes(number, live[launch.values[0]], ranges)
                if (key := (launch.kernel, *own.items())) not in chosen:  # Layers repeat.
                    known = Ranges({**sizes, **own}, ranges.limits)
                    trial = self._trial(number, live, tuple(latest))
                    chosen[key] = self.autotuner.choose(launch.kernel, known, trial)
                choices.append(chosen[key])
            work = self.bound(number, live, None, choices[number])
            live[launch.values[0]] = run(launch, work)
            if launch.kernel.is_repeatable:
                latest.append(work)
            if number + 1 == self.fallible:
                self.checkpoint.mark()
            for value in self.dying[number]:
                del live[value]
        return [live[value] for value in self.segment.results]

    def _trial(self, number: int, live: Tensors, earlier: Sequence[BoundLaunch]) -> TuningTrial:
        def bound(choices: Collection[Choice]) -> list[BoundLaunch]:
            count = max(x.scratch_bytes for x in choices)
            scratch = tensors.empty(DType.uint8, [count], self.place)
            return [self.bound(number, live, scratch, choice) for choice in choices]

        launch, matrix = self.code.launches[number], self._matrices[number]
        slot = None
        # Other numbers could overflow, or be indices out of range. Packed codes are uint32.
        if matrix and not launch.kernel.can_fail:
            is_data = matrix.dtype.is_float or matrix.dtype is DType.uint32
            at = launch.values.index(matrix)
            slot = at if is_data and not launch.starts[at] else None
        return TuningTrial(bound, earlier, slot, self._trial_weights)

    def _own_sizes(self, number: int, output: Any, ranges: Ranges) -> Sizes:
        launch = self.code.launches[number]
        length = max(output.numel(), ranges.most(launch.values[0].size))
        own = {LENGTH: length, LENGTHS: self.lengths.data_ptr(), AHEAD: len(self.ahead[number])}
        return {**own, **launch.arguments}

    def again(
        self, choices: Sequence[Choice], inputs: Sequence[Any], made: Shapes, placed: Tensors
    ) -> list[Any]:
        """A quicker `step_through` for a few launches. `made` has the values that need memory."""
        live = self.given([tensors.on_device(x, self.place) for x in inputs], placed)
        for value, shape in made.items():
            live[value] = tensors.empty(value.dtype, shape, self.place)
        for number, choice in enumerate(choices):
            live[self.code.launches[number].values[0]] = self.bound(number, live, None, choice)()
            if number + 1 == self.fallible:
                self.checkpoint.mark()
        return [live[value] for value in self.segment.results]

    def bound(
        self, number: int, live: Mapping[Value, Any], scratch: Any, choice: Choice
    ) -> BoundLaunch:
        """Return one launch on these tensors. If `scratch` is None, it gets its own."""
        if not choice.scratch_bytes:
            scratch = self._nothing
        elif scratch is None:
            scratch = tensors.empty(DType.uint8, [choice.scratch_bytes], self.place)
        else:
            scratch = scratch[: choice.scratch_bytes]
        launch = self.code.launches[number]
        pairs = zip(launch.values, launch.starts, strict=True)
        buffers = [live[v].view(-1)[start:] if start else live[v] for v, start in pairs]
        return BoundLaunch(choice, [*buffers, scratch, self.ahead[number], self.faults[number]])

    def time_nodes(self, inputs: Sequence[Any], sizes: Sizes) -> list[float]:
        seconds: dict[int, float] = {}

        def timed(launch: GpuLaunch, work: Work) -> Any:
            output = work()
            [time] = self.hardware.seconds([[work] * _REPEATS])
            seconds[launch.node] = seconds.get(launch.node, 0) + time / _REPEATS
            return output

        self.send_lengths(sizes)
        self.step_through([], inputs, Ranges(sizes), {}, timed)
        self.clear_faults()  # A scatter that is repeated may add up to a bad index.
        result: list[float] = []
        for node, time in seconds.items():  # One kernel may make the nodes before its own too.
            count = node + 1 - len(result)
            result += [time / count] * count
        return result

    def clear_faults(self) -> None:
        self.faults_on_host[:] = 0

    def raise_any_fault(self, results: Sequence[Any]) -> None:
        """The first one decides, for it may have caused the rest."""
        words, launches = self.faults_on_host, self.code.launches
        if words.tobytes() == self._no_faults:
            return
        faults = [(Fault(words[n]), launches[n].origins) for n in words.nonzero()[0]]
        self.clear_faults()
        fault, origins = faults[0]
        if fault is not Fault.overflow:
            raise ExecutionError(fault.describe(origins))
        flagged = [name for kind, names in faults if kind is fault for name in names]
        raise NarrowingOverflowError(flagged, results)


def shape_of(value: Value, sizes: Sizes) -> list[int]:
    return [dims.evaluate(dim, sizes) for dim in value.shape]
