"""Register tiles: the inner loop of every product, and the transposition of a square of vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from planish.backends.cpu import abi, arithmetic
from planish.backends.cpu.llvm import I64, PTR, Block, Module, Reg, Type, Variable, constant
from planish.backends.cpu.target import Target
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.dtypes import DType

_UNROLL = 4
_MOST_ROWS = 8
"""Each row takes a general register for its pointer."""


class Accumulators:
    """A tile of sums, `rows` by `vectors`, that stays in registers."""

    def __init__(self, b: Block, initial: Sequence[Sequence[Reg]]) -> None:
        self.cells: list[list[Variable]] = [[b.variable(x) for x in row] for row in initial]

    def step(self, b: Block, scalar: Callable[[int], Reg], vectors: Sequence[Reg]) -> None:
        """Add to each row its `scalar` times `vectors`."""
        for number, row in enumerate(self.cells):
            factor = b.splat(scalar(number), vectors[0].type.lanes)
            for cell, vector in zip(row, vectors, strict=True):
                cell.set(b, b.fma(factor, vector, cell.get(b)))


def transpose(b: Block, vectors: Sequence[Reg]) -> list[Reg]:
    """Transpose as many vectors as each has lanes, by perfect shuffles."""
    rows, count = list(vectors), len(vectors)
    half = count // 2
    zips = [
        [lane // 2 + start + count * (lane % 2) for lane in range(count)] for start in (0, half)
    ]
    for _ in range(count.bit_length() - 1):
        rows = [b.shuffle(rows[i], rows[i + half], picks) for i in range(half) for picks in zips]
    return rows


@dataclass(frozen=True)
class Tile:
    """The shape of a matrix product's register tile. Its width is that of a packed panel."""

    rows: int
    vectors: int
    lanes: int
    packed: DType
    """The type of the right operand in memory."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def step_bytes(self) -> int:
        """What a panel holds for one step of depth."""
        return self.width * self.packed.itemsize

    @staticmethod
    def choose(target: Target, columns: Dim, packed: DType) -> Tile:
        """Take the widest tile that wastes few lanes on the last panel."""
        lanes, count = target.lanes(packed.compute), dims.estimate(columns)
        widest = target.registers // 8

        def cost(vectors: int) -> float:
            covered = -(-count // (vectors * lanes)) * vectors
            return covered * (1.25 if vectors == 1 else 1 + 0.04 * (widest - vectors))

        vectors = min(range(widest, 0, -1), key=cost)
        rows = (target.registers - 1 - vectors) // vectors
        return Tile(min(rows, _MOST_ROWS), vectors, lanes, packed)


@cache
def multiplier(tile: Tile) -> str:
    """Return the source of the routine that multiplies a few rows by one panel.

    It takes: a pointer for each tap and row; how many rows are in use; taps; depth; the panel;
    the tile of sums; whether to add to that; and where to prefetch from, by what step.
    """
    module = Module()
    parameters = (PTR, I64, I64, I64, PTR, PTR, I64, PTR, I64)
    with module.function(abi.KERNEL_NAME, *parameters) as (b, (table, count, *rest)):
        heights = sorted({1, 2, 4, tile.rows})
        _dispatch(b, count, heights, lambda block, rows: _multiply(block, tile, rows, table, *rest))
    return str(module)


def _dispatch(
    b: Block, count: Reg, heights: Sequence[int], emit: Callable[[Block, int], None]
) -> None:
    if len(heights) == 1:
        emit(b, heights[0])
        return
    with b.either(b.compare("sgt", count, heights[-2])) as (tall, short):
        emit(tall, heights[-1])
        _dispatch(short, count, heights[:-1], emit)


def _multiply(b: Block, tile: Tile, rows: int, table: Reg, *arguments: Reg) -> None:
    taps, depth, panel, sums, resumes, ahead, ahead_step = arguments
    vector = Type(arithmetic.element_of(tile.packed.compute), tile.lanes)
    scalar, packed = Type(vector.element), vector.of(arithmetic.element_of(tile.packed))
    total = Accumulators(b, [[constant(0, vector)] * tile.vectors] * rows)
    cells = [cell for row in total.cells for cell in row]
    places = [b.offset(sums, number * tile.lanes, scalar.element) for number in range(len(cells))]
    weights, prefetched = b.variable(panel), b.variable(ahead)

    def step(b: Block, lefts: Sequence[Reg]) -> None:
        right = weights.get(b)
        starts = (b.offset(right, at, packed.element) for at in range(0, tile.width, tile.lanes))
        vectors = [arithmetic.widen(b, b.load(packed, start), tile.packed) for start in starts]
        total.step(b, lambda row: b.load(scalar, lefts[row]), vectors)
        weights.set(b, b.offset(right, tile.step_bytes))
        b.prefetch(prefetched.get(b))
        prefetched.set(b, b.offset(prefetched.get(b), ahead_step))

    def run(outer: Block, sources: Sequence[Reg], start: Reg, stop: Reg, unroll: int) -> None:
        with outer.loop(start, stop, unroll) as (b, k):
            lefts = [b.offset(source, k, scalar.element) for source in sources]
            for extra in range(unroll):
                step(b, [b.offset(left, extra, scalar.element) for left in lefts])

    with b.loop(0, taps) as (tap, number):
        first = tap.offset(table, tap.mul(number, tile.rows), "ptr")
        sources, done = [tap.word(first, row, PTR) for row in range(rows)], constant(0, I64)
        if rows == tile.rows:
            whole = tap.binary("and", depth, -_UNROLL)
            run(tap, sources, done, whole, _UNROLL)
            done = whole
        run(tap, sources, done, depth, 1)
    # Earlier blocks are added last, or a long sum would round at every step to their size.
    with b.when(b.compare("ne", resumes, 0)) as later:
        for cell, place in zip(cells, places, strict=True):
            cell.set(later, later.add(cell.get(later), later.load(vector, place)))
    for cell, place in zip(cells, places, strict=True):
        b.store(cell.get(b), place)
