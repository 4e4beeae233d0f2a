"""Runs the kernels that `fuse_depthwise` has grouped, a band of an image's lines at a time.

A driver comes before them in the table of launches. It calls each kernel on the units of a band,
with a copy of its launch in which the images between the kernels point to scratch. Where that would
not pay, the driver has no units and the kernels run as usual. The results are the same either way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from planish.backends.cpu.codegen.frame import Generated
from planish.backends.cpu.codegen.integers import Int, Runtime, ceil, least, most, reg_of, where
from planish.backends.cpu.codegen.llvm import I64, PTR, VOID, Block, Module, Reg, Type, constant
from planish.backends.cpu.codegen.work import (
    MOST_BLOCK_ROWS,
    MatmulWork,
    Partition,
    Size,
    WindowWork,
    Work,
)
from planish.backends.cpu.passes.depthwise import NARROWEST_LINE, Reach, reach_of, sides_of
from planish.backends.kernel import Launch
from planish.executable.cpu import abi
from planish.executable.cpu.abi import CACHE_LINE, Base, LaunchWord
from planish.ir import dims
from planish.ir.expr import Value

_BAND_BYTES = 256 << 10
_CACHED_BYTES = 640 << 10
"""Of the images between the kernels, for each thread. Less stays in its L2 cache anyway."""
_MOST_WEIGHT_BYTES = 192 << 10
"""They are read again for each line."""
_BUFFER_BYTES = abi.SCRATCH_BYTES // 4
"""The two images take the last two quarters of scratch."""
_MOST_SETTINGS = 3
_LINES_PER_TASK = 32
"""A task computes the lines that it shares with its neighbours again, so tasks are long."""


class _Stage(NamedTuple):
    work: MatmulWork | WindowWork
    output: Value
    reach: Reach | None
    """How it reads the stage before."""

    def line_bytes(self, size: Size) -> Int:
        return size(dims.product(sides_of(self.output)[2:])) * self.output.dtype.itemsize

    def line_units(self, size: Size) -> Int:
        return size(self.work.panels if isinstance(self.work, MatmulWork) else self.work.line_units)


@dataclass(frozen=True)
class _DriverWork:
    """A unit is a line of the last stage. Settles the lines of a band, and each stage's sizes."""

    stages: tuple[_Stage, ...]

    def band(self, size: Size, threads: Int) -> Int:
        """Return how many lines a band has, or 0 if the stages are not to be interleaved."""
        between = [
            (x, after.reach)
            for x, after in zip(self.stages, self.stages[1:], strict=False)
            if after.reach
        ]
        lines = most(
            1, _BAND_BYTES // most(1, sum(x.line_bytes(size) * r.stride for x, r in between))
        )
        pays = (
            sum(size(x.output.size) * x.output.dtype.itemsize for x, _ in between)
            > threads * _CACHED_BYTES
        )
        for stage, (stride, first, last) in between:
            pays &= stage.line_bytes(size) >= CACHE_LINE
            pays &= ((lines - 1) * stride + last - first + 1) * stage.line_bytes(
                size
            ) <= _BUFFER_BYTES - CACHE_LINE
        for work, output, _ in self.stages:
            if isinstance(work, MatmulWork):
                width, weights = size(sides_of(output)[2]), work.taps * work.depth * work.panels
                pays &= (width >= NARROWEST_LINE) & (width <= MOST_BLOCK_ROWS - work.tile_rows)
                pays &= size(weights) * work.panel_bytes <= _MOST_WEIGHT_BYTES
        return where(pays, lines, 0)

    def partition(self, size: Size, threads: Int) -> Partition:
        band = self.band(size, threads)
        units = where(band, size(dims.product(sides_of(self.stages[-1].output)[:2])), 0)
        each = where(threads > 1, least(16, ceil(units, threads * _LINES_PER_TASK)), 1)
        sizes = (
            (size(sides_of(x.output)[1]), x.line_bytes(size), x.line_units(size))
            for x in self.stages
        )
        return Partition(
            units, least(units, threads * each), (band, *(n for x in sizes for n in x))
        )


@dataclass(frozen=True)
class _StageWork:
    """While the driver runs, a stage has no units of its own, and a matmul's blocks are lines."""

    stage: _Stage
    driver: _DriverWork

    def partition(self, size: Size, threads: Int) -> Partition:
        units, tasks, settings = self.stage.work.partition(size, threads)
        band = self.driver.band(size, threads)
        if settings:
            by_lines = size(sides_of(self.stage.output)[2]), 1, 0
            settings = tuple(where(band, *pair) for pair in zip(by_lines, settings, strict=True))
        return Partition(where(band, 0, units), where(band, 0, tasks), settings)


def interleave(
    launches: Sequence[Launch], works: Sequence[Work]
) -> tuple[Generated, list[Work]] | None:
    """Return the driver and each kernel's new work, if all their units go line by line."""
    stages: list[_Stage] = []
    for launch, work in zip(launches, works, strict=True):
        output = launch.node.output
        is_window = isinstance(work, WindowWork) and work.lines == dims.product(
            sides_of(output)[:2]
        )
        if not (isinstance(work, MatmulWork) or (isinstance(work, WindowWork) and is_window)):
            return None
        stages.append(
            _Stage(work, output, reach_of(launch.node, stages[-1].output) if stages else None)
        )
    driver = _DriverWork(tuple(stages))
    return Generated(_Driver(stages, launches).source(), driver), [
        _StageWork(x, driver) for x in stages
    ]


class _Driver:
    def __init__(self, stages: Sequence[_Stage], launches: Sequence[Launch]) -> None:
        self.stages, self.launches = stages, launches

    def source(self) -> str:
        module = Module()
        with module.function(abi.KERNEL_NAME, PTR, PTR, I64, I64, PTR) as (top, arguments):
            launch, self.bases, first, end, self.scratch = arguments
            band, *sizes = (
                top.word(launch, LaunchWord.arguments + n) for n in range(1 + 3 * len(self.stages))
            )
            self.heights, self.line_bytes, self.line_units = (sizes[n::3] for n in range(3))
            self.copies = []
            for each in self.launches:
                launch = top.offset(launch, top.word(launch, LaunchWord.length), "i64")
                self.copies.append(self._copy(top, launch, each))
            self.held = [
                [top.variable(constant(0, I64)) for _ in range(2)] for _ in self.stages[:-1]
            ]
            line = top.variable(first)
            with top.repeat() as (b, again):
                start, height = Runtime(b, line.get(b)), Runtime(b, self.heights[-1])
                stop = least(
                    least(start + Runtime(b, band), Runtime(b, end)),
                    start - start % height + height,
                )
                self._compute(b, len(self.stages) - 1, start, stop)
                line.set(b, reg_of(stop))
                again.set(b, b.compare("slt", reg_of(stop), end))
        return str(module)

    def _copy(self, b: Block, launch: Reg, of: Launch) -> Reg:
        buffers, symbols = len(of.values), len(of.kernel.symbols)
        copy = b.allocate(8 * (LaunchWord.arguments + 2 * buffers + symbols + _MOST_SETTINGS))
        with b.loop(0, b.word(launch, LaunchWord.length)) as (each, n):
            each.store(each.word(launch, n), each.offset(copy, n, "i64"))
        return copy

    def _compute(self, b: Block, number: int, start: Int, stop: Int) -> None:
        """Run a stage on some lines of one image. Lines are counted through the whole batch."""
        if (reach := self.stages[number].reach) is not None:
            height, before = (Runtime(b, self.heights[n]) for n in (number, number - 1))
            top = start % height
            ends = (
                top * reach.stride + reach.first,
                (top + stop - start - 1) * reach.stride + reach.last + 1,
            )
            self._provide(
                b, number - 1, *(start // height * before + least(most(x, 0), before) for x in ends)
            )
        copy, units = self.copies[number], Runtime(b, self.line_units[number])
        arguments = copy, self.bases, reg_of(start * units), reg_of(stop * units), self.scratch
        b.call(b.word(copy, LaunchWord.function, PTR), VOID, *arguments)

    def _provide(self, b: Block, number: int, start: Int, stop: Int) -> None:
        """Put these lines of a stage's image in its buffer. Those already there move up."""
        buffer = b.offset(self.scratch, abi.SCRATCH_BYTES - (number + 1) * _BUFFER_BYTES)
        line_bytes, (first, end) = Runtime(b, self.line_bytes[number]), self.held[number]
        fresh = most(start, Runtime(b, end.get(b)))
        kept = b.offset(buffer, reg_of((start - Runtime(b, first.get(b))) * line_bytes))
        with b.loop(0, reg_of((fresh - start) * line_bytes), CACHE_LINE) as (each, at):
            each.store(
                each.load(Type("i8", CACHE_LINE), each.offset(kept, at)), each.offset(buffer, at)
            )
        first.set(b, reg_of(start))
        end.set(b, reg_of(stop))
        origin = Runtime(b, b.convert("ptrtoint", buffer, "i64")) - start * line_bytes
        for n in (number, number + 1):
            word = LaunchWord.arguments + 2 * self.launches[n].values.index(
                self.stages[number].output
            )
            b.store(constant(Base.absolute, I64), b.offset(self.copies[n], word, "i64"))
            b.store(reg_of(origin), b.offset(self.copies[n], word + 1, "i64"))
        with b.when(b.compare("slt", reg_of(fresh), reg_of(stop))) as some:
            self._compute(some, number, Runtime(some, reg_of(fresh)), Runtime(some, reg_of(stop)))
