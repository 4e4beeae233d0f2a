"""Compiles segments for a GPU: every candidate of every kernel. Nothing here needs the GPU."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain

import triton

from planish.backends.backend import Backend
from planish.backends.gpu import build
from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.libraries import library_candidates
from planish.backends.gpu.lowering import lowered
from planish.backends.gpu.offsets import narrow_guards
from planish.backends.gpu.pipeline import pipeline
from planish.backends.gpu.schedules import candidates_for
from planish.backends.gpu.transfers import transfers_for
from planish.backends.kernel import Kernel
from planish.executable.gpu.candidates import LENGTH, SPLITS, Candidate, TritonSource
from planish.executable.gpu.code import GpuCode, GpuKernel, GpuLaunch
from planish.executable.gpu.target import Target
from planish.ir import dims
from planish.ir.dims import Dim, Symbol
from planish.ir.expr import Check
from planish.ir.graph import Scatter, Segment
from planish.ir.reductions import anchor_of
from planish.ir.terms import variables_of, walk
from planish.numerics.precision import Precision
from planish.rewrite.driver import Pipeline
from planish.system.cache import Cache, key_of

_LARGE_SIZE = 1 << 12
_LAST_RESORT = 1 << 100
"""A cost above that of any other candidate."""


class GpuBackend(Backend):
    def __init__(self, target: Target) -> None:
        self.target = target

    def pipeline(self, precision: Precision | None = None) -> Pipeline:
        return pipeline(self.target, precision)

    def compile(self, segments: Sequence[Segment]) -> Sequence[GpuCode]:
        scheduled = cache(self._scheduled)

        def launches(segment: Segment, lengths: tuple[Symbol, ...]) -> Iterable[GpuLaunch]:
            places = {node: place for place, node in enumerate(segment.nodes)}
            for x in lowered(segment):
                # A scatter's lists are as long as its output.
                is_scatter, size = x.kernel.kind == "scatter", x.values[0].size
                length = 0 if not is_scatter else size if isinstance(size, int) else LENGTH
                kernel, node = scheduled(x.kernel, length, lengths), places[x.node]
                yield GpuLaunch(kernel, x.values, x.starts, x.arguments, node, x.node.origins)

        tables = [*map(_lengths_of, segments)]
        groups = [*map(tuple, map(launches, segments, tables))]
        kernels = dict.fromkeys(launch.kernel for group in groups for launch in group)
        candidates = (candidate for kernel in kernels for candidate in kernel.candidates)
        sources = [routine.source for x in candidates for routine in x.routines]
        transfers = transfers_for(self.target)
        images = self._images(dict.fromkeys([*sources, transfers.receive, transfers.copy]))
        return [
            GpuCode(self.target, triton.__version__, group, transfers, images, table)
            for group, table in zip(groups, tables, strict=True)
        ]

    def _scheduled(self, kernel: Kernel, length: Dim, lengths: tuple[Symbol, ...]) -> GpuKernel:
        extents = tuple(index.extent for index in kernel.indices)
        job = KernelJob(kernel, self.target, False, lengths)
        job = replace(job, varying_extents=tuple(filter(job.varies, extents)))
        candidates = self._candidates(job, narrow_guards(kernel, length))
        return GpuKernel(
            key_of(*(repr((x.routines, x.splits, x.call)) for x in candidates)),
            tuple(candidates),
            kernel.symbols,
            extents,
            can_fail=any(isinstance(term, Check) for term in walk(kernel.body, kernel.target)),
            is_dense=anchor_of(kernel.body) is not None,
            is_repeatable=kernel.kind != "scatter" and not kernel.in_place,
        )

    def _candidates(self, narrow: KernelJob, guards: tuple[Dim, ...]) -> list[Candidate]:
        """Where the sizes decide whether offsets fit 32 bits, one candidate has 64-bit ones."""
        wide = replace(narrow, wide=True)
        if not guards:
            return [*_placed(narrow, candidates_for(narrow)), *library_candidates(narrow)]
        if any(isinstance(guard, int) for guard in guards):
            return [*candidates_for(wide), *library_candidates(wide)]
        large = min(candidates_for(wide), key=lambda x: dims.estimate(x.cost, _LARGE_SIZE))
        narrowed = *candidates_for(narrow), *library_candidates(narrow)
        guarded = [replace(x, guards=(*x.guards, *guards)) for x in narrowed]
        return [*guarded, replace(large, cost=_LAST_RESORT)]

    def _images(self, sources: Iterable[TritonSource]) -> dict[TritonSource, bytes]:
        if self.target.interpreted:
            return dict.fromkeys(sources, b"")
        cached, keys = Cache("gpu"), {x: build.image_key(x, self.target) for x in sources}
        images = {source: image for source, key in keys.items() if (image := cached.get(key))}
        missing = [source for source in keys if source not in images]
        for source, image in zip(missing, build.compile_all(missing, self.target), strict=True):
            images[source] = image
            cached.put(keys[source], image)
        return images


def _lengths_of(segment: Segment) -> tuple[Symbol, ...]:
    """If a cache grows, any size may grow with it but those of a row, and the count of new rows."""
    states = [state for state in segment.states if state.capacities]
    growing = {new for state in states for _, new in state.pairs}
    appends = [x for x in segment.nodes if isinstance(x, Scatter) and x.output in growing]
    rows = (dims.with_item(state.pairs[0][0].shape, state.axis, 1) for state in states)
    steady = variables_of(*chain(*rows), *(index.extent for x in appends for index in x.over))
    return tuple(x for x in segment.symbols if x not in steady) if states else ()


def _placed(job: KernelJob, candidates: list[Candidate]) -> list[Candidate]:
    """Where there is an SM for each program, first try giving each its own.

    Programs that start while another kernel runs can land two on one SM, and none on others.
    """
    if len(candidates) == 1 or job.kernel.symbols or not job.target.overlaps_launches:
        return candidates
    result = []
    for candidate in candidates:
        first, *rest = candidate.routines
        if dims.evaluate(first.programs, {SPLITS: candidate.splits}) <= job.target.processors:
            result.append(replace(candidate, routines=(replace(first, alone=True), *rest)))
        result.append(candidate)
    return result
