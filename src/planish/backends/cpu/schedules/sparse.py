"""Matmuls and convolutions that skip the zeros of their left operand. `passes/sparsity.py` chooses.

A row is compared with zero, a short block of depth at a time, and a loop over the set bits adds up
multiples of the weights' rows. Each weight is then a load of its own, so the block is small enough
to stay in the L1 cache from row to row. Neighbouring rows share those loads if they have few zeros,
or have them in the same places. A row's sums are the same either way.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import chain

from planish.backends.cpu.codegen import arithmetic
from planish.backends.cpu.codegen.frame import KernelFrame
from planish.backends.cpu.codegen.llvm import I64, PTR, Reg, Type, constant
from planish.backends.cpu.codegen.scope import Places, Scope, element
from planish.backends.cpu.codegen.tiles import Accumulators, store_sums
from planish.backends.cpu.codegen.work import MOST_BLOCK_ROWS, MatmulWork, SparseWork
from planish.backends.cpu.dots import SPARSE_DEPTH, SparseDot
from planish.backends.cpu.schedules.matmul import Matmul
from planish.backends.kernel import Kernel
from planish.executable.cpu.abi import CACHE_LINE
from planish.executable.cpu.target import Target
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.terms import substitute
from planish.numerics import narrow

_FLOAT = Type("float")
_LONE_STEP, _SHARED_STEP = 10, 21
"""The times that a step takes for one row, which waits for its loads, and for a whole tile."""
_USUAL_STEPS = 20
"""Of a block, for each row."""


class SparseMatmul(Matmul):
    def __init__(self, kernel: Kernel, dot: SparseDot, target: Target) -> None:
        super().__init__(kernel, dot, target)
        self.skipped = expr.loads_in(dot.skipped)[0].value
        self.vector, self.ahead = Type("float", self.tile.lanes), 2 * self.tile.rows

    def work(self) -> MatmulWork:
        return SparseWork(**vars(super().work()))

    def helper(self) -> None:
        return None

    def emit(self, frame: KernelFrame, root: Scope) -> None:
        slots = MOST_BLOCK_ROWS + 2 * self.ahead
        self.starts, self.bits = (frame.scratch(root, slots, DType.int64) for _ in range(2))
        super().emit(frame, root)

    def _unit(self, unit: Scope, at: Places, panel: Dim, first: Dim, count: Dim) -> None:
        *taps, channel = self.dot.over
        self.first, self.count, blocks = first, count, self.depth // SPARSE_DEPTH
        with unit.loop(self.taps) as (outer, tap):
            origin = outer.spread(tap, taps) | {channel: 0}
            with outer.loop(count + 2 * self.ahead) as (scope, slot):
                left = substitute(self.dot.left, origin | self._row(scope, slot))
                scope.block.store(self.pointer_to(scope, left), scope.address(self.starts, slot))
            with outer.loop(blocks) as (block, number):
                self.start, self.step = number * SPARSE_DEPTH, tap * blocks + number
                self._block(block, panel)

    def _row(self, scope: Scope, slot: Dim) -> Places:
        """Rows past the last repeat it."""
        number = scope.fixed(self.first + dims.minimum(slot, self.count - 1), self.height)
        return scope.spread(number, self.rows)

    def _left(self, scope: Scope, slot: Dim) -> Reg:
        """Return where a row's block starts. The padding's zeros may be fewer than a row."""
        b = scope.block
        row = b.load(PTR, scope.address(self.starts, slot))
        inside = b.offset(row, scope[self.start], "float")
        if expr.loads_in(self.dot.left)[0].mask is expr.TRUE:
            return inside
        return b.select(b.compare("eq", row, self._padding), row, inside)

    def _block(self, block: Scope, panel: Dim) -> None:
        """Multiply all the rows by one block of weights, and prefetch the next."""
        tile, done, depth = self.tile, self.step * SPARSE_DEPTH, self.taps * self.depth
        weights, following = self.block_of(block, {}, panel, done, SPARSE_DEPTH)
        places = (panel * depth + done + n + block.lane for n in range(0, SPARSE_DEPTH, tile.lanes))
        skipped = [block.load(element(self.skipped, place)) for place in places]
        self._find_nonzeros(block, 0, skipped)
        self.following, self.fetched = following, block.block.variable(block[0])
        self.pace = block[dims.minimum(self.prefetch_step // _USUAL_STEPS, CACHE_LINE)]
        with block.loop(dims.ceildiv(self.count, tile.rows)) as (scope, turn):
            b, top = scope.block, turn * tile.rows
            stop = dims.minimum(top + tile.rows, self.count)
            # A tile ahead, so that the end of each loop is known before the loop gets there.
            self._find_nonzeros(scope, top + tile.rows, skipped)
            # Each step prefetches a little. With many zeros, that leaves some to catch up on.
            due = scope[top * self.prefetch_step]
            with b.loop(self.fetched.get(b), due, CACHE_LINE) as (each, offset):
                each.prefetch(each.offset(following, offset))
            self.fetched.set(b, b.intrinsic("smax", self.fetched.get(b), due))
            words = [scope.load(element(self.bits, top + n)) for n in range(tile.rows)]
            union = reduce(partial(b.binary, "or"), words)
            alone = reduce(b.add, (b.intrinsic("ctpop", word) for word in words))
            shared = b.mul(b.intrinsic("ctpop", union), _SHARED_STEP)
            with b.either(b.compare("slt", shared, b.mul(alone, _LONE_STEP))) as sides:
                together, apart = (scope.inside(side, sealed=True) for side in sides)
                self._add_products(together, union, top, tile.rows, weights)
                with apart.loop(self.count, top, stop) as (row, slot):
                    self._add_products(row, row.load(element(self.bits, slot)), slot, 1, weights)
            is_last = expr.equal(done + SPARSE_DEPTH, depth)
            with scope.when(is_last) as last, last.loop(self.count, top, stop) as (row, slot):
                self.prefetch_row(row, self._row(row, slot + self.ahead), panel)
                self.finish_row(row, self._row(row, slot), panel, self.sums, slot * tile.width)

    def _find_nonzeros(self, outer: Scope, top: Dim, skipped: Sequence[Reg]) -> None:
        """Store for each row of a tile a word, with a bit for each element to be multiplied."""
        lanes = self.tile.lanes
        with outer.loop(self.tile.rows) as (scope, n):
            b, slot, word = scope.block, top + n, constant(0, I64)
            left, later = self._left(scope, slot), self._left(scope, slot + self.tile.rows)
            for number, zero in enumerate(skipped):
                x = b.load(self.vector, b.offset(left, number * lanes, "float"))
                part = b.reinterpret(b.compare("une", x, zero), f"i{lanes}")
                part = b.binary("shl", b.convert("zext", part, "i64"), number * lanes)
                word = b.binary("or", word, part)
            for offset in range(0, 4 * SPARSE_DEPTH, CACHE_LINE):
                b.prefetch(b.offset(later, offset))
            exists = scope[expr.less(slot, self.count)]
            scope.store(element(self.bits, slot), b.select(exists, word, 0))

    def _add_products(self, outer: Scope, bits: Reg, top: Dim, rows: int, weights: Reg) -> None:
        """Add to some rows' sums the steps that `bits` picks, as many columns at a time as fit."""
        tile, lefts = self.tile, [self._left(outer, top + n) for n in range(rows)]
        vectors = tile.vectors // (1 if rows * tile.vectors < self.target.registers else 2)
        packed = Type(arithmetic.element_of(narrow.storage(tile.packed)), tile.lanes)
        starts = range(0, vectors * tile.lanes, tile.lanes)
        with outer.loop(tile.vectors // vectors) as (scope, part):
            block, column = scope.block, part * vectors * tile.lanes
            total = Accumulators(block, [[constant(0, self.vector)] * vectors] * rows, tile.unit)
            rest, corner = (
                block.variable(bits),
                block.offset(weights, scope[column], packed.element),
            )
            with block.when(block.compare("ne", bits, 0)) as some, some.repeat() as (b, again):
                k = b.call("llvm.cttz.i64", I64, rest.get(b), constant(1, Type("i1")))
                right = b.offset(corner, b.mul(k, tile.step_bytes))
                factors = [b.load(_FLOAT, b.offset(left, k, "float")) for left in lefts]
                # Column by column, so that one register serves all the weights.
                for n, cells in zip(starts, zip(*total.cells, strict=True), strict=True):
                    weight = b.load(packed, b.offset(right, n, packed.element))
                    weight = arithmetic.widen(b, weight, tile.packed)
                    for cell, factor in zip(cells, factors, strict=True):
                        cell.set(b, b.fma(factor, weight, cell.get(b)))
                b.prefetch(b.offset(self.following, self.fetched.get(b)))
                self.fetched.set(b, b.add(self.fetched.get(b), self.pace))
                rest.set(b, b.binary("and", rest.get(b), b.sub(rest.get(b), 1)))
                again.set(b, b.compare("ne", rest.get(b), 0))
            places = [
                scope.address(self.sums, (top + row) * tile.width + column + n)
                for row in range(rows)
                for n in starts
            ]
            store_sums(block, [*chain(*total.rows(block))], places, scope[self.step])
