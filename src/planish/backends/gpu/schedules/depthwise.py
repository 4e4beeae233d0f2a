"""Depthwise convolutions. A lane makes a run of neighbouring outputs, which share their loads."""

from __future__ import annotations

import math

from planish.backends.gpu.codegen.emitter import MOST_UNROLLED, Emitter, flattened
from planish.backends.gpu.codegen.writer import Tile, Writer
from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.schedules.rows import snug
from planish.backends.kernel import Kernel, stride_in
from planish.executable.gpu.candidates import Candidate
from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.reductions import Dot, reductions_in
from planish.ir.terms import substitute

_LONGEST_RUN = 8
_FEWEST_OUTPUTS = 1 << 18
"""Fewer leave SMs idle unless each has a lane to itself."""
_TILINGS = ((512, False), (512, True), (256, True))
"""A program's lanes, and whether all of the window is unrolled, to have more loads in flight."""
_MOST_TAPS_UNROLLED = 81
_FEWEST_TUNED = 1 << 20
"""Multiplications."""


def candidates(job: KernelJob, dot: Dot) -> list[Candidate]:
    """Return alternatives to `rows`, if the window slides across channels-last data."""
    along, outputs = _sliding_index(job.kernel, dot), dims.extent_of(job.kernel.indices)
    is_tuned = not job.kernel.symbols and dims.at_most(_FEWEST_TUNED, outputs * dot.extent)
    if along is None or not (is_tuned or dims.estimate(outputs) >= _FEWEST_OUTPUTS):
        return []
    run = max(n for n in range(1, _LONGEST_RUN + 1) if dims.mod(along.extent, n) == 0)
    is_small = dims.at_most(dot.extent, _MOST_TAPS_UNROLLED)
    tilings = _TILINGS[: None if is_small and not job.kernel.symbols else 1]
    return [_candidate(job, dot, along, run, *tiling) for tiling in tilings if run > 1]


def _sliding_index(kernel: Kernel, dot: Dot) -> Index | None:
    """Return the index that moves the window along its last axis, by less than its length."""
    taps = dot.over[-1].extent
    is_whole = reductions_in(kernel.body) == [dot] and dot.variables.issuperset(kernel.indices)
    if not (is_whole and dot.dtype is DType.float32 and isinstance(taps, int)):
        return None
    stride = stride_in(dot.left, [*kernel.indices, *dot.over])
    if taps > MOST_UNROLLED or not kernel.indices or stride(kernel.indices[-1]) != 1:
        return None
    shifts = {step * stride(dot.over[-1]) for step in range(1, taps)} - {math.inf}
    return next((index for index in kernel.indices[:-1] if stride(index) in shifts), None)


def _candidate(
    job: KernelJob, dot: Dot, along: Index, run: int, area: int, unrolls: bool
) -> Candidate:
    *outer, channel = job.kernel.indices
    number = Index(along.number, dims.floordiv(along.extent, run))
    terms = [
        substitute(term, {along: number * run + place})
        for term in (job.kernel.target, job.kernel.body, dot)
        for place in range(run)
    ]
    row, spread = flattened([number if index is along else index for index in outer], *terms)
    targets, bodies, dots = (spread[start : start + run] for start in range(0, 3 * run, run))

    emitter, width = Emitter(Writer(job)), snug(channel.extent, 64)
    counts = dims.ceildiv(row.extent, area // width), dims.ceildiv(channel.extent, width)
    down, across = emitter.program(*counts)
    emitter = emitter.spanning(row, 0, area // width, down).spanning(channel, 1, width, across)
    totals = _sums(emitter, dots, (area // width, width), unrolls)
    for target, body, each, total in zip(targets, bodies, dots, totals, strict=True):
        emitter.store(target, emitter.given(each, total).of(body))

    cost = _FEWEST_OUTPUTS - dims.extent_of(job.kernel.indices)  # That of `rows` is 0.
    return Candidate((emitter.writer.finish(dims.product(counts), warps=4),), cost)


def _sums(
    emitter: Emitter, dots: tuple[Dot, ...], shape: tuple[int, int], unrolls: bool
) -> list[Tile]:
    """The window's last axis is written out tap by tap, so that few loads are kept at a time."""
    writer, (*outer, tap) = emitter.writer, dots[0].over
    line, factors = flattened(outer, *(x for dot in dots for x in dot.children))
    totals = [writer.filled(writer.body, shape, 0, DType.float32) for _ in dots]
    options = {"loop_unroll_factor": dims.estimate(line.extent)} if unrolls else {}
    with writer.loop(writer.body, 0, emitter.dim(line.extent), **options) as step:
        inner = emitter.given(line, step)
        for place in range(dims.estimate(tap.extent)):
            taken = (expr.cast(substitute(x, {tap: place}), DType.float32) for x in factors)
            tiles = [writer.broadcast(inner.of(x), shape) for x in taken]
            for total, left, right in zip(totals, tiles[::2], tiles[1::2], strict=True):
                step.block.do("{0} = tl.fma({1}, {2}, {0})", total, left, right)
    return totals
