"""Picks a candidate for each kernel, and readies it for launching at known sizes.

Where sizes are fixed, the candidates are timed once and the winner is cached. Where they are not,
the cost estimates choose, so that a new size costs neither a compile nor autotuning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from planish.executable.gpu.candidates import AHEAD, SPLITS, Candidate, Matrix, Routine
from planish.executable.gpu.code import GpuCode, GpuKernel
from planish.ir import dims
from planish.runtime.device import Sizes
from planish.runtime.gpu.hardware import Hardware, Launcher, Work
from planish.system.cache import Cache, key_of

_TIE_SECONDS = 1.5e-7
_LONG_SECONDS = 2e-4
"""Beside this, the gap between two replays of a CUDA graph does not matter."""


@dataclass(frozen=True)
class Choice:
    """A candidate whose sizes are known, and whose modules are loaded."""

    name: str = ""
    steps: tuple[Callable[[list[Any]], None], ...] = ()
    scratch_bytes: int = 0

    def launch(self, tensors: list[Any]) -> None:
        """Take the kernel's buffers, and then `scratch`, `ahead` and `fault`."""
        for step in self.steps:
            step(tensors)


Trial = Callable[[Choice], Work]
"""Returns what to time in order to judge a choice."""


class Autotuner:
    def __init__(self, code: GpuCode, hardware: Hardware) -> None:
        self._code, self._hardware, self._cache = code, hardware, Cache("gpu")
        self._launchers: dict[Routine, Launcher] = {}
        """Of the candidates that have been chosen."""
        hardware.prepare(code.images)

    def choose(self, kernel: GpuKernel, sizes: Sizes, trial: Trial) -> Choice:
        """`sizes` has LENGTH, AHEAD and the launch's arguments too."""
        value = partial(dims.evaluate, sizes=sizes)
        if min(map(value, kernel.extents), default=1) <= 0:
            return Choice()
        allowed = [x for x in kernel.candidates if all(value(guard) >= 0 for guard in x.guards)]
        if kernel.symbols or self._code.target.interpreted:
            allowed = [min(allowed, key=lambda candidate: value(candidate.cost))]
        winner = allowed[0] if len(allowed) == 1 else self._winner(kernel, allowed, sizes, trial)
        return self._readied(winner, sizes, self._launchers)

    def _winner(
        self, kernel: GpuKernel, allowed: Sequence[Candidate], sizes: Sizes, trial: Trial
    ) -> Candidate:
        key, winners = key_of(self._hardware.model, kernel.key), self._code.winners
        if key not in winners and (cached := self._cache.get(key)) is not None:
            winners[key] = int(cached)
        if key not in winners:
            loaded: dict[Routine, Launcher] = {}
            trials = [trial(self._readied(x, sizes, loaded)) for x in allowed]
            winner = allowed[self._fastest(trials)]
            self._launchers |= {x: loaded[x] for x in winner.routines if x in loaded}
            winners[key] = kernel.candidates.index(winner)
            self._cache.put(key, str(winners[key]).encode())
        return kernel.candidates[winners[key]]

    def _fastest(self, trials: Sequence[Work]) -> int:
        """A trial finds its weights in the L2 cache, as a model does not. The first wins a tie."""
        repeats = 1 if self._hardware.seconds(trials[0], 1) > _LONG_SECONDS else 8
        times = [self._hardware.seconds(work, repeats) for work in trials]
        return next(n for n, time in enumerate(times) if time <= min(times) + _TIE_SECONDS)

    def _readied(
        self, candidate: Candidate, sizes: Sizes, loaded: dict[Routine, Launcher]
    ) -> Choice:
        known, steps = {**sizes, SPLITS: candidate.splits}, []
        value = partial(dims.evaluate, sizes=known)
        for routine in candidate.routines:
            if programs := value(routine.programs):
                if routine not in loaded:
                    image = self._code.images[routine.source]
                    loaded[routine] = self._hardware.load(routine, image)
                matrices = [replace(x, rows=value(x.rows)) for x in routine.matrices]
                arguments: list[int | Matrix] = [*map(value, routine.sizes), *matrices]
                steps.append(partial(_launch, loaded[routine], programs, arguments))
            known[AHEAD] = 0
        return Choice(candidate.name, tuple(steps), value(candidate.scratch_bytes))


def _launch(
    launcher: Launcher, programs: int, arguments: Sequence[int | Matrix], tensors: list[Any]
) -> None:
    launcher(programs, tensors, arguments)
