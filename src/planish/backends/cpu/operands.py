"""A pass that puts the operands of each product in the form that its schedule reads.

The right one is packed in panels; the left is contiguous along the last index summed. What that
takes becomes maps of its own, and those that read only weights run once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from planish.backends.cpu import winograd
from planish.backends.cpu.target import Target
from planish.backends.cpu.tiles import Tile
from planish.backends.kernel import by_falling_stride
from planish.backends.staging import Stager
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Apply, Expr, Load
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Dot, ExactDot, anchor_of
from planish.ir.scalar import Op
from planish.ir.terms import rewrite, substitute, variables_of

_FEWEST_COLUMNS = 2
_SHORTEST_RUN = 8


def pack_operands(graph: Graph, target: Target) -> Graph:
    stager = Stager(graph)
    return stager.rewritten(_Packer(stager, target).packed)


class _Packer:
    def __init__(self, stager: Stager, target: Target) -> None:
        self.stager, self.target = stager, target

    def packed(self, node: Map) -> Map:
        dot = anchor_of(node.body)
        if not isinstance(dot, Dot):
            return node
        legal = self._legal(dot, dims.indices_in(node.axes))
        return replace(node, body=rewrite(node.body, lambda t, _: legal if t is dot else None))

    def _legal(self, dot: Dot, axes: Sequence[Index]) -> Expr:
        batch, rows, columns = dot.roles(axes)
        is_narrow = dims.estimate(dims.extent_of(columns)) < _FEWEST_COLUMNS
        is_weight = self.stager.is_weight(dot.right)
        # With one row, packing on each call would cost more than the product.
        if is_narrow or not (rows or is_weight):
            return dot.spelled_out()
        left, over = self._readable(dot.left, dot.over, [*batch, *rows])
        right = self._panels(dot.right, batch, columns, over)
        packed = Dot(tuple(over), left, right, dot.precision)
        may_round = is_weight and not isinstance(dot, ExactDot)
        return winograd.where_it_pays(packed, axes, self.stager) if may_round else packed

    def _panels(
        self, right: Expr, batch: Sequence[Index], columns: Sequence[Index], over: Sequence[Index]
    ) -> Expr:
        is_half = isinstance(right, Load) and right.value.dtype is DType.float16
        dtype = DType.float16 if is_half and self.target.converts_float16 else right.dtype
        count = dims.extent_of(columns)
        width = Tile.choose(self.target, count, dtype).width
        panel, slot = dims.fresh_indices([dims.ceildiv(count, width), width])
        column = panel * width + slot
        element = expr.branch(
            expr.less(column, count), substitute(right, dims.spread(column, columns)), 0
        )
        packed = self.stager.store([*batch, panel, *over, slot], element, dtype)
        column = dims.flatten(columns, [index.extent for index in columns])
        return expr.load(packed, [*batch, column // width, *over, column % width])

    def _readable(
        self, left: Expr, over: Sequence[Index], outer: Sequence[Index]
    ) -> tuple[Expr, list[Index]]:
        order = by_falling_stride(over, left)
        needed = left.variables.issuperset(over)
        if isinstance(left, Load) and needed and not _suits(left, order):
            left = self._padded_copy(left, over)
            order = by_falling_stride(over, left)
        if isinstance(left, Load) and needed and _suits(left, order, shortest=1):
            return left, order
        # The last resort copies every window.
        indices = [*(index for index in outer if index in left.variables), *order]
        return self.stager.staged(indices, left), order

    def _padded_copy(self, load: Load, over: Sequence[Index]) -> Load:
        """Copy a window's source with its padding, channels last: a row of taps is then one run."""
        inside = expr.in_range(load.index, load.value.shape)
        spans = [_span(i) for i in load.index]
        if not set(_conjuncts(load.mask)) <= set(_conjuncts(inside)) or None in spans:
            return load
        starts, extents = zip(*(span for span in spans if span is not None), strict=True)
        copy = dims.fresh_indices(extents)
        source = [i + start for i, start in zip(copy, starts, strict=True)]
        mask = expr.in_range(source, load.value.shape)

        def is_channel(axis: int) -> bool:
            used = set(dims.indices_in(variables_of(load.index[axis])))
            return bool(used) and used <= set(over)

        order = sorted(range(len(copy)), key=is_channel)
        value = self.stager.store(
            [copy[a] for a in order], expr.load(load.value, source, mask), load.dtype
        )
        return Load(value, tuple(load.index[axis] - starts[axis] for axis in order), TRUE)


def _suits(load: Load, over: Sequence[Index], shortest: int = _SHORTEST_RUN) -> bool:
    offset = dims.flatten(load.index, load.value.shape)
    run: Dim = 1
    for index in reversed(over):
        if dims.stride_along(offset, index) != run or index in load.mask.variables:
            break
        run *= index.extent
    is_whole = run == dims.extent_of(over)
    long_enough = is_whole or (run != 1 and dims.estimate(run) >= shortest)
    return long_enough and load.value.dtype is load.dtype


def _conjuncts(condition: Expr) -> Iterator[Expr]:
    if isinstance(condition, Apply) and condition.op is Op.and_:
        for operand in condition.operands:
            yield from _conjuncts(operand)
    elif condition is not TRUE:
        yield condition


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
