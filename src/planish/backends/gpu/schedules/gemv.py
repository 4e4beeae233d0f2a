"""GEMV: a few rows times weights, with FMAs. Reading the weights bounds its speed.

With packed weights, a program takes one row and some columns, and each lane a run of depth that
shares a scale.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from planish.backends.gpu.codegen.emitter import Emitter
from planish.backends.gpu.codegen.wide_loads import with_wide_loads
from planish.backends.gpu.codegen.writer import Tile, Writer, power_of_two
from planish.backends.gpu.passes.words import depth_multiple, place_of
from planish.backends.gpu.schedules import rows
from planish.backends.gpu.schedules.matmul import Matmul
from planish.backends.kernel import offset_of
from planish.executable.gpu.candidates import Candidate, Routine
from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import Apply, Expr
from planish.ir.scalar import Op
from planish.ir.terms import substitute


@dataclass(frozen=True)
class Tiling:
    columns: int
    runs: int
    """How many runs of depth a program takes in each step."""
    warps: int
    loads_ahead: bool = True
    """Whether weights come a step early. That takes registers, and so lets fewer programs run."""


_TILINGS = (
    Tiling(32, 16, warps=4, loads_ahead=False),
    Tiling(32, 64, warps=16),
    Tiling(16, 128, warps=8),
    Tiling(32, 128, warps=16),
    Tiling(16, 128, warps=16),
    Tiling(32, 32, warps=8, loads_ahead=False),
    Tiling(16, 64, warps=8),
)
"""The first three are the defaults for many, some and few columns."""
_MOST_ROWS = 16
_FEWEST_PLAIN_WEIGHTS = 1 << 21
_WORTH_TUNING = 1 << 20
"""Weights."""


def candidates(matmul: Matmul) -> list[Candidate]:
    return _packed(matmul) if matmul.fields > 1 else _of_one_row(matmul)


def _of_one_row(matmul: Matmul) -> list[Candidate]:
    """Where the count of rows varies, decoding one token takes the schedule of plain reductions."""
    job, problem, dot = matmul.job, matmul.problem, matmul.dots[0]
    if job.wide or isinstance(problem.rows, int) or problem.batch != 1 or len(dot.over) > 1:
        return []
    weights = expr.loads_in(*matmul.rights)
    is_along = all(dims.stride_along(offset_of(x), matmul.depth) == 1 for x in weights)
    if not (is_along and dims.at_most(_FEWEST_PLAIN_WEIGHTS, problem.columns * problem.depth)):
        return []
    target, body = (
        substitute(x, {matmul.row: 0, matmul.batch: 0}) for x in (matmul.target, matmul.body)
    )
    kernel = replace(job.kernel, indices=(matmul.column,), target=target, body=body)
    first, *_ = rows.candidates(replace(job, kernel=kernel))
    return [replace(first, cost=0, guards=(1 - problem.rows,))]


def _packed(matmul: Matmul) -> list[Candidate]:
    problem = matmul.problem
    if isinstance(problem.rows, int) and problem.rows > _MOST_ROWS:
        return []
    each = dims.estimate(problem.columns) / problem.target.processors
    tilings: Sequence[Tiling] = [_TILINGS[0 if each >= 64 else 1 if each >= 24 else 2]]
    weights = dims.estimate(problem.columns * problem.depth)
    if weights >= _WORTH_TUNING and not matmul.job.wide:
        tilings = _TILINGS
    return [Candidate((routine(matmul, x),), _cost(matmul), is_timed=True) for x in tilings]


def _cost(matmul: Matmul) -> dims.Dim:
    """In the units of `tilings.cost`."""
    problem = matmul.problem
    weights = problem.outputs * problem.depth * problem.sums
    return 500 + weights // (problem.target.processors * 35)


def routine(matmul: Matmul, tiling: Tiling) -> Routine:
    writer, column, fields = Writer(matmul.job), matmul.column, matmul.fields
    length = depth_multiple(fields)
    run = Index(-2, matmul.depth.extent // length)
    words = itertools.product(range(length // fields), range(fields))
    members = [{matmul.depth: run * length + place_of(w // 4, w % 4, n, fields)} for w, n in words]
    lefts, *rights = ([substitute(x, at) for at in members] for x in (matmul.left, *matmul.rights))
    lanes = min(tiling.runs, power_of_two(dims.estimate(run.extent)))
    counts = matmul.batch.extent, dims.ceildiv(column.extent, tiling.columns), matmul.row.extent
    emitter = Emitter(writer)
    item, along, row = emitter.program(*counts)
    emitter = emitter.given(matmul.batch, item).given(matmul.row, row)
    emitter = emitter.spanning(column, 0, tiling.columns, along)

    loads = expr.loads_in(*itertools.chain(*rights))
    loads = [x for x in loads if run in x.variables and not expr.loads_in(*x.children)]
    first = emitter.spanning(run, 1, lanes)
    writer.streamed = {x.value for x in loads if column in x.variables}
    early = {x: first.load(x) for x in loads if tiling.loads_ahead}
    held = {x: writer.variable(writer.body, tile.name, tile.shape) for x, tile in early.items()}
    emitter.preload(matmul.body)
    totals = [writer.filled(writer.body, (tiling.columns, lanes), 0, DType.float32) for _ in rights]
    with writer.loop(writer.body, 0, emitter.dim(dims.ceildiv(run.extent, lanes))) as step:
        inner = emitter.spanning(run, 1, lanes, step)
        onward = writer.let("{} + {}", inner.dim(run), lanes)
        later = emitter.given(run, onward, writer.let("{} < {}", onward, run.extent))
        fetched = {x: (later if held else inner).load(x) for x in loads}
        if not held:  # Or ptxas would start each load just before its use.
            step.block.do("tl.debug_barrier()")
        inner = with_wide_loads(inner, expr.loads_in(*lefts))
        for x, tile in (held or fetched).items():
            inner = inner.given(x, emitter.convert(tile.inside(step.block), x.value.dtype, x.dtype))
        for total, weights in zip(totals, rights, strict=True):
            sums = _sum_of_run(inner, lefts, weights, total.shape)
            step.block.do("{} += {}", total, inner.or_else(sums, run, expr.const(0, DType.float32)))
        for x, tile in held.items():
            step.block.do("{} = {}", tile, fetched[x])
    sums_of_columns = [emitter.across(Op.add, total) for total in totals]
    emitter.store(matmul.target, matmul.result(emitter, sums_of_columns))
    # Memory is never idle here, so a prefetch for the next kernel would only get in the way.
    warps = max(1, tiling.warps * lanes // tiling.runs)
    return writer.finish(dims.product(counts), warps, prefetches=False)


def _sum_of_run(
    emitter: Emitter, lefts: Sequence[Expr], weights: Sequence[Expr], shape: tuple[int, ...]
) -> Tile:
    """The terms that share a scale are added up before it multiplies them."""
    writer = emitter.writer

    def summed(pairs: Iterable[tuple[Tile, Tile]]) -> Tile:
        first, *rest = ([writer.broadcast(x, shape) for x in pair] for pair in pairs)
        total = writer.let("{} * {}", *first)
        for pair in rest:
            total = writer.let("tl.fma({}, {}, {})", *pair, total)
        return total

    by_scale: dict[Expr, list[tuple[Tile, Tile]]] = defaultdict(list)
    for left, weight in zip(lefts, weights, strict=True):
        is_scaled = isinstance(weight, Apply) and weight.op is Op.mul
        steps, scale = weight.children if is_scaled else (weight, expr.const(1, weight.dtype))
        by_scale[scale].append((emitter.of(left), emitter.of(steps)))
    return summed((summed(pairs), emitter.of(scale)) for scale, pairs in by_scale.items())
