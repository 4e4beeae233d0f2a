"""Each kernel's compiled plans, and the choice among them.

Where sizes are fixed, the plans race once and the winner is cached. Where they are not, an estimate
chooses, so that a new size costs neither a compile nor a race.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from planish.backends.gpu.build import image_key
from planish.backends.gpu.codegen.emitter import is_size
from planish.backends.gpu.hardware import Binary, Hardware, Work
from planish.backends.gpu.job import Job
from planish.backends.gpu.schedules import candidates_for
from planish.backends.kernel import Kernel
from planish.executable.gpu.candidates import (
    AHEAD,
    LENGTH,
    SPLITS,
    Candidate,
    Matrix,
    Sizes,
    Source,
)
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.reductions import reductions_in
from planish.ir.terms import walk
from planish.system.cache import Cache, key_of

_NARROW_LIMIT = (1 << 31) - (1 << 20)
"""Leaves room for the lanes past an extent."""
_TIE_SECONDS = 1.5e-7


@dataclass(frozen=True)
class Call:
    """A plan whose sizes are known."""

    steps: tuple[tuple[Binary, int, tuple[int | Matrix, ...]], ...]
    scratch_bytes: int

    def __call__(self, tensors: Sequence[Any]) -> None:
        for binary, programs, sizes in self.steps:
            binary(programs, tensors, sizes)


class Choices:
    def __init__(
        self, kernels: Iterable[Kernel], hardware: Hardware, saved: Mapping[str, bytes]
    ) -> None:
        """`saved` is what `entries` returned in some other process, and stands in for the cache."""
        self._hardware = hardware
        self._cache, self._entries = Cache("gpu"), dict(saved)
        self._races: dict[Job, str] = {}
        """The key of each job's winner."""
        self._plans: dict[Job, list[Candidate]] = {}
        self._binaries: dict[Source, Binary] = {}
        self._compile([self._job(k, dict.fromkeys(k.symbols, 1)) for k in dict.fromkeys(kernels)])

    def listing(self, kernel: Kernel) -> str:
        plan = self._plans[self._job(kernel, dict.fromkeys(kernel.symbols, 1))][0]
        return "\n".join(source.text for source in _sources([[plan]]))

    def entries(self, kernels: Collection[Kernel]) -> dict[str, bytes]:
        """Return the images and the winners that these kernels have come to."""
        jobs = [job for job in list(self._plans) if job.kernel in kernels]
        sources = _sources(self._plans[job] for job in jobs)
        keys = [image_key(source, self._hardware.target) for source in sources]
        keys += [self._races[job] for job in jobs if job in self._races]
        return {key: self._entries[key] for key in keys if key in self._entries}

    def call(self, kernel: Kernel, sizes: Sizes, ready: Callable[[Call], Work]) -> Call:
        """Return how to run a kernel. `sizes` has LENGTH and AHEAD too.

        `ready` makes a call into what a race times.
        """
        loops = [dims.evaluate(index.extent, sizes) for index in kernel.indices]
        if min(loops, default=1) <= 0:
            return Call((), 0)
        job = self._job(kernel, sizes, sizes[LENGTH] if kernel.kind == "scatter" else 0)
        if job not in self._plans:
            self._compile([job])
        plans = self._plans[job]
        settle = partial(self._settled, sizes=sizes)
        if len(plans) > 1 and not kernel.symbols and not job.target.interpreted:
            winner = self._race(ready(settle(plan)) for plan in plans)
            self._put(self._races[job], str(winner).encode())
            plans = self._plans[job] = [plans[winner]]
        return settle(min(plans, key=lambda plan: dims.evaluate(plan.cost, sizes)))

    def _race(self, rivals: Iterable[Work]) -> int:
        """A race finds its weights in the cache, as a model does not. A tie goes to the first."""
        times = [*map(self._hardware.seconds, rivals)]
        return next(n for n, time in enumerate(times) if time <= min(times) + _TIE_SECONDS)

    def _job(self, kernel: Kernel, sizes: Sizes, length: int = 0) -> Job:
        wide = max(_reach(kernel, sizes), length) >= _NARROW_LIMIT
        return Job(kernel, self._hardware.target, wide)

    def _compile(self, jobs: Sequence[Job]) -> None:
        fresh = {job: self._remaining_plans(job) for job in jobs}
        keys = {s: image_key(s, self._hardware.target) for s in _sources(fresh.values())}
        missing = {key: source for source, key in keys.items() if self._get(key) is None}
        for key, image in zip(missing, self._hardware.compile([*missing.values()]), strict=True):
            self._put(key, image)
        images = {source: self._entries[key] for source, key in keys.items()}
        self._binaries.update(zip(images, self._hardware.load(images), strict=True))
        self._plans.update(fresh)

    def _remaining_plans(self, job: Job) -> list[Candidate]:
        plans = candidates_for(job)
        if len(plans) == 1:
            return plans
        plans = [rival for plan in plans for rival in _placements(job, plan)]
        described = (repr((plan.routines, plan.splits)) for plan in plans)
        key = self._races[job] = key_of(self._hardware.model, *described)
        winner = self._get(key)
        return plans if winner is None else [plans[int(winner)]]

    def _get(self, key: str) -> bytes | None:
        if key not in self._entries and (entry := self._cache.get(key)) is not None:
            self._entries[key] = entry
        return self._entries.get(key)

    def _put(self, key: str, entry: bytes) -> None:
        self._entries[key] = entry
        if entry:  # The interpreter's images are empty.
            self._cache.put(key, entry)

    def _settled(self, plan: Candidate, sizes: Sizes) -> Call:
        known, steps = {**sizes, SPLITS: plan.splits}, []
        value = partial(dims.evaluate, sizes=known)
        for routine in plan.routines:
            matrices = [replace(matrix, rows=value(matrix.rows)) for matrix in routine.matrices]
            arguments: tuple[int | Matrix, ...] = (*map(value, routine.sizes), *matrices)
            if programs := value(routine.programs):
                steps.append((self._binaries[routine.source], programs, arguments))
            known[AHEAD] = 0
        return Call(tuple(steps), value(plan.scratch_bytes))


def _placements(job: Job, plan: Candidate) -> list[Candidate]:
    """If there is a processor for each program, put first a rival that gives each its own.

    Programs that start while another kernel runs can land two on one processor, and none on others.
    """
    first, *rest = plan.routines
    if job.kernel.symbols or not job.target.overlaps_launches:
        return [plan]
    if dims.evaluate(first.programs, {SPLITS: plan.splits}) > job.target.processors:
        return [plan]
    alone = replace(first, source=replace(first.source, alone=True))
    return [replace(plan, routines=(alone, *rest)), plan]


def _sources(groups: Iterable[Sequence[Candidate]]) -> list[Source]:
    routines = (routine for plans in groups for plan in plans for routine in plan.routines)
    return list(dict.fromkeys(routine.source for routine in routines))


def _reach(kernel: Kernel, sizes: Sizes) -> int:
    """Return a bound on every number in a kernel's index arithmetic."""

    def bound(dim: Dim) -> int:
        if isinstance(dim, int):
            return abs(dim)
        if isinstance(dim, dims.Sum):
            total = 0
            for atoms, scale in dim.terms:
                for atom in atoms:
                    scale *= max(bound(atom), 1)
                total += abs(scale)
            return total
        if is_size(dim):
            return abs(dims.evaluate(dim, sizes))
        if isinstance(dim, dims.Ranged):
            return bound(dim.extent)
        if isinstance(dim, dims.FloorDiv) and isinstance(dim.right, int):
            return bound(dim.left) // dim.right + 1
        if isinstance(dim, dims.FloorDiv) and is_size(dim.right):  # type: ignore[arg-type]
            return bound(dim.left) // max(dims.evaluate(dim.right, sizes), 1) + 1
        if isinstance(dim, dims.Mod):
            return bound(dim.right)
        return max(map(bound, dim.children))

    terms = kernel.target, kernel.body
    extents = [dims.extent_of(kernel.indices), *(r.extent for r in reductions_in(*terms))]
    found = list(walk(*terms, enter=lambda t: not (isinstance(t, dims.Binary) and is_size(t))))
    parts = [c for term in found for c in term.children if isinstance(c, int | dims.Symbolic)]
    return max(map(bound, [*extents, *parts]))
