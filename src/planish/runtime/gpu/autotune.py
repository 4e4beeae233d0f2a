"""Picks a candidate for each kernel, and readies it for launching at known sizes.

Where sizes are fixed, the candidates are timed once and the winner is cached. Where they are not,
the cost estimates choose among the Triton candidates. Only a kernel that is large enough to have a
library's candidate too, or tilings that no estimate tells apart, is then timed, once for each power
of two of its sizes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from planish.executable.gpu.candidates import AHEAD, SPLITS, Candidate, Matrix, Routine
from planish.executable.gpu.code import GpuCode, GpuKernel
from planish.ir import dims
from planish.runtime.gpu.hardware import Hardware, Launcher
from planish.runtime.gpu.ranges import Ranges
from planish.runtime.gpu.trials import Choice, TuningTrial
from planish.system.cache import Cache, key_of

_TIE_SECONDS = 1.5e-7
_LIBRARY_SECONDS = 1e-6
"""A library's kernel prefetches no weights for the next, a loss that no trial shows."""


class Autotuner:
    def __init__(self, code: GpuCode, hardware: Hardware) -> None:
        self._code, self._hardware, self._cache = code, hardware, Cache("gpu")
        self._launchers: dict[Routine, Launcher] = {}
        """Of the candidates that have been chosen."""
        hardware.prepare(code.images)

    def choose(self, kernel: GpuKernel, ranges: Ranges, trial: TuningTrial) -> Choice:
        """The sizes include LENGTH, LENGTHS, AHEAD and the launch's arguments."""
        if min(map(ranges.most, kernel.extents), default=1) <= 0:
            return Choice()
        allowed = [x for x in kernel.candidates if all(ranges.least(y) >= 0 for y in x.guards)]
        ours = [x for x in allowed if not x.call]
        if kernel.symbols or self._code.target.interpreted:
            longest = {**ranges.sizes, **ranges.limits}
            best = min(ours, key=lambda candidate: dims.evaluate(candidate.cost, longest))
            has_rivals = best.is_timed and not self._code.target.interpreted
            ours = [x for x in ours if x.is_timed] if has_rivals else [best]
        # A library cannot read a length on the device.
        allowed = [*ours, *(x for x in allowed if x.call and not ranges.varies(*kernel.symbols))]
        winner = allowed[0] if len(allowed) == 1 else self._winner(kernel, allowed, ranges, trial)
        choice = self._usable(winner, ranges, trial, self._launchers)
        return choice or self._readied(ours[0], ranges, self._launchers)

    def _winner(
        self, kernel: GpuKernel, allowed: Sequence[Candidate], ranges: Ranges, trial: TuningTrial
    ) -> Candidate:
        scales = [ranges.sizes[symbol].bit_length() for symbol in kernel.symbols]
        places = [*map(kernel.candidates.index, allowed)]
        key = key_of(self._hardware.model, kernel.key, str(scales), str(places))
        winners = self._code.winners
        if key not in winners and (cached := self._cache.get(key)) is not None:
            winners[key] = int(cached)
        if key not in winners:
            loaded: dict[Routine, Launcher] = {}
            choices = (self._usable(candidate, ranges, trial, loaded) for candidate in allowed)
            winner = self._fastest({x.candidate: x for x in choices if x and x.candidate}, trial)
            self._launchers |= {x: loaded[x] for x in winner.routines if x in loaded}
            winners[key] = kernel.candidates.index(winner)
            self._cache.put(key, str(winners[key]).encode())
        return kernel.candidates[winners[key]]

    def _fastest(self, choices: Mapping[Candidate, Choice], trial: TuningTrial) -> Candidate:
        """The first wins a tie."""
        pairs = zip(choices, trial.seconds(choices.values(), self._hardware), strict=True)
        times = {x: time + _LIBRARY_SECONDS * bool(x.call) for x, time in pairs}
        return next(x for x, time in times.items() if time <= min(times.values()) + _TIE_SECONDS)

    def _usable(
        self,
        candidate: Candidate,
        ranges: Ranges,
        trial: TuningTrial,
        loaded: dict[Routine, Launcher],
    ) -> Choice | None:
        """Try a candidate once. A library may refuse it, and must plan it outside a capture."""
        if not candidate.call:
            return self._readied(candidate, ranges, loaded)
        try:
            [work] = trial.bound([choice := self._readied(candidate, ranges, loaded)])
            work()
        except RuntimeError:
            return None
        return choice

    def _readied(
        self, candidate: Candidate, ranges: Ranges, loaded: dict[Routine, Launcher]
    ) -> Choice:
        known = {**ranges.sizes, SPLITS: candidate.splits}
        steps = [self._hardware.library_step(candidate.call.at(known))] if candidate.call else []
        value = Ranges(known, ranges.limits).most  # Only the grid and the scratch vary.
        for routine in candidate.routines:
            if (programs := value(routine.programs)) > 0:
                if routine not in loaded:
                    image = self._code.images[routine.source]
                    loaded[routine] = self._hardware.load(routine, image)
                matrices = [replace(x, rows=value(x.rows)) for x in routine.matrices]
                arguments: list[int | Matrix] = [*map(value, routine.sizes), *matrices]
                steps.append(partial(_launch, loaded[routine], programs, arguments, candidate))
            known[AHEAD] = 0
        return Choice(candidate, tuple(steps), value(candidate.scratch_bytes))


def _launch(
    launcher: Launcher, programs: int, arguments: Any, candidate: Candidate, tensors: list[Any]
) -> None:
    launcher(programs, [*tensors[:-2], *tensors[-3:]] if candidate.call else tensors, arguments)
