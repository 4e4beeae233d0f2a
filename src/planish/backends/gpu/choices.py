"""Each kernel's compiled plans, and the choice among them.

Where sizes are fixed, the plans race once and the winner is cached. Where they are not, an estimate
chooses, so that a new size costs neither a compile nor a race.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from planish.backends.cache import Cache, key_of
from planish.backends.gpu.emitter import is_size
from planish.backends.gpu.hardware import Binary, Hardware
from planish.backends.gpu.schedules import plans_for
from planish.backends.gpu.writer import AHEAD, LENGTH, SPLITS, Job, Matrix, Plan, Sizes, Source
from planish.backends.kernel import Kernel
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.reductions import reductions_in
from planish.ir.terms import walk

_NARROW_LIMIT = (1 << 31) - (1 << 20)
"""Leaves room for the lanes past an extent."""


@dataclass(frozen=True)
class Call:
    """A plan whose sizes are known."""

    steps: tuple[tuple[Binary, int, tuple[int | Matrix, ...]], ...]
    scratch_bytes: int

    def __call__(self, tensors: Sequence[Any]) -> None:
        for binary, programs, sizes in self.steps:
            binary(programs, tensors, sizes)


class Choices:
    def __init__(self, kernels: Iterable[Kernel], hardware: Hardware) -> None:
        self._hardware = hardware
        self._winners = Cache("gpu")
        self._plans: dict[Job, list[Plan]] = {}
        self._binaries: dict[Source, Binary] = {}
        self._compile([self._job(k, dict.fromkeys(k.symbols, 1)) for k in dict.fromkeys(kernels)])

    def listing(self, kernel: Kernel) -> str:
        plan = self._plans[self._job(kernel, dict.fromkeys(kernel.symbols, 1))][0]
        return "\n".join(routine.source.text for routine in plan.routines)

    def call(
        self, kernel: Kernel, sizes: Sizes, ready: Callable[[Call], Callable[[], None]]
    ) -> Call:
        """Return how to run a kernel. `sizes` has LENGTH and AHEAD too.

        `ready` gives a call real operands, in case of a race.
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
            winner = min(plans, key=lambda plan: self._hardware.seconds(ready(settle(plan))))
            self._winners.put(self._key(plans), str(plans.index(winner)).encode())
            plans = self._plans[job] = [winner]
        return settle(min(plans, key=lambda plan: plan.cost(sizes)))

    def _job(self, kernel: Kernel, sizes: Sizes, length: int = 0) -> Job:
        wide = max(_reach(kernel, sizes), length) >= _NARROW_LIMIT
        return Job(kernel, self._hardware.target, wide)

    def _compile(self, jobs: Sequence[Job]) -> None:
        fresh = {}
        for job in jobs:
            plans = plans_for(job)
            winner = self._winners.get(self._key(plans)) if len(plans) > 1 else None
            fresh[job] = plans if winner is None else [plans[int(winner)]]
        routines = (r for plans in fresh.values() for plan in plans for r in plan.routines)
        sources = list(dict.fromkeys(routine.source for routine in routines))
        self._binaries.update(zip(sources, self._hardware.load(sources), strict=True))
        self._plans.update(fresh)

    def _key(self, plans: Sequence[Plan]) -> str:
        return key_of(self._hardware.model, *(repr((plan.routines, plan.splits)) for plan in plans))

    def _settled(self, plan: Plan, sizes: Sizes) -> Call:
        known, steps = {**sizes, SPLITS: plan.splits}, []
        value = partial(dims.evaluate, sizes=known)
        for routine in plan.routines:
            matrices = [replace(matrix, rows=value(matrix.rows)) for matrix in routine.matrices]
            arguments: tuple[int | Matrix, ...] = (*map(value, routine.sizes), *matrices)
            steps.append((self._binaries[routine.source], value(routine.programs), arguments))
            known[AHEAD] = 0
        return Call(tuple(steps), value(plan.scratch_bytes))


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
