"""The base of the matmul and Winograd schedules: row tables, the inner loop's call, epilogues."""

from __future__ import annotations

from collections.abc import Iterable

from planish.backends.cpu.codegen import amx, tiles
from planish.backends.cpu.codegen.frame import Generated, KernelFrame, kernel_frame
from planish.backends.cpu.codegen.llvm import PTR, VOID, Module, Reg
from planish.backends.cpu.codegen.scope import Given, Places, Scope, element
from planish.backends.cpu.codegen.work import Work
from planish.backends.cpu.dots import PanelDot
from planish.backends.kernel import Kernel
from planish.executable.cpu.abi import CACHE_LINE, LaunchWord
from planish.executable.cpu.matmul_units import FMA
from planish.executable.cpu.target import Target
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Apply, Expr, Load, Select, Value, loads_in
from planish.ir.scalar import TRANSCENDENTALS
from planish.ir.terms import substitute, swapped, walk
from planish.numerics.integer_operands import NOTHING

DEEPEST_BLOCK = 1024


class PanelSchedule:
    """The left operand is read where it lies, through a table with a pointer for each row."""

    settings: int
    most_taps = 1

    def __init__(self, kernel: Kernel, dot: PanelDot, packed: Expr, target: Target) -> None:
        self.sum_type, self._sum = dot.dtype, Given("sum", dot.dtype)
        self._epilogue = swapped(kernel.body, dot, self._sum)
        self.batch, self.rows, self.columns = dot.roles(kernel.indices)
        self.tile, self.width, self._fill = dot.tile, dims.extent_of(self.columns), NOTHING
        if dot.dtype.is_integer or dot.tile.group > 1:
            dot, self._fill = _by_groups(dot)
            packed = dot.right
        self.kernel, self.dot, self.packed, self.target = kernel, dot, loads_in(packed)[0], target
        self.depth = dot.over[-1].extent
        self.panels = dims.ceildiv(self.width, self.tile.width)

    def work(self) -> Work:
        raise NotImplementedError

    def emit(self, frame: KernelFrame, root: Scope) -> None:
        raise NotImplementedError

    def generate(self) -> Generated:
        module = Module()
        frames = kernel_frame(module, self.kernel, self.target, self.tile.lanes, self.settings)
        with frames as (frame, root), amx.configured(root.block, self.tile.unit):
            self._multiplier = root.block.word(frame.launch, LaunchWord.helper, PTR)
            self._table = frame.scratch(root, self.most_taps * self.tile.table_stride, DType.int64)
            self._padding = self._filled_run(frame, root)
            self.emit(frame, root)
        return Generated(str(module), self.work(), self.helper())

    def helper(self) -> str | None:
        return tiles.multiplier(self.tile)

    def _filled_run(self, frame: KernelFrame, root: Scope) -> Reg:
        """Return what the left operand's padding is read from: zeros, or a zero point."""
        if self._fill is NOTHING:
            return frame.zeros
        dtype, count = self.tile.unit.left, DEEPEST_BLOCK * self.tile.group
        run = frame.scratch(root, count, dtype)
        needed = dims.ceildiv(dims.minimum(count, self.depth * self.tile.group), root.lanes)
        for scope, at, _ in root.vectors(needed * root.lanes):
            scope.store(element(run, at), scope[expr.cast(self._fill, dtype)])
        return root.address(run, 0)

    def pointer_to(self, scope: Scope, place: Expr) -> Reg:
        """Return where a run of the left operand starts."""
        if not isinstance(place, Load):
            return self._padding
        inside = scope.address(place.value, place.index[0])
        if place.mask is TRUE:
            return inside
        return scope.block.select(scope[place.mask], inside, self._padding)

    def set_row(self, scope: Scope, tap: Dim, slot: Dim, pointer: Reg) -> None:
        """A vector of pointers sets as many rows."""
        scope.block.store(pointer, scope.address(self._table, tap * self.tile.table_stride + slot))

    def block_at(self, scope: Scope, packed: Value, offset: Dim, steps: Dim) -> tuple[Reg, Reg]:
        """Return where a block of a panel starts, and where the next one does."""
        return scope.address(packed, offset), scope.address(packed, offset + steps * self.tile.step)

    def multiply(
        self, scope: Scope, shape: tuple[Dim, Dim, Dim], block: tuple[Reg, Reg], sums: Reg,
        resumes: Dim, turn: Dim, prefetch_step: Dim, copy: Reg | None = None, use: Expr | int = 0,
    ) -> None:  # fmt: skip
        """Multiply the table's (rows, taps, depth) by a block of a panel.

        Meanwhile prefetch this tile's share of the block that follows: it is tile number `turn`.
        `use` is a `tiles.Copy`, which says what to do with `copy`.
        """
        (_, taps, depth), (right, following) = shape, block
        scope.block.call(
            self._multiplier,
            VOID,
            scope.address(self._table, 0),
            *(scope[size] for size in shape),
            right,
            sums,
            scope[resumes],
            scope.block.offset(following, scope[turn * taps * depth * prefetch_step]),
            scope[prefetch_step],
            copy or self._padding,
            scope[use],
        )

    def vectors_of(self, panel: Dim) -> tuple[Dim, Dim]:
        """Return the range of vectors that a panel holds."""
        first, count = panel * self.tile.vectors, dims.ceildiv(self.width, self.tile.lanes)
        return first, dims.minimum(first + self.tile.vectors, count)

    def prefetch_row(self, row: Scope, at: Places, panel: Dim) -> None:
        """Fetch the lines that the epilogue will read and write, while the matmul runs."""
        full = [x for x in loads_in(self._epilogue) if x.variables.issuperset(self.kernel.indices)]
        for place in (self.kernel.target, *full):
            if place.mask is TRUE and not loads_in(*place.children):
                places = at | row_major.spread(panel * self.tile.width, self.columns)
                start = row.address(place.value, substitute(place, places).index[0])
                for offset in range(0, self.tile.width * place.value.dtype.itemsize, CACHE_LINE):
                    row.block.prefetch(row.block.offset(start, offset))

    def _vectors(self, row: Scope, panel: Dim) -> Iterable[tuple[Scope, Dim, Expr]]:
        """Unroll where a loop's overhead would show: a narrow panel, a short epilogue, or after a
        fast unit."""
        tile, steps = self.tile, (x for x in walk(self._epilogue) if isinstance(x, Apply))
        is_long = tile.vectors > 2 and any(step.op in TRANSCENDENTALS for step in steps)
        is_slow = tile.unit == FMA and tile.sums.is_float
        if (is_long and is_slow) or dims.mod(self.width, tile.width) != 0:
            return row.vectors(self.width, *self.vectors_of(panel))
        starts = range(0, tile.width, tile.lanes)
        return [(row, panel * tile.width + start + row.lane, TRUE) for start in starts]

    def finish_row(self, row: Scope, at: Places, panel: Dim, sums: Value, start: Dim) -> None:
        """Run the epilogue on one row of a panel's sums, and store it."""
        for vector, column, active in self._vectors(row, panel):
            total = vector.load(element(sums, start + column - panel * self.tile.width))
            scope, places = (
                vector.given(self._sum, total),
                at | row_major.spread(column, self.columns),
            )
            result = scope[scope.at(self._epilogue, places, active)]
            scope.store(scope.at(self.kernel.target, places, active), result)


def _by_groups(dot: PanelDot) -> tuple[PanelDot, Expr]:
    """Return the matmul of the loads at which each step's groups start, and the value of the
    left operand's padding."""
    left, right, over, group, fill = dot.left, dot.right, dot.over, dot.tile.group, NOTHING
    if isinstance(left, Select):
        _, left, fill = left.children
    left, right = loads_in(left)[0], loads_in(right)[0]
    if group > 1:
        left, right = (substitute(side, {over[-1]: 0}) for side in (left, right))
        over = over[:-1]
    assert isinstance(left, Load)
    is_run = over and dims.stride_along(left.index[0], over[-1]) == group
    if not is_run or over[-1] in left.mask.variables:
        over = (*over, Index(-1, 1))
    return PanelDot(over, left, right, dot.precision, dot.tile), fill
