"""Generates sums, maxima and other plain reductions, across the lanes or within each lane."""

from __future__ import annotations

import math
from collections.abc import Sequence

from planish.backends.cpu.codegen import arithmetic
from planish.backends.cpu.codegen.llvm import Block, Reg, Type, Variable, constant
from planish.backends.cpu.codegen.scope import Scope
from planish.ir import dims, row_major, scalar
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Apply, Expr, Load
from planish.ir.reductions import Reduce, Reduction
from planish.ir.scalar import Op
from planish.ir.terms import substitute

_MOST_UNROLLED, _MOST_UNROLLED_ROWS = 16, 3
_LONGEST_FLOAT32_SUM = 16
"""A longer sum runs in float64, or the mean of values near 80000 would miss their spread."""
_VECTORS_PER_STEP = 4


def reduce(scope: Scope, term: Reduction) -> Reg:
    assert isinstance(term, Reduce)
    is_vector = scope.lane in term.variables
    across = not is_vector and dims.estimate(term.over[-1].extent) >= scope.lanes // 2
    return _Accumulator(scope, term, is_vector or across, across).run()


def reduce_together(outer: Scope, terms: Sequence[Reduce]) -> list[Reg]:
    """Run short float32 reductions over the same indices in one loop, which shares their loads."""
    op, (*rest, last) = terms[0].op, terms[0].over
    start = constant(scalar.identity(op, DType.float32), Type("float", outer.lanes))
    totals = [outer.block.variable(start) for _ in terms]
    for scope, step in outer.steps(dims.estimate(dims.extent_of(rest)), _MOST_UNROLLED_ROWS):
        places = scope.spread(step, rest)
        for term, total in zip(terms, totals, strict=True):
            so_far = total.get(scope.block)
            for tap in range(dims.estimate(last.extent)):
                so_far = _combined(scope, op, so_far, substitute(term.body, places | {last: tap}))
            total.set(scope.block, so_far)
    return [total.get(outer.block) for total in totals]


def _combined(scope: Scope, op: Op, so_far: Reg, x: Expr) -> Reg:
    value = scope.vector if so_far.type.lanes > 1 else scope.__getitem__
    if x.dtype.is_float and op is Op.add and isinstance(x, Apply) and x.op is Op.mul:
        return scope.block.fma(value(x.operands[0]), value(x.operands[1]), so_far)
    return arithmetic.apply(scope.block, op, x.dtype, [so_far, value(x)])


class _Accumulator:
    def __init__(self, scope: Scope, term: Reduce, is_vector: bool, across: bool) -> None:
        self.scope, self.term, self.across = scope, term, across
        is_short = isinstance(term.extent, int) and term.extent <= _LONGEST_FLOAT32_SUM
        widens = term.dtype is DType.float32 and term.op is Op.add and not is_short
        self.dtype = DType.float64 if widens else term.dtype
        self.type = Type(arithmetic.element_of(self.dtype), scope.lanes if is_vector else 1)
        self.identity = scalar.identity(term.op, term.dtype)
        self.total: Variable = scope.block.variable(constant(self.identity, self.type))

    def run(self) -> Reg:
        b = self.scope.block
        self._nest(self.scope, self.term.over, self.term.body)
        total = self.total.get(b)
        if self.across:
            total = self._across_lanes(b, total)
        return total if self.dtype is self.term.dtype else b.convert("fptrunc", total, "float")

    def _nest(self, scope: Scope, over: Sequence[Index], body: Expr) -> None:
        extents = [index.extent for index in over if isinstance(index.extent, int)]
        if self.across and len(over) == 1:
            self._along_lanes(scope, over[0], body)
        elif not self.across and len(extents) == len(over) and math.prod(extents) <= _MOST_UNROLLED:
            places = (row_major.spread(step, over) for step in range(math.prod(extents)))
            self._add(scope, [substitute(body, at) for at in places])
        elif len(over) == 1 and self._suits_steps(over[0], body):
            with scope.loop(over[0].extent // _VECTORS_PER_STEP) as (inner, step):
                places = ({over[0]: step * _VECTORS_PER_STEP + n} for n in range(_VECTORS_PER_STEP))
                self._add(inner, [substitute(body, at) for at in places])
        else:
            with scope.loop(over[0].extent) as (inner, at):
                self._nest(inner, over[1:], substitute(body, {over[0]: at}))

    def _suits_steps(self, index: Index, body: Expr) -> bool:
        """Widening a few rows' sum costs less than widening each row."""
        is_widened = self.dtype is not self.term.dtype and isinstance(body, Load)
        return is_widened and dims.mod(index.extent, _VECTORS_PER_STEP) == 0

    def _along_lanes(self, scope: Scope, index: Index, body: Expr) -> None:
        """Several vectors a step, so that each does not wait for the last one's sum."""
        stride = scope.lanes * _VECTORS_PER_STEP
        steps = dims.floordiv(index.extent, stride)
        if steps != 0:
            with scope.loop(steps) as (inner, step):
                starts = range(0, stride, scope.lanes)
                places = ({index: step * stride + start + scope.lane} for start in starts)
                self._add(inner, [substitute(body, at) for at in places])
        for inner, at, active in scope.vectors(dims.mod(index.extent, stride)):
            self._add(inner, [inner.at(body, {index: steps * stride + at}, active)], active)

    def _add(self, scope: Scope, elements: Sequence[Expr], active: Expr = TRUE) -> None:
        b, op, dtype = scope.block, self.term.op, self.term.dtype
        part = scope.vector(elements[0]) if self.type.lanes > 1 else scope[elements[0]]
        for x in elements[1:]:
            part = _combined(scope, op, part, x)
        if active is not TRUE:
            part = b.select(scope[active], part, self.identity)
        part = b.convert("fpext", part, self.type.element)
        if dtype.is_float and op is Op.add and len(elements) == self.term.extent:
            self.total.set(b, part)
        else:
            self.total.set(b, arithmetic.apply(b, op, self.dtype, [self.total.get(b), part]))

    def _across_lanes(self, b: Block, x: Reg) -> Reg:
        op, dtype = self.term.op, self.dtype
        return b.lane_of(b.across(lambda *pair: arithmetic.apply(b, op, dtype, pair), x), 0)
