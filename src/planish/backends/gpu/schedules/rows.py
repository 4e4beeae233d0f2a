"""Kernels with no matmul: elementwise maths, copies, pools, norms and softmax."""

from __future__ import annotations

from collections.abc import Sequence

from planish.backends.gpu.codegen.emitter import MOST_UNROLLED, Emitter, flattened
from planish.backends.gpu.codegen.pairs import with_pairs
from planish.backends.gpu.codegen.writer import Writer, power_of_two
from planish.backends.gpu.job import KernelJob
from planish.backends.kernel import by_falling_stride, offset_of
from planish.executable.gpu.candidates import Candidate
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Apply, Expr, Load
from planish.ir.reductions import Dot, Reduce, Reduction, anchor_of, reductions_in
from planish.ir.scalar import TRANSCENDENTALS
from planish.ir.terms import substitute, walk

_LONGEST_ROW_IN_REGISTERS = 1 << 14
_SHORTEST_STREAMED = 256
_WIDEST_COMPUTED = 128
_FEW_TERMS, _FEW_OUTPUTS = 8, 128
_ENOUGH_OUTPUTS = 1 << 15
"""With this many, a thread to each output fills the GPU."""


def candidates(job: KernelJob) -> list[Candidate]:
    indices = job.kernel.indices
    reductions = [r for r in reductions_in(job.kernel.body) if _only_needs(r, indices)]
    if not reductions:
        return [_elementwise(job, 128 if _has_long_functions(job.kernel.body) else 1024)]
    first = min(reductions, key=lambda r: len(dims.indices_in(r.variables)))
    outer = [index for index in indices if index in first.variables]
    serial = []
    if len(outer) == len(indices) and all(_is_better_serial(r, indices) for r in reductions):
        serial = [_elementwise(job, 512)]
        # A thread that loops alone has few loads in flight, so a long loop may be better shared.
        is_long = isinstance(first, Reduce) and dims.at_most(MOST_UNROLLED + 1, first.extent)
        if job.kernel.symbols or not (is_long and _runs_along(first, outer[-1:])):
            return serial
    inner = [index for index in indices if index not in outer]
    lengths = [r.extent for r in reductions if r.variables.isdisjoint(inner)]
    length = max([*lengths, dims.extent_of(inner)], key=dims.estimate)
    across = bool(outer) and not _runs_along(first, first.over) and _runs_along(first, outer[-1:])
    tiles = _row_tiles(job, dims.extent_of(outer), length, across)
    if dims.at_most(dims.extent_of(inner), _WIDEST_COMPUTED) and not all(map(_loads, reductions)):
        # With no load to lay a tile out by, Triton 3.6 may give each thread a whole row.
        tiles = [(height, min(width, _WIDEST_COMPUTED), 8) for height, width, _ in tiles[:1]]
    return [*serial, *(_by_rows(job, outer, inner, length, *tile) for tile in tiles)]


def _has_long_functions(x: Expr) -> bool:
    """In float64 they take so many registers that a thread has room for one element."""
    return any(
        isinstance(term, Apply) and term.op in TRANSCENDENTALS and term.dtype is DType.float64
        for term in walk(x)
    )


def _is_worth_tuning(job: KernelJob, rows: Dim, length: int) -> bool:
    outputs = dims.extent_of(job.kernel.indices)
    is_large = dims.at_most(1 << 19, outputs) or dims.at_most(1 << 24, rows * length)
    return is_large and not job.kernel.symbols


def _is_gemv(job: KernelJob) -> bool:
    """Tell whether it is one with enough rows to fill the GPU."""
    outputs = dims.estimate(dims.extent_of(job.kernel.indices))
    return isinstance(anchor_of(job.kernel.body), Dot) and outputs >= 4 * job.target.processors


def _is_read_once(load: Load, row: Index) -> bool:
    """Only a long row is a matrix's; a convolution's windows overlap."""
    stride = dims.stride_along(offset_of(load), row)
    return stride is not None and dims.at_most(_SHORTEST_STREAMED, stride)


def _loads(reduction: Reduction) -> bool:
    return any(not x.variables.isdisjoint(reduction.over) for x in expr.loads_in(reduction))


def _only_needs(reduction: Reduction, indices: Sequence[Index]) -> bool:
    return set(dims.indices_in(reduction.variables)) <= set(indices)


def _runs_along(x: Expr, indices: Sequence[Index]) -> bool:
    """Tell whether the load with most indices is contiguous along one of these."""
    loads = expr.loads_in(x)
    widest = max(loads, key=lambda load: len(dims.indices_in(load.variables)), default=None)
    return widest is not None and any(dims.stride_along(offset_of(widest), i) == 1 for i in indices)


def _is_better_serial(reduction: Reduction, indices: Sequence[Index]) -> bool:
    extent, outputs = reduction.extent, dims.estimate(dims.extent_of(indices))
    if isinstance(extent, int) and extent <= MOST_UNROLLED:
        return extent <= _FEW_TERMS or outputs >= _FEW_OUTPUTS
    loads = expr.loads_in(reduction)
    is_outer_product = len(indices) > 1 and not any(x.variables >= {*indices} for x in loads)
    return outputs >= _ENOUGH_OUTPUTS and (
        is_outer_product or not _runs_along(reduction, reduction.over)
    )


def snug(extent: Dim, most: int) -> int:
    """Return the widest tile that leaves few lanes idle."""
    if not isinstance(extent, int):
        return min(most, max(64, power_of_two(dims.estimate(extent) // 32)))
    width = min(most, power_of_two(extent))
    while width > 32 and -extent % width > extent // 8:
        width //= 2
    return width


def _elementwise(job: KernelJob, area: int) -> Candidate:
    """Columns follow the output through memory, and rows the input."""
    kernel = job.kernel
    order = by_falling_stride(kernel.indices[:-1], kernel.body)
    transposes = _runs_along(kernel.body, order[-1:])
    row, terms = flattened(order if transposes else kernel.indices[:-1], kernel.target, kernel.body)
    column = kernel.indices[-1] if kernel.indices else Index(-2, 1)
    outputs = row.extent * column.extent
    if isinstance(outputs, int):
        area = min(area, max(128, power_of_two(outputs // job.target.processors)))
    width = snug(column.extent, 32 if transposes else min(area, 256)) if row.extent != 1 else area
    height = area // width
    if isinstance(row.extent, int):
        height = min(height, power_of_two(row.extent))

    emitter = Emitter(Writer(job))
    counts = dims.ceildiv(row.extent, height), dims.ceildiv(column.extent, width)
    down, along = emitter.program(*counts)
    if dims.mod(row.extent, height) == 0:
        # What is the same for all of a tile's rows, such as a batch's statistics, is found once.
        block, lane = Index(-3, counts[0]), Index(-4, height)
        terms = tuple(substitute(term, {row: block * height + lane}) for term in terms)
        emitter = emitter.given(block, down).spanning(lane, 0, height)
    else:
        emitter = emitter.spanning(row, 0, height, down)
    emitter = emitter.spanning(column, 1, width, along)
    target, body = terms
    emitter = with_pairs(emitter, body, column)
    if kernel.in_place:  # It may have several stores, and no load could pass one.
        emitter.preload(body)
    emitter.store(target, emitter.of(body))
    return Candidate((emitter.writer.finish(dims.product(counts), warps=2 if area == 512 else 4),))


def _row_tiles(job: KernelJob, rows: Dim, length: Dim, across: bool) -> list[tuple[int, int, int]]:
    """With `across`, neighbouring rows are neighbours in memory, and so share a tile."""
    most_rows = power_of_two(rows) if isinstance(rows, int) else 1 << 10
    busy = power_of_two(dims.estimate(rows) // (2 * job.target.processors))
    if across:
        height = min(most_rows, max(32, min(busy, 64)))
        width = min(4096 // height, power_of_two(dims.estimate(length, 4096)))
        is_big = isinstance(work := rows * length, int) and work >= 1 << 19
        return [(height, width, each) for each in (16, 64, 128)[: 3 if is_big else 1]]
    if not isinstance(length, int):
        return [(min(most_rows, 4), 128, 8), (1, 2048, 8)]
    if _is_gemv(job) and length >= 2048:
        return [(2, 2048, 32)]  # Few threads to a row keep the last step, across lanes, cheap.
    width = power_of_two(length) if length <= _LONGEST_ROW_IN_REGISTERS else 4096
    height = max(1, min(most_rows, 2048 // width, max(busy, 256 // width)))
    # With a warp to itself, a row needs no barriers.
    is_tuned = _is_worth_tuning(job, rows, length)
    alone = [(1, width, width // 32)] if is_tuned and 1024 <= width <= 2048 else []
    deeper = [(max(height, 2048 // width), width, 32)] if is_tuned else []
    return [(height, width, 8), *alone, *deeper]


def _by_rows(
    job: KernelJob,
    outer: Sequence[Index],
    inner: Sequence[Index],
    length: Dim,
    height: int,
    width: int,
    each: int,
) -> Candidate:
    """A program takes some rows. Each reduction, and then the output, sweeps along them.

    A thread holds `each` elements of a tile.
    """
    row, terms = flattened(outer, job.kernel.target, job.kernel.body)
    column, (target, body) = flattened(inner, *terms)
    emitter = Emitter(Writer(job), most_lanes=width)
    if _is_gemv(job):
        weights = expr.loads_in(*reductions_in(body))
        emitter.writer.streamed = {x.value for x in weights if _is_read_once(x, row)}
    [down] = emitter.program(programs := dims.ceildiv(row.extent, height))
    emitter = emitter.spanning(row, 0, height, down)
    count = min(width, power_of_two(column.extent)) if isinstance(column.extent, int) else width
    with emitter.sweeping(column, count, emitter.writer.body) as lanes:
        swept = with_pairs(lanes, body, column)
        swept.preload(body)
        swept.store(target, swept.of(body))

    waves = dims.ceildiv(programs * height * width, job.target.processors << 13)
    cost = waves * (1 + dims.ceildiv(length, width))
    warps = max(1, min(height * width // (32 * each), 512 // job.target.warp_size))
    # A GEMV keeps memory busy, so a prefetch for the next kernel would only get in its way.
    routine = emitter.writer.finish(programs, warps, prefetches=not _is_gemv(job))
    return Candidate((routine,), cost)
