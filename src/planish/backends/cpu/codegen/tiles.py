"""The inner loop of every matmul, on a tile of sums in registers, and shuffles of such tiles."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from functools import cache, partial

from planish.backends.cpu.codegen import amx, arithmetic, instructions
from planish.backends.cpu.codegen.llvm import (
    I64,
    PTR,
    Block,
    Module,
    Reg,
    Type,
    Variable,
    constant,
)
from planish.backends.cpu.tile import Tile
from planish.executable.cpu import abi
from planish.executable.cpu.matmul_units import FMA, MatmulUnit, Shape
from planish.ir.dtypes import DType
from planish.numerics import narrow

_UNROLL = 4


class Copy(enum.IntEnum):
    """What to do with the wide copy of a panel. Widening competes with multiplying for the same
    ports, so when many tiles share a panel only the first one widens it."""

    unused = 0
    written = 1
    read = 2


class Accumulators:
    """A tile of sums, `rows` by `vectors`, that stays in registers."""

    def __init__(self, b: Block, initial: Sequence[Sequence[Reg]], unit: MatmulUnit) -> None:
        self.cells: list[list[Variable]] = [[b.variable(x) for x in row] for row in initial]
        self.unit = unit

    def step(self, b: Block, left: Callable[[int], Reg], vectors: Sequence[Reg]) -> None:
        """Add to each row its `left` operand, repeated to fill a vector, times `vectors`."""
        for number, row in enumerate(self.cells):
            factor = b.splat(left(number), row[0].type.lanes)
            for cell, vector in zip(row, vectors, strict=True):
                cell.set(b, instructions.multiply_add(self.unit, b, factor, vector, cell.get(b)))

    def rows(self, b: Block) -> list[list[Reg]]:
        """Return the sums, with each vector along a row."""
        rows = [[cell.get(b) for cell in row] for row in self.cells]
        if self.unit.shape is not Shape.square:
            return rows
        return [
            [b.shuffle(x, y, picks) for x, y in zip(pair[::2], pair[1::2], strict=True)]
            for pair in rows
            for picks in ([0, 1, 4, 5], [2, 3, 6, 7])
        ]


def transpose(b: Block, vectors: Sequence[Reg]) -> list[Reg]:
    """Transpose as many vectors as each has lanes, with shuffles that are one instruction each.

    First each 4x4 block is transposed within its 128 bits, and then the blocks change places.
    """
    count = len(vectors)
    starts = range(0, count, 4)

    def mixed(x: Reg, y: Reg, picks: Sequence[int]) -> Reg:
        return b.shuffle(
            x, y, [at + pick % 4 + pick // 4 * count for at in starts for pick in picks]
        )

    blocks = []
    for w, x, y, z in (vectors[at : at + 4] for at in starts):
        halves = [(mixed(w, x, zip_), mixed(y, z, zip_)) for zip_ in ([0, 4, 1, 5], [2, 6, 3, 7])]
        blocks.append(
            [mixed(*half, picks) for half in halves for picks in ([0, 1, 4, 5], [2, 3, 6, 7])]
        )
    unzips = [[at + n for at in range(first, 2 * count, 8) for n in range(4)] for first in (0, 4)]
    for _ in range(len(blocks).bit_length() - 1):
        pairs = [*zip(blocks[::2], blocks[1::2], strict=True)]
        blocks = [
            [b.shuffle(x, y, picks) for x, y in zip(*pair, strict=True)]
            for picks in unzips
            for pair in pairs
        ]
    return [row for block in blocks for row in block]


def sum_of_each(b: Block, vectors: list[Reg]) -> Reg:
    """Take as many vectors as each has lanes, and return one vector of their sums."""
    evens, odds = (range(first, 2 * len(vectors), 2) for first in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [b.add(b.shuffle(x, y, evens), b.shuffle(x, y, odds)) for x, y in pairs]
    return vectors[0]


@cache
def multiplier(tile: Tile) -> str:
    """Return the source of the routine that multiplies a few rows by one panel.

    It takes: a pointer for each tap and row; how many rows are in use; taps; depth; the panel;
    the tile of sums; whether to add to that; where to prefetch from, by what step; scratch for
    a copy of an operand; and a `Copy`.
    """
    module = Module()
    parameters = (PTR, I64, I64, I64, PTR, PTR, I64, PTR, I64, PTR, I64)
    with module.function(abi.KERNEL_NAME, *parameters) as (b, arguments):
        table, count, taps, depth, panel, *rest, copy, use = arguments

        def multiply(b: Block, tile: Tile, panel: Reg) -> None:
            def emit(block: Block, rows: int) -> None:
                _multiply(block, tile, rows, table, taps, depth, panel, *rest)

            _dispatch(b, count, sorted({1 + is_square, 2, 4, tile.rows}), emit)

        is_square = tile.unit.shape is Shape.square
        if tile.unit.shape is Shape.tile:
            amx.multiply(b, tile, arguments)
        elif tile.widened == tile:
            multiply(b, tile, panel)
        else:
            with b.when(b.compare("eq", use, Copy.unused)) as block:
                multiply(block, tile, panel)
            with b.when(b.compare("eq", use, Copy.written)) as block:
                _multiply(block, tile, tile.rows, table, taps, depth, panel, *rest, copy=copy)
            with b.when(b.compare("eq", use, Copy.read)) as block:
                multiply(block, tile.widened, copy)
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


def _multiply(
    b: Block, tile: Tile, rows: int, table: Reg, *arguments: Reg, copy: Reg | None = None
) -> None:
    taps, depth, panel, sums, resumes, ahead, ahead_step = arguments
    unit, side = tile.unit, 2 if tile.unit.shape is Shape.square else 1
    scalar = Type(arithmetic.element_of(tile.packed.compute if unit == FMA else tile.sums))
    vector, count = Type(scalar.element, tile.lanes), tile.vectors * side
    packed = Type(arithmetic.element_of(narrow.storage(tile.packed)), tile.step // count)
    total = Accumulators(b, [[constant(0, vector)] * count] * (rows // side), unit)
    word = f"i{scalar.bits * side}"
    weights, prefetched = b.variable(panel), b.variable(ahead)
    copied = None if copy is None else b.variable(copy)

    def left(b: Block, places: Sequence[Reg], row: int) -> Reg:
        if side == 1:
            return b.load(scalar, places[row])
        pair = [b.load(Type(scalar.element, 2), place) for place in places[2 * row :][:2]]
        return b.shuffle(pair[0], pair[1], range(4))

    def step(b: Block, lefts: Sequence[Reg]) -> None:
        right = weights.get(b)
        starts = (b.offset(right, n * packed.lanes, packed.element) for n in range(count))
        vectors = [b.load(packed, start) for start in starts]
        if unit == FMA:
            vectors = [arithmetic.widen(b, x, tile.packed) for x in vectors]
        else:
            vectors = [b.convert("sext", x, f"i{unit.left.bits}") for x in vectors]
        if copied is not None:
            for number, widened in enumerate(vectors):
                b.store(widened, b.offset(copied.get(b), number * tile.lanes, scalar.element))
            copied.set(b, b.offset(copied.get(b), tile.widened.step_bytes))
        total.step(b, partial(left, b, lefts), vectors)
        weights.set(b, b.offset(right, tile.step_bytes))
        b.prefetch(prefetched.get(b))
        prefetched.set(b, b.offset(prefetched.get(b), ahead_step))

    def run(outer: Block, sources: Sequence[Reg], start: Reg, stop: Reg, unroll: int) -> None:
        with outer.loop(start, stop, unroll) as (b, k):
            lefts = [b.offset(source, k, word) for source in sources]
            for extra in range(unroll):
                step(b, [b.offset(place, extra, word) for place in lefts])

    with b.loop(0, taps) as (tap, number):
        first = tap.offset(table, tap.mul(number, tile.table_stride), "ptr")
        sources, done = [tap.word(first, row, PTR) for row in range(rows)], constant(0, I64)
        # LLVM would reorder the additions of unrolled pairs, and run out of registers.
        if rows == tile.rows and unit.left is not DType.int16:
            whole = tap.binary("and", depth, -_UNROLL)
            run(tap, sources, done, whole, _UNROLL)
            done = whole
        run(tap, sources, done, depth, 1)
    results = [x for row in total.rows(b) for x in row]
    if scalar.is_float and tile.sums.is_integer:
        results = [b.convert("fptosi", x, "i32") for x in results]
    places = [b.offset(sums, n * tile.lanes, scalar.element) for n in range(len(results))]
    store_sums(b, results, places, resumes)


def store_sums(b: Block, sums: Sequence[Reg], places: Sequence[Reg], resumes: Reg) -> None:
    """Store a block's sums, or unless `resumes` is 0 add them to those of earlier blocks."""
    cells = [b.variable(x) for x in sums]
    # Earlier blocks are added last, or a long sum would round at every step to their size.
    with b.when(b.compare("ne", resumes, 0)) as later:
        for cell, place in zip(cells, places, strict=True):
            cell.set(later, later.add(cell.get(later), later.load(cell.type, place)))
    for cell, place in zip(cells, places, strict=True):
        b.store(cell.get(b), place)
