"""How a kernel's work is partitioned for given sizes and threads. It never changes the results.

`partition` runs on values of the entry function, so it branches with `where`, not with `if`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from planish.backends.cpu.codegen.integers import Int, ceil, least, most, round_up, where
from planish.backends.cpu.dots import SPARSE_DEPTH
from planish.executable.cpu.abi import CACHE_LINE
from planish.ir.dims import Dim

MOST_BLOCK_ROWS = 512
MOST_QUERY_PANELS = 16
MOST_QUERIES_TOGETHER = 8

_CYCLES_PER_TASK = 4000
"""Less work than this is not worth another thread's attention."""
_TASKS_PER_THREAD = 16
_LEFT_BLOCK_BYTES = 512 << 10
_SHARED_BYTES = 4 << 20
_CACHED_BYTES = 256 << 10
_TILES_PER_THREAD = 8
_FEWEST_PATCHES = 4
_FEWEST_SPARSE_ROWS = 6
_MERGING_CYCLES = 100

Size = Callable[[Dim], Int]


class Partition(NamedTuple):
    units: Int
    tasks: Int
    settings: tuple[Int, ...]
    """The kernel's last arguments."""

    @staticmethod
    def of(units: Int, cycles: Int, threads: Int, *settings: Int) -> Partition:
        """`cycles` is a rough figure for the whole kernel."""
        limit = where(threads > 1, threads * _TASKS_PER_THREAD, 1)
        # Once a barrier is paid for, more threads add little to it.
        finer = where((threads > 4) & (cycles >= _CYCLES_PER_TASK), 4, 1)
        tasks = least(least(units, limit), 1 + finer * cycles // _CYCLES_PER_TASK)
        even = where((units > tasks) & (tasks > threads), tasks - tasks % threads, tasks)
        return Partition(units, even, settings)


def _units_wanted(threads: Int) -> Int:
    """A few threads get equal shares of a few large units. Many need small ones to end together."""
    return threads * where(threads > 4, 8, 4)


class Work(Hashable, Protocol):
    def partition(self, size: Size, threads: Int) -> Partition: ...


@dataclass(frozen=True)
class PlainWork:
    units: Dim
    cycles: Dim

    def partition(self, size: Size, threads: Int) -> Partition:
        return Partition.of(size(self.units), size(self.cycles), threads)


@dataclass(frozen=True)
class DecodingWork:
    """The work of attention for single queries. The setting is how many of them a unit takes."""

    members: Dim
    """The queries."""
    sharing: Dim
    """How many neighbours read the same keys."""
    cycles: Dim

    def partition(self, size: Size, threads: Int) -> Partition:
        queries = size(self.members)
        together = most(1, least(ceil(queries, threads), MOST_QUERIES_TOGETHER))
        return Partition.of(ceil(queries, together), size(self.cycles), threads, together)


@dataclass(frozen=True)
class WindowWork:
    """The work of a sliding window, whose units go through the lines of the images in order."""

    lines: Dim
    line_units: Dim
    cycles: Dim

    def partition(self, size: Size, threads: Int) -> Partition:
        return Partition.of(size(self.lines * self.line_units), size(self.cycles), threads)


@dataclass(frozen=True)
class Alternative:
    """The work of one of a kernel's two schedules: that for at most `few` rows, or the other."""

    work: Work
    rows: Dim
    few: int
    is_for_few: bool

    def partition(self, size: Size, threads: Int) -> Partition:
        units, tasks, settings = self.work.partition(size, threads)
        rows = size(self.rows)
        is_chosen = rows <= self.few if self.is_for_few else rows > self.few
        return Partition(where(is_chosen, units, 0), where(is_chosen, tasks, 0), settings)


@dataclass(frozen=True)
class MatmulWork:
    """Settles the rows of a block, whether units go block by block, and the step of prefetching."""

    batch: Dim
    height: Dim
    panels: Dim
    taps: Dim
    depth: Dim
    tile_rows: int
    tile_vectors: int
    panel_bytes: int
    """Of one step of depth."""

    def partition(self, size: Size, threads: Int) -> Partition:
        batch, height, panels = size(self.batch), size(self.height), size(self.panels)
        depth, rows = size(self.taps) * size(self.depth), self.tile_rows
        row_bytes = most(1, size(self.depth)) * 4
        tallest = least(MOST_BLOCK_ROWS, most(_LEFT_BLOCK_BYTES // row_bytes, 22 * rows))
        row_tiles = ceil(height, rows)
        blocks = ceil(row_tiles, tallest // rows)
        # A thread keeps to its own part of the larger operand, and shares the smaller. Keeping to
        # its rows also saves fetching them from another core, which is worth a small right operand.
        right_bytes = depth * panels * self.panel_bytes
        is_tall = (row_tiles >= _TILES_PER_THREAD * threads) & (right_bytes <= _SHARED_BYTES)
        by_rows = is_tall | (height * row_bytes >= right_bytes)
        shared = most(blocks, ceil(_units_wanted(threads), panels * batch))
        shared = least(row_tiles, where(by_rows, round_up(shared, threads), shared))
        block_tiles = most(1, ceil(row_tiles, where(threads > 1, shared, blocks)))
        units = batch * panels * ceil(row_tiles, block_tiles)
        # The tiles of a block share the prefetching of the next block between them.
        step = least(CACHE_LINE, ceil(self.panel_bytes, block_tiles))
        cycles = batch * height * panels * self.tile_vectors * (depth + 8) // 2
        # A few rows wait for memory, unless the right operand stays in the L2 cache.
        cycles = most(cycles, where(right_bytes >= _CACHED_BYTES, batch * right_bytes // 16, 0))
        return Partition.of(units, cycles, threads, block_tiles * rows, by_rows, step)


class SparseWork(MatmulWork):
    """Blocks are tall, as their rows share the cost of bringing weights into the L1 cache. The step
    of prefetching is for each row."""

    def partition(self, size: Size, threads: Int) -> Partition:
        height, panels, tile = size(self.height), size(self.panels), self.tile_rows
        depth = size(self.taps) * size(self.depth)
        blocks = most(1, ceil(height, MOST_BLOCK_ROWS // 2))
        left_bytes = height * size(self.depth) * 4
        by_rows = 2 * left_bytes >= depth * panels * self.panel_bytes
        # Shorter blocks cost more, so take few turns unless that leaves many threads idle.
        turns = ceil(panels * blocks, threads)
        is_even = 6 * (turns * threads % panels) <= turns * threads
        spare = where(is_even, turns, most(turns, 4)) * threads // panels
        blocks = where(by_rows & (height >= 64 * threads), round_up(blocks, threads), spare)
        rows = round_up(most(_FEWEST_SPARSE_ROWS, ceil(height, blocks)), tile)
        step = round_up(ceil(SPARSE_DEPTH * self.panel_bytes, rows), CACHE_LINE)
        cycles = (height + _FEWEST_SPARSE_ROWS) * panels * self.tile_vectors * depth // 4
        return Partition.of(panels * ceil(height, rows), cycles, threads, rows, by_rows, step)


@dataclass(frozen=True)
class WinogradWork:
    """Settles the patches of a block, the panels of a unit, and the step of prefetching."""

    patches: Dim
    panels: Dim
    patch_cycles: Dim
    """For one panel."""
    most_patches: int
    tile_rows: int
    panel_bytes: int

    def partition(self, size: Size, threads: Int) -> Partition:
        patches, panels = size(self.patches), size(self.panels)
        blocks = ceil(patches, self.most_patches)
        # Each unit transforms its block anew, so panels are shared out only if blocks are few.
        is_even = (blocks % threads < 1) | (blocks >= 2 * threads)
        groups = least(panels, where(is_even, ceil(threads, blocks), threads))
        blocks = where(groups > 1, blocks, round_up(blocks, threads))
        group_panels = ceil(panels, groups)
        # With threads left over, smaller blocks pay, though each reads all its filters.
        spare = least(threads // ceil(panels, group_panels), ceil(patches, _FEWEST_PATCHES))
        block_patches = most(2, round_up(ceil(patches, most(blocks, spare)), 2))
        units = ceil(patches, block_patches) * ceil(panels, group_panels)
        step = least(CACHE_LINE, ceil(self.panel_bytes, ceil(block_patches, self.tile_rows)))
        cycles = patches * panels * size(self.patch_cycles)
        return Partition.of(units, cycles, threads, block_patches, group_panels, step)


@dataclass(frozen=True)
class AttentionWork:
    """Settles how many panels of queries share one pass over the keys."""

    heads: Dim
    panels: Dim
    cycles: Dim
    sharing = 1

    @property
    def members(self) -> Dim:
        return self.heads * self.panels

    def partition(self, size: Size, threads: Int) -> Partition:
        heads, panels = size(self.heads), size(self.panels)
        wanted = where(threads > 1, ceil(_units_wanted(threads), heads), 1)
        each = most(1, ceil(panels, most(wanted, ceil(panels, MOST_QUERY_PANELS))))
        return Partition.of(heads * ceil(panels, each), size(self.cycles), threads, each)


@dataclass(frozen=True)
class SplitWork:
    """Attention whose keys are in parts. Settles too how many units share a group's parts.

    If several do, a second launch merges them, with a unit for each query or panel and no shares.
    """

    whole: AttentionWork | DecodingWork
    parts: Dim
    only_merges: bool = False

    def partition(self, size: Size, threads: Int) -> Partition:
        members, parts, cycles = map(size, (self.whole.members, self.parts, self.whole.cycles))
        is_short_of_work = (threads > 1) & (members < threads * size(self.whole.sharing))
        most_shares = where(is_short_of_work, parts, 1)
        groups, _, (together,) = self.whole.partition(size, ceil(threads, most_shares))
        shares = least(most_shares, ceil(_units_wanted(threads), groups))
        if self.only_merges:
            units = where(shares > 1, members, 0)
            return Partition.of(units, units * parts * _MERGING_CYCLES, threads, 1, parts, 0)
        return Partition.of(groups * shares, cycles, threads, together, parts, shares)
