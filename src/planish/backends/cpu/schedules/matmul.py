"""Matrix products and convolutions, with their epilogues.

A unit is one packed panel of the right operand times a block of rows. The left operand is read
where it lies, through a table with a pointer for each row and each tap of the window; a tap in
the padding points at zeros. `operands.py` has made sure that the operands suit this.
"""

from __future__ import annotations

from collections.abc import Iterator

from planish.backends.cpu import tiles
from planish.backends.cpu.abi import Entry
from planish.backends.cpu.frame import Generated, fixed_places, kernel_frame
from planish.backends.cpu.llvm import PTR, VOID, Module
from planish.backends.cpu.scope import Given, Scope, element
from planish.backends.cpu.target import Target
from planish.backends.cpu.tiles import Tile
from planish.backends.cpu.work import MOST_BLOCK_ROWS, ProductWork
from planish.backends.kernel import Kernel
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Load
from planish.ir.reductions import Dot
from planish.ir.terms import rewrite, substitute

_DEEPEST_BLOCK = 768
"""So that a block of a panel, and the next one as it is prefetched, stay in the L2 cache."""
_MOST_TAPS = 64


def generate(kernel: Kernel, dot: Dot, target: Target) -> Generated:
    product = _Product(kernel, dot, target)
    return Generated(product.source(), product.work(), tiles.multiplier(product.tile))


class _Product:
    def __init__(self, kernel: Kernel, dot: Dot, target: Target) -> None:
        assert isinstance(dot.left, Load) and isinstance(dot.right, Load)
        self.kernel, self.left, self.right = kernel, dot.left, dot.right
        self.batch, self.rows, self.columns = dot.roles(kernel.indices)
        self.height, self.width = dims.extent_of(self.rows), dims.extent_of(self.columns)
        self.tile = Tile.choose(target, self.width, dot.right.value.dtype)
        self.panels = dims.ceildiv(self.width, self.tile.width)
        self.sum = Given("sum", dot.dtype)
        self.epilogue = rewrite(kernel.body, lambda term, _: self.sum if term is dot else None)
        self.window, self.along = dot.over[:-1], dot.over[-1]
        self.taps, self.depth = dims.extent_of(self.window), self.along.extent
        self.block_taps, self.block_depth = 1, _DEEPEST_BLOCK
        self.depth_blocks = dims.ceildiv(self.depth, _DEEPEST_BLOCK)
        if isinstance(self.depth, int) and isinstance(self.depth_blocks, int):
            self.block_depth = -(-self.depth // self.depth_blocks)
            if isinstance(self.taps, int):
                most = max(1, min(_MOST_TAPS, _DEEPEST_BLOCK // self.depth))
                self.block_taps = max(n for n in range(1, most + 1) if self.taps % n == 0)

    def work(self) -> ProductWork:
        tile = self.tile
        sizes = (dims.extent_of(self.batch), self.height, self.panels, self.taps, self.depth)
        return ProductWork(*sizes, tile.rows, tile.vectors, tile.width * tile.packed.itemsize)

    def source(self) -> str:
        module, tile = Module(), self.tile
        with kernel_frame(module, self.kernel, tile.lanes, settings=3) as (frame, root):
            block_rows, by_rows, self.prefetch_step = frame.settings
            self.multiply = root.block.word(frame.entry, Entry.helper, PTR)
            self.table = frame.scratch(root, self.block_taps * tile.rows, DType.int64)
            self.sums = frame.scratch(
                root, (MOST_BLOCK_ROWS + tile.rows) * tile.width, self.sum.dtype
            )
            blocks = root.named(root[dims.ceildiv(self.height, block_rows)])
            each = root.named(root[blocks * self.panels])
            with frame.units(root, dims.extent_of(self.batch) * each) as (scope, unit):
                b, rest = scope.block, scope.fixed(unit % each, each) if self.batch else unit
                is_by_rows = scope[expr.less(0, by_rows)]
                block = scope.named(
                    b.select(is_by_rows, scope[rest // self.panels], scope[rest % blocks])
                )
                panel = scope.named(
                    b.select(is_by_rows, scope[rest % self.panels], scope[rest // blocks])
                )
                first = scope.named(scope[block * block_rows])
                count = scope.named(scope[dims.minimum(block_rows, self.height - first)])
                at = dict(fixed_places(scope, unit // each, self.batch))
                self._unit(
                    scope,
                    at,
                    scope.fixed(panel if self.panels != 1 else 0, self.panels),
                    first,
                    count,
                )
        return str(module)

    def _unit(self, unit: Scope, at: dict[Index, Dim], panel: Dim, first: Dim, count: Dim) -> None:
        tile, tap_blocks = self.tile, self.taps // self.block_taps
        steps = tap_blocks * self.depth_blocks
        corner = (
            at
            | dims.spread(panel * tile.width, self.columns)
            | dict.fromkeys([*self.window, self.along], 0)
        )
        panel_start = substitute(self.right.index[0], corner)
        # With no depth at all, one step still clears the sums and runs the epilogue.
        with unit.loop(dims.maximum(steps, 1)) as (scope, step):
            tap = dims.floordiv(step, self.depth_blocks) * self.block_taps
            start = dims.mod(step, self.depth_blocks) * self.block_depth
            depth = dims.minimum(self.block_depth, self.depth - start) * dims.minimum(self.taps, 1)
            weights = panel_start + (tap * self.depth + start) * tile.width
            with scope.loop(dims.ceildiv(count, tile.rows)) as (inner, number):
                top = inner.fixed(first + number * tile.rows, self.height)
                rows = inner.named(inner[dims.minimum(tile.rows, count - number * tile.rows)])
                self._fill_table(inner, at | {self.along: start}, top, rows, tap)
                sums = 0 if steps == 1 else number * tile.rows * tile.width
                following = inner.address(
                    self.right.value, weights + self.block_taps * depth * tile.width
                )
                fetched = number * self.block_taps * depth * self.prefetch_step
                inner.block.call(
                    self.multiply,
                    VOID,
                    inner.address(self.table, 0),
                    *(inner[dim] for dim in (rows, self.block_taps, depth)),
                    inner.address(self.right.value, weights),
                    inner.address(self.sums, sums),
                    inner[step],
                    inner.block.offset(following, inner[fetched]),
                    inner[self.prefetch_step],
                )
                with inner.when(expr.at_most(steps - 1, step)) as last:
                    self._finish(last, at, panel, top, rows, sums)

    def _fill_table(
        self, tile: Scope, at: dict[Index, Dim], top: Dim, rows: Dim, first_tap: Dim
    ) -> None:
        """Rows past the last repeat it, so that a taller tile reads nothing it should not."""
        with tile.loop(self.tile.rows) as (scope, slot):
            row = scope.fixed(top + dims.minimum(slot, rows - 1), self.height)
            at = at | dims.spread(row, self.rows)
            taps = range(self.block_taps)
            for inner, tap in self._each_tap(scope, taps):
                place = substitute(self.left, at | dims.spread(first_tap + tap, self.window))
                pointer = inner.frame.zeros
                if isinstance(place, Load):
                    inside = inner.address(place.value, place.index[0])
                    is_inside = place.mask is TRUE
                    pointer = (
                        inside
                        if is_inside
                        else inner.block.select(inner[place.mask], inside, pointer)
                    )
                inner.block.store(pointer, inner.address(self.table, tap * self.tile.rows + slot))

    def _each_tap(self, scope: Scope, taps: range) -> Iterator[tuple[Scope, Dim]]:
        if len(taps) <= 9:
            yield from ((scope, tap) for tap in taps)
        else:
            with scope.loop(len(taps)) as each:
                yield each

    def _finish(
        self, tile: Scope, at: dict[Index, Dim], panel: Dim, top: Dim, rows: Dim, sums: Dim
    ) -> None:
        shape = self.tile
        first = panel * shape.vectors
        stop = dims.minimum(first + shape.vectors, dims.ceildiv(self.width, shape.lanes))
        with tile.loop(shape.rows, 0, rows) as (scope, slot):
            at = at | dims.spread(scope.fixed(top + slot, self.height), self.rows)
            for inner, column, active in scope.vectors(self.width, first, stop):
                offset = sums + slot * shape.width + column - panel * shape.width
                inner = inner.inside(inner.block)
                inner.bind(self.sum, inner.load(element(self.sums, offset)))
                places = at | dims.spread(column, self.columns)
                result = inner[inner.at(self.epilogue, places, active)]
                inner.store(inner.at(self.kernel.target, places, active), result)
