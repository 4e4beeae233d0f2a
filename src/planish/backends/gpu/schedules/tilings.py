"""Picks a matmul's tile sizes and split-K factors, and estimates their times."""

from __future__ import annotations

import math
from dataclasses import dataclass

from planish.backends.gpu.codegen.float32 import Method
from planish.backends.gpu.codegen.writer import power_of_two, powers_in
from planish.executable.gpu.target import Target
from planish.ir import dims
from planish.ir.dims import Dim


@dataclass(frozen=True)
class Tiling:
    height: int
    width: int
    """Any multiple of 16, so that tiles can come to a whole number for each SM."""
    depth: int
    warps: int
    stages: int
    tma: bool = False
    """Whether plain matrices are loaded with TMA."""
    tma_store: bool = False
    persistent: int = 0
    """How many persistent programs each SM has; 0 for one program to a tile."""


@dataclass(frozen=True)
class Problem:
    target: Target
    batch: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    run: Dim
    """How much of the depth lies together in memory: for a convolution, the channels."""
    itemsize: int
    has_matrices: bool
    sums: int
    """How many matmuls share the left operand. Each gets its part of a tile's width."""
    fields: int
    """How many of the right operand's elements share a word, if they are packed codes."""
    method: Method

    @property
    def is_swapped(self) -> bool:
        """Whether the operands are swapped: only the first can come from Hopper's registers."""
        return self.fields > 1 and self.itemsize == 2

    @property
    def outputs(self) -> Dim:
        return self.batch * self.rows * self.columns

    def counts(self, tiling: Tiling) -> tuple[Dim, Dim, Dim]:
        return (
            dims.ceildiv(self.rows, tiling.height),
            dims.ceildiv(self.columns, tiling.width),
            dims.ceildiv(self.depth, tiling.depth),
        )

    def tiles(self, tiling: Tiling) -> Dim:
        return self.batch * dims.product(self.counts(tiling)[:2])


_HALF = (
    Tiling(64, 32, 128, warps=4, stages=4),
    Tiling(64, 64, 64, warps=4, stages=5),
    Tiling(128, 128, 64, warps=8, stages=3),
    Tiling(128, 128, 64, warps=4, stages=3, tma=True, tma_store=True),
    Tiling(128, 64, 64, warps=4, stages=4, tma=True),
    Tiling(128, 256, 64, warps=8, stages=3),
    Tiling(128, 192, 64, warps=8, stages=4, tma=True),
    Tiling(128, 160, 64, warps=8, stages=5, tma=True),
    Tiling(128, 320, 64, warps=8, stages=3, tma=True),
    Tiling(128, 96, 64, warps=8, stages=4),
    Tiling(64, 16, 128, warps=4, stages=5),
    Tiling(64, 128, 64, warps=4, stages=6, tma=True),
    Tiling(128, 128, 128, warps=8, stages=3, tma=True),
    Tiling(128, 256, 64, warps=8, stages=3, tma=True, tma_store=True, persistent=1),
    Tiling(128, 128, 64, warps=8, stages=4, tma=True, tma_store=True, persistent=1),
)
_SHALLOW = (
    Tiling(64, 128, 64, warps=4, stages=3, tma=True, tma_store=True),
    Tiling(64, 256, 64, warps=4, stages=2, tma=True, tma_store=True),
    Tiling(64, 64, 64, warps=4, stages=2, tma=True, tma_store=True),
)
"""A short sum waits for memory, which many small programs to an SM hide best."""
_DEEPEST_SHALLOW = 512
_BYTE = (
    Tiling(64, 32, 128, warps=4, stages=4),
    Tiling(64, 64, 128, warps=4, stages=4),
    Tiling(128, 128, 128, warps=4, stages=3, tma=True),
    Tiling(128, 128, 128, warps=4, stages=3, tma=True, tma_store=True),
    Tiling(128, 64, 128, warps=4, stages=4, tma=True),
    Tiling(64, 128, 128, warps=4, stages=3, tma=True),
    Tiling(256, 64, 128, warps=8, stages=3),
)
_PACKED = (
    Tiling(16, 128, 256, warps=8, stages=3),
    Tiling(64, 128, 256, warps=8, stages=3, tma=True),
    Tiling(256, 128, 128, warps=8, stages=3, tma=True),
    Tiling(16, 64, 256, warps=4, stages=3),
)
_SINGLE = (
    Tiling(32, 32, 32, warps=4, stages=3),
    Tiling(64, 64, 16, warps=4, stages=3),
    Tiling(128, 128, 16, warps=8, stages=3),
    Tiling(128, 64, 16, warps=4, stages=3),
)
_TF32 = (
    Tiling(64, 32, 32, warps=4, stages=4),
    Tiling(64, 64, 32, warps=4, stages=3),
    Tiling(128, 128, 32, warps=8, stages=3),
    Tiling(128, 64, 32, warps=4, stages=3),
    Tiling(128, 64, 32, warps=8, stages=3),
    Tiling(128, 96, 32, warps=8, stages=3),
)
_FOR_ANY_SIZE = 3
"""The first few tilings are all that a matmul of unknown sizes gets."""
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_NEVER = 1 << 40
_MOST_TUNED = 5
_WORTH_TUNING = 1 << 22
"""Multiplications."""


def options(problem: Problem) -> list[tuple[Tiling, int]]:
    """Return the tilings that are worth compiling, each with its likely numbers of splits."""
    work = problem.outputs * problem.depth
    single = _SINGLE if problem.method is Method.fma else _TF32
    kinds = {1: _BYTE, 2: _HALF if problem.fields == 1 else _PACKED, 4: single}
    kind = kinds[problem.itemsize] if problem.target.has_tensor_cores else _SINGLE
    listed = kind[: None if isinstance(work, int) else _FOR_ANY_SIZE]
    every = [
        (tiling, splits)
        for tiling in dict.fromkeys(_fitted(problem, tiling) for tiling in listed)
        for splits in _SPLITS
        if (splits == 1 or _can_split(problem, tiling, splits)) and _can_persist(problem, tiling)
    ]
    if not isinstance(work, int):
        return every
    every.sort(key=lambda option: dims.estimate(cost(problem, *option)))
    codes = list(dict.fromkeys((tiling, splits > 1) for tiling, splits in every))[:_MOST_TUNED]
    tuned = [(tiling, splits) for tiling, splits in every if (tiling, splits > 1) in codes]
    if kind is _HALF and dims.at_most(problem.depth, _DEEPEST_SHALLOW):
        small, enough = (_fitted(problem, x) for x in _SHALLOW), 2 * problem.target.processors
        tuned += [(x, 1) for x in small if dims.at_most(enough, problem.tiles(x))]
    return [*dict.fromkeys(tuned)] if work >= _WORTH_TUNING else every[:1]


def _fitted(problem: Problem, tiling: Tiling) -> Tiling:
    """Shrink a tiling to the matmul's sizes and the GPU's shared memory."""

    def at_most(side: int, extent: Dim) -> int:
        return min(side, max(16, power_of_two(extent))) if isinstance(extent, int) else side

    height, width = tiling.height, max(tiling.width // problem.sums // 16 * 16, 16)
    if problem.is_swapped:
        height, width = min(height, 256 // problem.sums), tiling.width
    height, width = at_most(height, problem.rows), at_most(width, problem.columns)
    depth = max(at_most(tiling.depth, problem.depth), 32 // problem.itemsize, 4 * problem.fields)
    if isinstance(problem.run, int) and problem.run % 32 == 0:
        depth = math.gcd(depth, problem.run)
    elif problem.itemsize == 1 and dims.mod(problem.run, 16) != 0:
        depth = 32  # Each byte is a load of its own, and takes a register.
    stage_bytes = _bytes_of_step(problem, height, width * problem.sums) * depth
    stages = max(1, min(tiling.stages, problem.target.shared_bytes // stage_bytes))
    if isinstance(problem.depth, int) and not tiling.persistent:
        stages = min(stages, 1 + -(-problem.depth // depth))
    warps = tiling.warps if (width if problem.is_swapped else height) >= 128 else 4
    tma = tiling.tma and problem.has_matrices
    return Tiling(height, width, depth, warps, stages, tma, tiling.tma_store, tiling.persistent)


def _bytes_of_step(problem: Problem, height: int, width: int) -> int:
    """Packed codes come to about a byte each, with their scales."""
    return height * problem.itemsize + width * (problem.itemsize if problem.fields == 1 else 1)


def _can_persist(problem: Problem, tiling: Tiling) -> bool:
    """Persistent programs gain only if some get a second tile."""
    return not tiling.persistent or dims.estimate(problem.tiles(tiling)) > problem.target.processors


def _can_split(problem: Problem, tiling: Tiling, splits: int) -> bool:
    tiles = problem.tiles(tiling)
    if tiling.persistent:
        return False
    if not isinstance(problem.depth, int) or problem.depth < 384 * splits or problem.sums > 1:
        return False
    if isinstance(tiles, int):
        return tiles * splits <= 3 * problem.target.processors
    return tiling.height <= 64


def cost(problem: Problem, tiling: Tiling, splits: int) -> Dim:
    """Return about how many nanoseconds the busiest SM of an H100 takes.

    The constants are a fit to the times of 16-bit matmuls in BERT, ViT, ResNet and a UNet.
    """
    rounds = dims.ceildiv(problem.tiles(tiling) * splits, problem.target.processors)
    height, width = tiling.height, tiling.width * problem.sums
    single = {Method.fma: 150, Method.compensated: 350, Method.tf32: 2000}[problem.method]
    rate = {1: 10000, 2: 6000, 4: single}[problem.itemsize]
    multiplying = height * width / (rate if problem.target.has_tensor_cores else single)
    loading = _bytes_of_step(problem, height, width) / 85
    rereading = (len(powers_in(tiling.width)) * problem.sums - 1) * height / 140
    decoding = width / 30 if problem.fields > 1 else 0
    step = round(tiling.depth * (max(multiplying, loading) + rereading + decoding))
    program = dims.ceildiv(problem.counts(tiling)[2], splits) * step + height * width // 7 + 170
    if tiling.persistent:  # Only the first tile waits for its loads, and the last for its store.
        return rounds * (program - height * width // 14) + 1000
    total = rounds * program
    shared_bytes = _bytes_of_step(problem, height, width) * tiling.depth * tiling.stages
    if 2 * shared_bytes <= problem.target.shared_bytes:
        # From two rounds on, one program's epilogue overlaps with another's loop.
        total = dims.maximum(program, total * 87 // 100)
    if splits > 1:  # Over three rounds of programs need no more.
        total += 1060 + problem.outputs * splits // 590 + rounds // 4 * _NEVER
    return total
