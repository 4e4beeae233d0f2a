"""Picks flash attention's tile sizes, and how many programs share each range of keys."""

from __future__ import annotations

from planish.backends.gpu.codegen.float32 import Method
from planish.backends.gpu.codegen.writer import power_of_two
from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.schedules.flash_attention import MOST_SPLITS, FlashAttention, Tiling
from planish.backends.kernel import Kernel
from planish.executable.gpu.candidates import Candidate
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.expr import loads_in
from planish.ir.reductions import Attend, fits_a_head
from planish.ir.terms import variables_of

_HALF = (
    Tiling(64, 128, warps=4, stages=2),
    Tiling(64, 64, warps=4, stages=3),
    Tiling(128, 64, warps=8, stages=3),
    Tiling(128, 128, warps=8, stages=3),
    Tiling(16, 128, warps=4, stages=2),
)
_TMA = (
    Tiling(64, 64, warps=4, stages=3, tma=True),
    Tiling(64, 128, warps=4, stages=2, tma=True),
    Tiling(128, 128, warps=8, stages=3, tma=True),
    Tiling(128, 64, warps=8, stages=2, tma=True),
)
_FEWEST_KEYS_BY_TMA = 512
_TF32 = (
    Tiling(128, 32, warps=8, stages=2),
    Tiling(64, 64, warps=4, stages=1),
    Tiling(128, 64, warps=8, stages=1),
)
_DECODING = (Tiling(16, 64, warps=4, stages=3), Tiling(16, 128, warps=4, stages=2))
_HALVED = (
    Tiling(64, 32, warps=4, stages=3),
    Tiling(128, 32, warps=8, stages=2),
    Tiling(64, 64, warps=4, stages=1),
    Tiling(128, 64, warps=8, stages=1),
    Tiling(64, 32, warps=4, stages=1),
)
_WIDEST = 512
_FEW_QUERIES = 16
_FEWEST_KEYS_SPLIT, _FEWEST_KEYS_DECODED_SPLIT = 512, 128
_KEYS_OF_A_SPLIT = 128
_SHORT_SPLITS = 8
"""Up to so many splits take half as many keys."""
_WORTH_TUNING = 1 << 20
"""Outputs times keys."""


def suits(kernel: Kernel, anchor: Attend) -> bool:
    return fits_a_head(anchor.roles(kernel.indices).columns) and fits_a_head(anchor.product.over)


def candidates(job: KernelJob, anchor: Attend) -> list[Candidate]:
    attention = FlashAttention(job)
    queries, keys = attention.row.extent, attention.key.extent
    work = dims.estimate(dims.extent_of([*job.kernel.indices, *anchor.over]))
    is_tuned = work >= _WORTH_TUNING and not job.kernel.symbols
    is_decoding = dims.at_most(queries, _FEW_QUERIES)
    tilings = _tilings(attention, is_decoding)[: None if is_tuned else 1]
    whole = [Candidate((attention.routine(tiling),)) for tiling in tilings]
    if is_tuned and not is_decoding:
        whole += [Candidate((attention.routine(tiling),)) for tiling in _tma_tilings(attention)]
    if _is_better_halved(job, anchor) and not is_decoding:
        halved = FlashAttention(job, halves_values=True)
        whole = [
            Candidate((halved.routine(x),)) for x in _HALVED[: None if is_tuned else 1]
        ] + whole
    if not job.kernel.symbols:
        split = [x for tiling in tilings[:2] for x in _split(attention, tiling, is_decoding)]
        # The autotuner sees one call, in which a cache may still be nearly empty.
        is_of_data = any(x.reads_memory for x in anchor.bounds)
        return split if split and (not is_tuned or (is_decoding and is_of_data)) else whole + split
    # With a KV cache, the count of keys has a size in it that the count of queries lacks.
    if is_decoding or not (isinstance(queries, int) or variables_of(keys) <= variables_of(queries)):
        [few, *_] = _tilings(attention, is_decoding=True)
        if not is_decoding:
            whole.append(Candidate((attention.routine(few),), _saving(attention)))
        return whole + _split(attention, few, is_decoding=True)
    return whole


def _is_better_halved(job: KernelJob, anchor: Attend) -> bool:
    """The sums of 64 queries, the fewest that Hopper's wgmma takes, must fit in registers."""
    columns = anchor.roles(job.kernel.indices).columns
    is_wide = [index.extent for index in columns] == [_WIDEST]
    return is_wide and anchor.precision.bits == 16 and job.target.arch == 90


def _saving(attention: FlashAttention) -> Dim:
    """The cost of a tiling for few queries: -1 if there are few, against the 0 of the others."""
    return dims.maximum(attention.row.extent - _FEW_QUERIES - 1, -1)


def _split(attention: FlashAttention, tiling: Tiling, is_decoding: bool) -> list[Candidate]:
    """Return the flash-decoding candidate, unless it is sure to have one part."""
    keys, wanted = attention.key.extent, 2 * attention.job.target.processors
    splits = dims.minimum(wanted // dims.maximum(attention.tiles(tiling), 1), MOST_SPLITS)
    short = dims.minimum(dims.ceildiv(keys, _KEYS_OF_A_SPLIT // 2), _SHORT_SPLITS)
    splits = dims.maximum(dims.minimum(splits, dims.maximum(keys // _KEYS_OF_A_SPLIT, short)), 1)
    fewest = _FEWEST_KEYS_DECODED_SPLIT if is_decoding else _FEWEST_KEYS_SPLIT
    if splits == 1 or dims.at_most(keys + 1, fewest):
        return []
    # It wins if all three are negative.
    cost = 2 * dims.maximum(dims.maximum(_saving(attention), fewest - 1 - keys), 1 - splits)
    routines = attention.routine(tiling, splits), attention.merging(splits)
    return [Candidate(routines, cost, attention.scratch_bytes(splits))]


def _tilings(attention: FlashAttention, is_decoding: bool) -> list[Tiling]:
    width = dims.estimate(dims.maximum(attention.depth.extent, attention.column.extent))
    if attention.attend.precision.bits > 16 or not attention.job.target.has_tensor_cores:
        queries = 64 if width <= 32 else 32 if width <= 128 else 16  # More spill their sums.
        tilings = [Tiling(queries, 32, warps=4, stages=2 if width <= 128 else 1)]
        if attention.method is not Method.fma and width <= 128 and not is_decoding:
            tilings = [*_TF32]
    elif width > 256:
        tilings = [Tiling(32, 64, warps=8, stages=2)]
    elif is_decoding:
        tilings = [*_DECODING[: 1 if width > 128 else None]]
    elif width > 192:
        tilings = [Tiling(64, 64, warps=4, stages=2), Tiling(128, 64, warps=8, stages=2)]
    else:
        is_long = width > 64 or bool(attention.attend.bounds)
        tilings = [*_HALF[1 if attention.job.kernel.symbols and is_long else 0 :]]
    rows = _FEW_QUERIES if is_decoding else attention.row.extent
    return [*dict.fromkeys(_fitted(attention, tiling, rows, width) for tiling in tilings)]


def _tma_tilings(attention: FlashAttention) -> list[Tiling]:
    target, is_half = attention.job.target, attention.attend.precision.bits == 16
    is_long = dims.at_most(_FEWEST_KEYS_BY_TMA, attention.key.extent)
    if not (is_half and is_long and (target.copies_in_bulk or target.interpreted)):
        return []
    matrices = attention.matrices

    def suits(tiling: Tiling) -> bool:
        in_flight = tiling.stages * tiling.keys * sum(x.width for x in matrices)
        fits = 2 * (in_flight + tiling.queries * matrices[0].width) <= target.shared_bytes
        return fits and all(x.suits(tiling.keys) for x in matrices)

    return [*filter(suits, _TMA)] if matrices else []


def _fitted(attention: FlashAttention, tiling: Tiling, rows: Dim, width: int) -> Tiling:
    """Shrink a tiling to the sizes, and until queries, keys and scores fit in shared memory."""

    def at_most(side: int, extent: Dim) -> int:
        return min(side, max(16, power_of_two(extent))) if isinstance(extent, int) else side

    queries, keys = at_most(tiling.queries, rows), at_most(tiling.keys, attention.key.extent)
    target = attention.job.target
    itemsize = attention.attend.precision.itemsize if target.has_tensor_cores else 4
    capacity = target.shared_bytes // itemsize
    while power_of_two(width) * (queries + keys) + queries * keys > capacity:
        if max(queries, keys) == 16:
            break
        queries, keys = (queries // 2, keys) if queries > keys else (queries, keys // 2)
    warps = tiling.warps if queries == tiling.queries or width > 256 else 4
    # In a paged cache a page's number is loaded first, and Triton gives that half of the stages.
    is_paged = any(loads_in(*load.index) for load in loads_in(attention.factors[1]))
    return Tiling(queries, keys, warps, 2 * tiling.stages - 1 if is_paged else tiling.stages)
