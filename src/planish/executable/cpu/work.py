"""How a kernel's work is cut up for given sizes and threads. It never changes the results."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from planish.executable.cpu.abi import CACHE_LINE
from planish.ir.dims import Dim

MOST_BLOCK_ROWS = 512
MOST_QUERY_PANELS = 16

_CYCLES_PER_TASK = 4000
"""Less work than this is not worth another thread's attention."""
_TASKS_PER_THREAD = 16
_UNITS_PER_THREAD = 4
_LEFT_BLOCK_BYTES = 512 << 10
_SHARED_BYTES = 4 << 20
_TILES_PER_THREAD = 8

Size = Callable[[Dim], int]


class Partition(NamedTuple):
    units: int
    tasks: int
    settings: tuple[int, ...]
    """The kernel's last arguments."""

    @staticmethod
    def of(units: int, cycles: float, threads: int, *settings: int) -> Partition:
        """`cycles` is a rough figure for the whole kernel."""
        most = 1 if threads == 1 else threads * _TASKS_PER_THREAD
        tasks = min(units, most, 1 + int(cycles) // _CYCLES_PER_TASK)
        even = tasks - tasks % threads if units > tasks > threads else tasks
        return Partition(units, even, settings)


class Work(Hashable, Protocol):
    def partition(self, size: Size, threads: int) -> Partition: ...


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class PlainWork:
    units: Dim
    cycles: Dim

    def partition(self, size: Size, threads: int) -> Partition:
        return Partition.of(size(self.units), size(self.cycles), threads)


@dataclass(frozen=True)
class Alternative:
    """The work of one of a kernel's two schedules: that for at most `few` rows, or the other."""

    work: Work
    rows: Dim
    few: int
    is_for_few: bool

    def partition(self, size: Size, threads: int) -> Partition:
        whole = self.work.partition(size, threads)
        is_chosen = (size(self.rows) <= self.few) == self.is_for_few
        return whole if is_chosen else Partition(0, 0, whole.settings)


@dataclass(frozen=True)
class ProductWork:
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

    def partition(self, size: Size, threads: int) -> Partition:
        batch, height, panels = size(self.batch), size(self.height), size(self.panels)
        depth, rows = size(self.taps) * size(self.depth), self.tile_rows
        if batch * height * panels == 0:
            return Partition(0, 0, (rows, 0, 0))
        row_bytes = max(1, size(self.depth)) * 4
        tallest = min(MOST_BLOCK_ROWS, max(_LEFT_BLOCK_BYTES // row_bytes, 22 * rows))
        row_tiles = _ceil(height, rows)
        blocks = _ceil(row_tiles, tallest // rows)
        # A thread keeps to its own part of the larger operand, and shares the smaller. Keeping to
        # its rows also saves fetching them from another core, which is worth a small right operand.
        right_bytes = depth * panels * self.panel_bytes
        is_tall = row_tiles >= _TILES_PER_THREAD * threads and right_bytes <= _SHARED_BYTES
        by_rows = is_tall or height * row_bytes >= right_bytes
        if threads > 1:
            blocks = max(blocks, _ceil(threads * _UNITS_PER_THREAD, panels * batch))
            blocks = min(row_tiles, blocks + -blocks % threads if by_rows else blocks)
        block_tiles = _ceil(row_tiles, blocks)
        units = batch * panels * _ceil(row_tiles, block_tiles)
        # The tiles of a block share the prefetching of the next block between them.
        step = min(CACHE_LINE, _ceil(self.panel_bytes, block_tiles))
        cycles = batch * height * panels * self.tile_vectors * (depth + 8) / 2
        return Partition.of(units, cycles, threads, block_tiles * rows, by_rows, step)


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

    def partition(self, size: Size, threads: int) -> Partition:
        patches, panels = size(self.patches), size(self.panels)
        if patches == 0:
            return Partition(0, 0, (1, 1, 0))
        blocks = _ceil(patches, self.most_patches)
        # Each unit transforms its block anew, so panels are shared out only if blocks are few.
        groups = min(
            panels,
            _ceil(threads, blocks) if blocks % threads == 0 or blocks >= 2 * threads else threads,
        )
        if groups == 1:
            blocks += -blocks % threads
        block_patches = _ceil(_ceil(patches, blocks), 2) * 2
        group_panels = _ceil(panels, groups)
        units = _ceil(patches, block_patches) * _ceil(panels, group_panels)
        step = min(CACHE_LINE, _ceil(self.panel_bytes, _ceil(block_patches, self.tile_rows)))
        cycles = patches * panels * size(self.patch_cycles)
        return Partition.of(units, cycles, threads, block_patches, group_panels, step)


@dataclass(frozen=True)
class AttentionWork:
    """Settles how many panels of queries share one pass over the keys."""

    heads: Dim
    panels: Dim
    panel_cycles: Dim

    def partition(self, size: Size, threads: int) -> Partition:
        heads, panels = size(self.heads), size(self.panels)
        if heads * panels == 0:
            return Partition(0, 0, (1,))
        wanted = 1 if threads == 1 else _ceil(threads * _UNITS_PER_THREAD, heads)
        each = _ceil(panels, max(wanted, _ceil(panels, MOST_QUERY_PANELS)))
        cycles = heads * panels * size(self.panel_cycles)
        return Partition.of(heads * _ceil(panels, each), cycles, threads, each)
