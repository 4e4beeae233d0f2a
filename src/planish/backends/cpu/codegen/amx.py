"""Intel's AMX: its instructions, a software model of them, and the inner loop of a matmul.

Tiles 0 to 3 hold 32x32 sums, 4 and 5 the left operand, and 6 and 7 the right. Each is 16 rows of 64
bytes. A kernel configures them when it starts and releases them when it ends, so that a thread
never carries their state into other code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from planish.backends.cpu.codegen import instructions
from planish.backends.cpu.codegen.llvm import (
    I32,
    I64,
    VOID,
    Block,
    Reg,
    Type,
    constant,
    sequence,
)
from planish.backends.cpu.tile import AMX_SIDE, Tile
from planish.executable.cpu.matmul_units import MatmulUnit, Shape

_ROW = Type("i32", AMX_SIDE)
_ROW_BYTES = 64
_PANEL_BYTES = 2 * _ROW_BYTES
"""Of one step of a panel, and of one row of sums."""
_CONFIGURATION = [1, *[0] * 15, *[_ROW_BYTES, 0] * 8, *[0] * 16, *[AMX_SIDE] * 8, *[0] * 8]
"""The palette, each tile's bytes in a row as 16 bits, and each tile's rows."""

Rows = tuple[Reg, Reg]
"""Where the first of 16 rows starts, and the bytes from one to the next."""


@contextmanager
def configured(b: Block, unit: MatmulUnit) -> Iterator[None]:
    """Have the tiles ready within, if the unit needs them."""
    is_needed = unit.shape is Shape.tile and unit.intrinsic
    if is_needed:
        b.call("llvm.x86.ldtilecfg", VOID, b.variable(sequence(_CONFIGURATION, "i8")).address)
    yield
    if is_needed:
        b.call("llvm.x86.tilerelease", VOID)


class _Instructions:
    def __init__(self, unit: MatmulUnit) -> None:
        self.unit = unit

    def _call(self, b: Block, name: str, tiles: Sequence[int], *rest: Reg) -> None:
        b.call(name, VOID, *(constant(number, Type("i8")) for number in tiles), *rest)

    def zero(self, b: Block, tile: int) -> None:
        self._call(b, "llvm.x86.tilezero", [tile])

    def load(self, b: Block, tile: int, rows: Rows) -> None:
        self._call(b, "llvm.x86.tileloadd64", [tile], *rows)

    def store(self, b: Block, tile: int, rows: Rows) -> None:
        self._call(b, "llvm.x86.tilestored64", [tile], *rows)

    def multiply(self, b: Block, sums: int, left: int, right: int) -> None:
        self._call(b, self.unit.intrinsic, [sums, left, right])


class _Model(_Instructions):
    """Keeps the tiles on the stack."""

    def __init__(self, unit: MatmulUnit, b: Block) -> None:
        super().__init__(unit)
        self.tiles = [(b.allocate(AMX_SIDE * _ROW_BYTES), _bytes(_ROW_BYTES)) for _ in range(8)]

    def zero(self, b: Block, tile: int) -> None:
        with b.loop(0, AMX_SIDE) as (each, row):
            each.store(constant(0, _ROW), _row(each, self.tiles[tile], row))

    def load(self, b: Block, tile: int, rows: Rows) -> None:
        self._copy(b, rows, self.tiles[tile])

    def store(self, b: Block, tile: int, rows: Rows) -> None:
        self._copy(b, self.tiles[tile], rows)

    def _copy(self, b: Block, source: Rows, to: Rows) -> None:
        with b.loop(0, AMX_SIDE) as (each, row):
            each.store(each.load(_ROW, _row(each, source, row)), _row(each, to, row))

    def multiply(self, b: Block, sums: int, left: int, right: int) -> None:
        total = _ROW.of("float") if self.unit.left.is_float else _ROW
        with b.loop(0, AMX_SIDE) as (outer, row), outer.loop(0, AMX_SIDE) as (each, step):
            place = _row(each, self.tiles[sums], row)
            word = each.load(I32, each.offset(_row(each, self.tiles[left], row), step, "i32"))
            factors = (
                each.splat(word, AMX_SIDE),
                each.load(_ROW, _row(each, self.tiles[right], step)),
            )
            added = instructions.multiply_add(self.unit, each, *factors, each.load(total, place))
            each.store(added, place)


def _bytes(count: int) -> Reg:
    return constant(count, I64)


def _row(b: Block, rows: Rows, number: Reg) -> Reg:
    return b.offset(rows[0], b.mul(number, rows[1]))


class Sums:
    """32x32 sums in tiles. In memory they are row-major."""

    def __init__(self, b: Block, unit: MatmulUnit) -> None:
        self._tiles = _Instructions(unit) if unit.intrinsic else _Model(unit, b)

    def _quarters(self, b: Block, sums: Reg) -> Iterator[tuple[int, Rows]]:
        for tile in range(4):
            corner = tile // 2 * AMX_SIDE * _PANEL_BYTES + tile % 2 * _ROW_BYTES
            yield tile, (b.offset(sums, corner), _bytes(_PANEL_BYTES))

    def zero(self, b: Block) -> None:
        for tile in range(4):
            self._tiles.zero(b, tile)

    def load(self, b: Block, sums: Reg) -> None:
        for quarter in self._quarters(b, sums):
            self._tiles.load(b, *quarter)

    def store(self, b: Block, sums: Reg) -> None:
        for quarter in self._quarters(b, sums):
            self._tiles.store(b, *quarter)

    def add(self, b: Block, halves: Sequence[Rows], panel: Reg, step: Reg) -> None:
        """Add 16 steps, from `step` on, of 32 rows times a panel."""
        right = b.offset(panel, b.mul(step, _PANEL_BYTES))
        for row, (first, stride) in enumerate(halves):
            self._tiles.load(b, 4 + row, (b.offset(first, step, "i32"), stride))
            for column in range(2):
                if row == 0:
                    half = b.offset(right, column * _ROW_BYTES), _bytes(_PANEL_BYTES)
                    self._tiles.load(b, 6 + column, half)
                self._tiles.multiply(b, 2 * row + column, 4 + row, 6 + column)


def multiply(b: Block, tile: Tile, arguments: Sequence[Reg]) -> None:
    """The body of `tiles.multiplier`.

    A tile loads rows that are evenly spaced and a multiple of 16 steps deep. Others are copied.
    """
    table, _, taps, depth, panel, sums, resumes, ahead, ahead_step, scratch, _ = arguments
    total, prefetched = Sums(b, tile.unit), b.variable(ahead)
    with b.either(b.compare("ne", resumes, 0)) as (later, first):
        total.load(later, sums)
        total.zero(first)
    whole, tail = b.binary("and", depth, -AMX_SIDE), b.binary("and", depth, AMX_SIDE - 1)
    with b.loop(0, taps) as (tap, number):
        pointers = tap.offset(table, tap.mul(number, tile.table_stride), "ptr")
        right = tap.offset(panel, tap.mul(tap.mul(number, depth), _PANEL_BYTES))
        halves = [_loadable(tap, pointers, half, depth, scratch) for half in range(2)]
        with tap.loop(0, whole, AMX_SIDE) as (each, step):
            total.add(each, halves, right, step)
            for _ in range(AMX_SIDE):
                each.prefetch(prefetched.get(each))
                prefetched.set(each, each.offset(prefetched.get(each), ahead_step))
        with tap.when(tap.compare("ne", tail, 0)) as last:
            rest = [(last.offset(first, whole, "i32"), stride) for first, stride in halves]
            steps = last.offset(right, last.mul(whole, _PANEL_BYTES))
            total.add(last, rest, _padded_steps(last, steps, tail), _bytes(0))
    total.store(b, sums)


def _loadable(b: Block, table: Reg, half: int, depth: Reg, scratch: Reg) -> Rows:
    """Return 16 rows of the table where they lie, or else copies that end in zeros."""
    table = b.offset(table, half * AMX_SIDE, "ptr")
    first, second = b.word(table, 0), b.word(table, 1)
    spacing = b.sub(second, first)
    even = b.add(b.mul(sequence(range(AMX_SIDE), "i64"), spacing), first)
    is_uneven = b.any(b.compare("ne", b.load(even.type, table), even))
    is_ragged = b.compare("ne", b.binary("and", depth, AMX_SIDE - 1), 0)
    start, stride = b.variable(b.convert("inttoptr", first, "ptr")), b.variable(spacing)
    with b.when(b.binary("or", is_uneven, is_ragged)) as copying:
        steps = copying.binary("and", copying.add(depth, AMX_SIDE - 1), -AMX_SIDE)
        stride.set(copying, copying.mul(steps, 4))
        start.set(copying, copying.offset(scratch, copying.mul(steps, half * AMX_SIDE * 4)))
        copies = start.get(copying), stride.get(copying)
        with copying.loop(0, depth, AMX_SIDE) as (outer, step):
            left = outer.convert("trunc", outer.sub(depth, step), "i32")
            inside = outer.compare("slt", sequence(range(AMX_SIDE), "i32"), left)
            with outer.loop(0, AMX_SIDE) as (each, row):
                source = each.convert("inttoptr", each.word(table, row), "ptr")
                words = each.load(_ROW, each.offset(source, step, "i32"), inside)
                each.store(words, each.offset(_row(each, copies, row), step, "i32"))
    return start.get(b), stride.get(b)


def _padded_steps(b: Block, panel: Reg, count: Reg) -> Reg:
    """Copy a panel's last steps, and add zeros. What follows them may be NaN, or unmapped."""
    copy, words = b.allocate(AMX_SIDE * _PANEL_BYTES), Type("i32", 2 * AMX_SIDE)
    with b.loop(0, AMX_SIDE) as (each, step):
        at = each.mul(step, _PANEL_BYTES)
        row = each.load(words, each.offset(panel, at), each.compare("slt", step, count))
        each.store(row, each.offset(copy, at))
    return copy
