"""Attention for up to four queries, as in decoding a token: too few to fill a vector.

A unit is one query. Keys and values are read once, where they lie, with their elements along the
lanes; scores and weights have keys along them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from planish.backends.cpu.codegen import maths, tiles
from planish.backends.cpu.codegen.frame import Generated, kernel_frame
from planish.backends.cpu.codegen.llvm import Module, Reg, Type, Variable, constant
from planish.backends.cpu.codegen.scope import Given, Places, Scope, element
from planish.backends.cpu.codegen.work import PlainWork
from planish.backends.cpu.schedules import softmax
from planish.backends.kernel import Kernel
from planish.executable.cpu.target import Target
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, Value
from planish.ir.reductions import Attend
from planish.ir.terms import swapped

MOST_QUERIES = 4
_BLOCK_KEYS = 512
_MOST_VECTORS = 8
"""Of a value, that are summed at once."""


class FewQueries:
    def __init__(self, kernel: Kernel, attend: Attend, target: Target) -> None:
        self.target = target
        self.kernel, self.attend, self.product = kernel, attend, attend.product
        batch, rows, self.columns = attend.roles(kernel.indices)
        self.outer, [self.key], self.lanes = (*batch, *rows), attend.over, target.lanes()
        self.depth = dims.estimate(self.product.extent)
        self.width = dims.estimate(dims.extent_of(self.columns))
        self.zero = constant(0, Type("float", self.lanes))
        self.dot, self.result = Given("dot", DType.float32), Given("result", DType.float32)
        self.score = swapped(attend.score, self.product, self.dot)
        self.epilogue = swapped(kernel.body, attend, self.result)

    def generate(self) -> Generated:
        module, units = Module(), dims.extent_of(self.outer)
        with kernel_frame(module, self.kernel, self.target, self.lanes) as (frame, root):
            sizes = (self.depth, self.width, _BLOCK_KEYS, self.lanes**2)
            self.query, self.out, self.weights, self.parts = (
                frame.scratch(root, size + self.lanes, DType.float32) for size in sizes
            )
            with frame.units(root, units) as (scope, unit):
                self.at = scope.spread(unit, self.outer)
                self._unit(scope)
        cycles = (self.key.extent + 16) * (2 * (self.depth + self.width) // self.lanes + 4)
        return Generated(str(module), PlainWork(units, units * cycles))

    def _unit(self, unit: Scope) -> None:
        b = unit.block
        for start in range(0, self.depth, self.lanes):
            query = self._piece(unit, self.product.left, self.at, self.product.over, start)
            unit.store(_vector(unit, self.query, start), query)
        for start in range(0, self.width, self.lanes):
            unit.store(_vector(unit, self.out, start), self.zero)
        peak, total = b.variable(constant(-math.inf, self.zero.type)), b.variable(self.zero)
        with unit.loop(dims.ceildiv(self.key.extent, _BLOCK_KEYS)) as (block, number):
            first = number * _BLOCK_KEYS
            keys = block.named(block[dims.minimum(_BLOCK_KEYS, self.key.extent - first)])
            earlier = peak.get(block.block)
            self._score(block, first, keys, peak)
            self._add_values(block, first, keys, self._weigh(block, keys, earlier, peak, total))
        self._finish(unit, b.across(b.add, total.get(b)))

    def _piece(self, scope: Scope, x: Expr, at: Places, along: Sequence[Index], start: int) -> Reg:
        """Return one vector of a query, a key or a value, with zeros past its end."""
        place = start + scope.lane
        active = expr.less(place, dims.extent_of(along))
        piece = scope.at(x, at | row_major.spread(place, along), active)
        return scope.vector(expr.select(active, piece, 0))

    def _score(self, block: Scope, start: Dim, keys: Dim, peak: Variable) -> None:
        """Leave the scores in `weights`, and -inf after the last."""
        starts = range(0, self.depth, self.lanes)
        query = [block.load(_vector(block, self.query, at)) for at in starts]
        with block.loop(dims.ceildiv(keys, self.lanes)) as (group, number):
            first = number * self.lanes
            with group.loop(self.lanes) as (scope, slot):
                key = scope.fixed(start + dims.minimum(first + slot, keys - 1), self.key.extent)
                part, at = self.zero, self.at | {self.key: key}
                for place, factor in zip(starts, query, strict=True):
                    piece = self._piece(scope, self.product.right, at, self.product.over, place)
                    part = scope.block.fma(factor, piece, part)
                scope.store(_vector(scope, self.parts, slot * self.lanes), part)
            b, rows = group.block, range(0, self.lanes**2, self.lanes)
            dots = tiles.sum_of_each(b, [group.load(_vector(group, self.parts, at)) for at in rows])
            scope, active = group.given(self.dot, dots), expr.less(first + group.lane, keys)
            score = scope.at(self.score, self.at | {self.key: start + first + scope.lane}, active)
            scores = scope.vector(expr.select(active, score, -math.inf))
            scope.store(_vector(scope, self.weights, first), scores)
            peak.set(b, b.larger(scores, peak.get(b)))

    def _weigh(self, block: Scope, keys: Dim, earlier: Reg, peak: Variable, total: Variable) -> Reg:
        """Turn the scores into weights; return what to scale the earlier sums by."""
        b = block.block
        highest = b.across(b.larger, peak.get(b))
        peak.set(b, highest)
        shift, scale = softmax.rebased(b, earlier, highest)
        total.set(b, b.mul(total.get(b), scale))
        with block.loop(dims.ceildiv(keys, self.lanes)) as (scope, number):
            b, place = scope.block, _vector(scope, self.weights, number * self.lanes)
            weights = maths.softmax_weight(b, b.sub(scope.load(place), shift))
            scope.store(place, weights)
            total.set(b, b.add(total.get(b), weights))
        return scale

    def _add_values(self, block: Scope, start: Dim, keys: Dim, scale: Reg) -> None:
        every = range(0, self.width, self.lanes)
        for first in range(0, len(every), _MOST_VECTORS):
            sums = {at: block.block.variable(self.zero) for at in every[first:][:_MOST_VECTORS]}
            with block.loop(_BLOCK_KEYS, 0, keys) as (scope, number):
                b, weight = scope.block, scope.load(element(self.weights, number))
                at = self.at | {self.key: scope.fixed(start + number, self.key.extent)}
                for place, total in sums.items():
                    piece = self._piece(scope, self.attend.value, at, self.columns, place)
                    total.set(b, b.fma(piece, weight, total.get(b)))
            for place, total in sums.items():
                b, out = block.block, _vector(block, self.out, place)
                block.store(out, b.fma(block.load(out), scale, total.get(b)))

    def _finish(self, unit: Scope, total: Reg) -> None:
        normalised = softmax.normaliser(unit, self.attend, total)
        for vector, column, active in unit.vectors(self.width):
            result = normalised(vector.block, vector.load(element(self.out, column)))
            if not self.columns:
                result = vector.block.lane_of(result, 0)
            scope, at = (
                vector.given(self.result, result),
                self.at | row_major.spread(column, self.columns),
            )
            stored = scope[scope.at(self.epilogue, at, active)]
            scope.store(scope.at(self.kernel.target, at, active), stored)


def _vector(scope: Scope, buffer: Value, start: Dim) -> Load:
    return element(buffer, start + scope.lane)
