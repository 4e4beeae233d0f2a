"""Register tiles: the inner loop of every product, and the transposition of a square of vectors."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from functools import cache, partial

from planish.backends.cpu.codegen import arithmetic
from planish.backends.cpu.codegen.llvm import (
    I32,
    I64,
    PTR,
    Block,
    Module,
    Reg,
    Type,
    Variable,
    constant,
)
from planish.backends.cpu.tile import MOST_ROWS, Tile
from planish.executable.cpu import abi
from planish.ir.dtypes import DType
from planish.numerics import narrow

TABLE_STRIDE = 2 * MOST_ROWS
"""From one tap's pointers to the next: room for a tile's rows, and as many again to overrun."""
_UNROLL = 4


class Copy(enum.IntEnum):
    """Widening takes the same units as multiplying, so of many tiles only the first one does it."""

    unused = 0
    written = 1
    read = 2


class Accumulators:
    """A tile of sums, `rows` by `vectors`, that stays in registers."""

    def __init__(self, b: Block, initial: Sequence[Sequence[Reg]]) -> None:
        self.cells: list[list[Variable]] = [[b.variable(x) for x in row] for row in initial]

    def step(
        self,
        b: Block,
        scalar: Callable[[int], Reg],
        vectors: Sequence[Reg],
        multiply_add: Callable[[Block, Reg, Reg, Reg], Reg] = Block.fma,
    ) -> None:
        """Add to each row its `scalar` times `vectors`."""
        for number, row in enumerate(self.cells):
            factor = b.splat(scalar(number), row[0].type.lanes)
            for cell, vector in zip(row, vectors, strict=True):
                cell.set(b, multiply_add(b, factor, vector, cell.get(b)))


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


@cache
def multiplier(tile: Tile) -> str:
    """Return the source of the routine that multiplies a few rows by one panel.

    It takes: a pointer for each tap and row; how many rows are in use; taps; depth; the panel;
    the tile of sums; whether to add to that; where to prefetch from, by what step; and for a
    panel that must be widened, room for the wide copy and what to do with that.
    """
    module = Module()
    parameters = (PTR, I64, I64, I64, PTR, PTR, I64, PTR, I64, PTR, I64)
    with module.function(abi.KERNEL_NAME, *parameters) as (b, arguments):
        table, count, taps, depth, panel, *rest, copy, use = arguments

        def multiply(b: Block, tile: Tile, panel: Reg) -> None:
            def emit(block: Block, rows: int) -> None:
                _multiply(block, tile, rows, table, taps, depth, panel, *rest)

            _dispatch(b, count, sorted({1, 2, 4, tile.rows}), emit)

        if tile.widened == tile:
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
    is_float = tile.packed.is_float
    scalar = Type(arithmetic.element_of(tile.packed.compute)) if is_float else I32
    vector = Type(scalar.element, tile.lanes)
    packed = Type(arithmetic.element_of(narrow.storage(tile.packed)), tile.lanes * tile.group)
    multiply_add = Block.fma if is_float else partial(_add_products, tile)
    total = Accumulators(b, [[constant(0, vector)] * tile.vectors] * rows)
    cells = [cell for row in total.cells for cell in row]
    places = [b.offset(sums, number * tile.lanes, scalar.element) for number in range(len(cells))]
    weights, prefetched = b.variable(panel), b.variable(ahead)
    copied = None if copy is None else b.variable(copy)

    def step(b: Block, lefts: Sequence[Reg]) -> None:
        right = weights.get(b)
        starts = (b.offset(right, n * packed.lanes, packed.element) for n in range(tile.vectors))
        vectors = [arithmetic.widen(b, b.load(packed, start), tile.packed) for start in starts]
        if not is_float:
            vectors = [b.convert("sext", x, f"i{tile.widened.packed.bits}") for x in vectors]
        if copied is not None:
            for number, widened in enumerate(vectors):
                b.store(widened, b.offset(copied.get(b), number * tile.lanes, scalar.element))
            copied.set(b, b.offset(copied.get(b), tile.widened.step_bytes))
        total.step(b, lambda row: b.load(scalar, lefts[row]), vectors, multiply_add)
        weights.set(b, b.offset(right, tile.step_bytes))
        b.prefetch(prefetched.get(b))
        prefetched.set(b, b.offset(prefetched.get(b), ahead_step))

    def run(outer: Block, sources: Sequence[Reg], start: Reg, stop: Reg, unroll: int) -> None:
        with outer.loop(start, stop, unroll) as (b, k):
            lefts = [b.offset(source, k, scalar.element) for source in sources]
            for extra in range(unroll):
                step(b, [b.offset(left, extra, scalar.element) for left in lefts])

    with b.loop(0, taps) as (tap, number):
        first = tap.offset(table, tap.mul(number, TABLE_STRIDE), "ptr")
        sources, done = [tap.word(first, row, PTR) for row in range(rows)], constant(0, I64)
        # LLVM would reorder the additions of unrolled pairs, and run out of registers.
        if rows == tile.rows and tile.group != 2:
            whole = tap.binary("and", depth, -_UNROLL)
            run(tap, sources, done, whole, _UNROLL)
            done = whole
        run(tap, sources, done, depth, 1)
    if is_float and tile.units is not None:
        cells = [b.variable(b.convert("fptosi", cell.get(b), "i32")) for cell in cells]
    # Earlier blocks are added last, or a long sum would round at every step to their size.
    with b.when(b.compare("ne", resumes, 0)) as later:
        for cell, place in zip(cells, places, strict=True):
            cell.set(later, later.add(cell.get(later), later.load(cell.type, place)))
    for cell, place in zip(cells, places, strict=True):
        b.store(cell.get(b), place)


def _add_products(tile: Tile, b: Block, left: Reg, right: Reg, total: Reg) -> Reg:
    """Add to each lane the products of its group of codes."""
    assert tile.units is not None
    left_type, _, intrinsic = tile.units
    codes = Type(arithmetic.element_of(left_type), right.type.lanes)
    left = b.emit(codes, f"bitcast {left} to {codes}")
    if intrinsic and tile.group == 2:
        return b.add(total, b.call(intrinsic, total.type, left, right))
    if intrinsic:
        return b.call(intrinsic, total.type, total, left, right)
    left = arithmetic.cast(b, left, left_type, DType.int32)
    products = b.mul(left, b.convert("sext", right, "i32"))
    for member in range(tile.group):
        total = b.add(total, b.shuffle(products, products, range(member, codes.lanes, tile.group)))
    return total
