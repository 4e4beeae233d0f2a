"""Lays out the operands of a matmul as its schedule reads them.

The right one is packed in panels; the left is contiguous along the last index summed. Each copy is
a map of its own, and those that read only weights run once.
"""

from __future__ import annotations

from collections.abc import Sequence

from planish.backends.cpu.codegen.self_check import checked
from planish.backends.cpu.passes import sliding
from planish.backends.cpu.tile import Tile
from planish.backends.kernel import by_falling_stride
from planish.executable.cpu.matmul_units import FMA, MatmulUnit, Shape
from planish.executable.cpu.target import Target
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Expr, Load
from planish.ir.reductions import Dot, Roles
from planish.ir.terms import substitute, variables_of
from planish.rewrite.rewriter import Rewriter

_SHORTEST_RUN = 8


class Operands:
    def __init__(self, rewriter: Rewriter, target: Target) -> None:
        self.rewriter, self.target = rewriter, target

    def unit_for(self, dot: Dot) -> MatmulUnit:
        """Return the fastest unit for a matmul. AMX is checked when it is first wanted."""

        def choose(target: Target) -> MatmulUnit:
            return target.integers if dot.dtype.is_integer else target.unit_for(dot.precision)

        unit = choose(self.target)
        return choose(checked(self.target)) if unit.shape is Shape.tile else unit

    def in_groups(
        self, dot: Dot, roles: Roles, tile: Tile, fill: Expr | None = None
    ) -> tuple[tuple[Index, ...], Load, Expr]:
        """Lay out both operands for a unit that takes several elements of depth at each step.

        Return the indices to sum over, the last of which is within a step, and the operands.
        """
        (batch, rows, columns), group = roles, tile.group
        left, over = self.readable(dot.left, dot.over, [*batch, *rows], fill, tile.unit)
        [depth] = set(dot.over) - set(over) or over[-1:]
        step, member = dims.fresh_indices([dims.floordiv(over[-1].extent, group), group])
        at = step * group + member
        weight = expr.branch(expr.less(at, depth.extent), substitute(dot.right, {depth: at}), 0)
        outer, inner = dims.indices_in([*over[:-1], step]), dims.indices_in([member])
        right = self.panels(weight, tile, [batch, columns, outer, inner])
        return (*outer, *inner), substitute(left, {over[-1]: at}), right

    def panels(self, right: Expr, tile: Tile, indices: Sequence[Sequence[Index]]) -> Expr:
        """`indices` are the batch, the columns, and those summed outside and inside a column."""
        batch, columns, outer, inner = indices
        count, width = dims.extent_of(columns), tile.width
        panel, slot = dims.fresh_indices([dims.ceildiv(count, width), width])
        column = panel * width + slot
        element = expr.branch(
            expr.less(column, count), substitute(right, row_major.spread(column, columns)), 0
        )
        packed = self.rewriter.store([*batch, panel, *outer, slot, *inner], element, tile.packed)
        column = row_major.flatten(columns, [index.extent for index in columns])
        return expr.load(packed, [*batch, column // width, *outer, column % width, *inner])

    def readable(
        self,
        left: Expr,
        over: Sequence[Index],
        outer: Sequence[Index],
        fill: Expr | None = None,
        unit: MatmulUnit = FMA,
    ) -> tuple[Load, list[Index]]:
        """Return a load for `left`, and the order in which to sum.

        `fill` stands where `left` is masked. The last index is lengthened to make whole groups.
        """
        order, group = by_falling_stride(over, left), unit.group
        dtype = left.dtype if unit == FMA else unit.left
        load = left if isinstance(left, Load) and left.variables.issuperset(over) else None
        is_whole = dims.mod(order[-1].extent, group) == 0
        if load is not None and is_whole and is_read_in_place(load, over, dtype):
            return load, order
        copy = None if load is None else self._padded_copy(load, over, fill, dtype)
        if load is not None and copy is None:
            image = self._resampled_copy(load, over, outer, fill, dtype)
            if image is not None:
                return self.readable(image, over, outer, fill, unit)
        *order, last = by_falling_stride(over, left if copy is None else copy)
        whole = Index(last.number, dims.ceildiv(last.extent, group) * group)
        order.append(whole)
        # A zero weight cancels any integer that the added steps read, but not a NaN.
        if whole is not last and dtype.is_float and not _ends_with_tensor(left, last):
            copy = None
        left = substitute(left, {last: whole})
        if isinstance(left, Load) and copy is not None:
            copy = self._padded_copy(left, order, fill, dtype)
        if copy is not None and _suits(copy, order, shortest=1):
            return copy, order
        # The last resort is im2col: a copy of every window.
        indices = [*(index for index in outer if index in left.variables), *order]
        element = expr.branch(expr.less(whole, last.extent), _filled(left, fill), 0)
        return Load(self.rewriter.store(indices, element, dtype), tuple(indices), TRUE), order

    def _resampled_copy(
        self,
        left: Expr,
        over: Sequence[Index],
        outer: Sequence[Index],
        fill: Expr | None,
        dtype: DType,
    ) -> Expr | None:
        """Store an image that is mirrored or shuffled as it is read, but not each window of it."""
        found = [*sliding.slides_of(left, outer, over)]
        if not found:
            return None
        slides, image = [slide for slide, _ in found], found[-1][1]
        indices = [i for i in sliding.with_pixels([*outer, *over], slides) if i in image.variables]
        stored = expr.load(self.rewriter.store(indices, _filled(image, fill), dtype), indices)
        return sliding.at_places(stored, slides)

    def _padded_copy(
        self, load: Load, over: Sequence[Index], fill: Expr | None, dtype: DType
    ) -> Load | None:
        """Copy a window's source with its padding, channels last: a row of taps is then one run."""
        inside = expr.in_range(load.index, load.value.shape)
        spans = [_span(i) for i in load.index]
        if not set(expr.conjuncts(load.mask)) <= set(expr.conjuncts(inside)) or None in spans:
            return None
        starts, extents = zip(*(span for span in spans if span is not None), strict=True)
        copy = dims.fresh_indices(extents)
        source = [i + start for i, start in zip(copy, starts, strict=True)]
        element = expr.load(load.value, source, expr.in_range(source, load.value.shape))

        def depth_of(axis: int) -> int:
            """Return 1 for an axis that windows slide along, and 2 for channels."""
            used = set(dims.indices_in(variables_of(load.index[axis])))
            return 0 if used.isdisjoint(over) else 1 + (used <= set(over))

        order = sorted(range(len(copy)), key=depth_of)
        value = self.rewriter.store([copy[a] for a in order], _filled(element, fill), dtype)
        return Load(value, tuple(load.index[axis] - starts[axis] for axis in order), TRUE)


def is_read_in_place(x: Expr, over: Sequence[Index], dtype: DType) -> bool:
    """Tell whether a left operand, which is wanted in `dtype`, would need no copy."""
    if not isinstance(x, Load) or x.value.dtype is not dtype or not x.variables.issuperset(over):
        return False
    return _suits(x, by_falling_stride(over, x))


def _ends_with_tensor(x: Expr, index: Index) -> bool:
    """Tell whether one more step of an index would leave the tensor that `x` loads."""
    pairs = zip(x.index, x.value.shape, strict=True) if isinstance(x, Load) else ()
    return any(at is index and size == index.extent for at, size in pairs)


def _filled(x: Expr, fill: Expr | None) -> Expr:
    if fill is None or not isinstance(x, Load):
        return x
    return expr.select(x.mask, x, expr.cast(fill, x.dtype))


def _suits(load: Load, over: Sequence[Index], shortest: int = _SHORTEST_RUN) -> bool:
    offset = row_major.flatten(load.index, load.value.shape)
    run: Dim = 1
    for index in reversed(over):
        if dims.stride_along(offset, index) != run or index in load.mask.variables:
            break
        run *= index.extent
    is_whole = run == dims.extent_of(over)
    return is_whole or (run != 1 and dims.estimate(run) >= shortest)


def _span(position: Dim) -> tuple[Dim, Dim] | None:
    """Return the least value of a position that rises with each index, and how many it spans."""
    indices = dims.indices_in(variables_of(position))
    steps = [dims.stride_along(position, index) for index in indices]
    if not all(step is not None and dims.is_nonnegative(step) for step in steps):
        return None
    if not isinstance(position, int) and position.reads_memory:
        return None
    least = substitute(position, dict.fromkeys(indices, 0))
    greatest = substitute(position, {index: index.extent - 1 for index in indices})
    return least, dims.maximum(greatest - least + 1, 0)
