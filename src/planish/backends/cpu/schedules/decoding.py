"""Attention for up to four queries, as in decoding a token: too few to fill a vector.

A unit is a few neighbouring queries, which take turns at each block of keys: so grouped heads find
it in the cache. Keys and values are read where they lie, with their elements along the lanes;
scores and weights have keys along them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from planish.backends.cpu.codegen import maths, tiles
from planish.backends.cpu.codegen.frame import Generated, kernel_frame
from planish.backends.cpu.codegen.llvm import Module, Reg, Type, constant
from planish.backends.cpu.codegen.scope import Given, Places, Scope, element
from planish.backends.cpu.codegen.work import MOST_QUERIES_TOGETHER, DecodingWork
from planish.backends.cpu.schedules import softmax
from planish.backends.cpu.schedules.key_parts import KeyParts, State
from planish.backends.cpu.schedules.keys import blocks_seen, key_range, prefetch_rows
from planish.backends.kernel import Kernel
from planish.executable.cpu.target import Target
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, Value
from planish.ir.reductions import Attend
from planish.ir.terms import substitute, swapped

MOST_QUERIES = 4
_BLOCK_KEYS = 32
_MOST_VECTORS = 8
"""Of a value, that are summed at once."""


class FewQueries:
    def __init__(self, kernel: Kernel, attend: Attend, target: Target) -> None:
        self.target = target
        self.kernel, self.attend, self.product = kernel, attend, attend.product
        batch, rows, self.columns = attend.roles(kernel.indices)
        self.outer, [self.key], self.lanes = (*batch, *rows), attend.over, target.lanes()
        self.head = batch[-1] if batch else None
        self.sharing = _heads_sharing(self.product.right, batch[-1]) if batch else 1
        self.readers = self.sharing * dims.extent_of(rows)
        """How many neighbouring queries read the same keys."""
        self.depth = dims.estimate(self.product.extent)
        self.width = dims.estimate(dims.extent_of(self.columns))
        self.stride = sum(n + -n % self.lanes for n in (self.depth, self.width)) + 2 * self.lanes
        """Of a query's state in scratch: the query, its sums, its total weight and its peak."""
        self.zero = constant(0, Type("float", self.lanes))
        self.dot, self.result = Given("dot", DType.float32), Given("result", DType.float32)
        self.score = swapped(attend.score, self.product, self.dot)
        self.epilogue = swapped(kernel.body, attend, self.result)

    def generate(self) -> Generated:
        module, queries = Module(), dims.extent_of(self.outer)
        vectors = -(-self.width // self.lanes)
        self.key_parts = KeyParts(
            self.kernel, self.attend, queries, vectors, self.lanes, self._state
        )
        frames = kernel_frame(module, self.kernel, self.target, self.lanes, self.key_parts.settings)
        with frames as (frame, root):
            sizes = (self.stride * MOST_QUERIES_TOGETHER, _BLOCK_KEYS, self.lanes**2)
            self.state, self.weights, self.parts = (
                frame.scratch(root, size + self.lanes, DType.float32) for size in sizes
            )
            together = frame.settings[0]
            with self.key_parts.units(frame, root, dims.ceildiv(queries, together)) as (
                scope,
                unit,
            ):
                self.first = scope.named(scope[unit * together])
                self.count = scope.named(scope[dims.minimum(together, queries - self.first)])
                self._unit(scope)
        cycles = (self.key.extent + 16) * (2 * (self.depth + self.width) // self.lanes + 4)
        work = DecodingWork(queries, self.readers, queries * cycles)
        return Generated(str(module), self.key_parts.work(work))

    def _state(self, scope: Scope, member: Dim) -> State:
        start = member * self.stride + self.depth + -self.depth % self.lanes
        return State.at(scope, self.state, start, self.key_parts.vectors)

    @contextmanager
    def _each_query(self, outer: Scope) -> Iterator[Scope]:
        with outer.loop(MOST_QUERIES_TOGETHER, 0, self.count) as (scope, member):
            self.at, self.query = self._query_at(scope, member), member * self.stride
            self.peak, self.total, self.sums = self._state(scope, member)
            yield scope

    def _query_at(self, scope: Scope, member: Dim) -> Places:
        place = scope.fixed(self.first + member, dims.extent_of(self.outer))
        return scope.spread(place, self.outer)

    def _unit(self, unit: Scope) -> None:
        with self._each_query(unit) as scope:
            self._start(scope)
        seen = blocks_seen(unit, self.attend, _BLOCK_KEYS, self.count, self._query_at)
        blocks = self.key_parts.blocks(unit, seen, self.first, self.count)
        with blocks as (block, number), self._each_query(block) as scope:
            first, stop = key_range(scope, self.attend, self.at)
            self.start = scope.named(scope[dims.maximum(first, number * _BLOCK_KEYS)])
            self.stop = scope.named(scope[dims.minimum(stop, (number + 1) * _BLOCK_KEYS)])
            with scope.when(expr.less(self.start, self.stop)) as inner:
                self._add_values(inner, self._weigh(inner, self._score(inner)))
        with unit.when(self.key_parts.finishes) as last, self._each_query(last) as scope:
            self._finish(scope, scope.block.across(scope.block.add, scope.load(self.total)))

    def _start(self, scope: Scope) -> None:
        for start in range(0, self.depth, self.lanes):
            query = self._piece(scope, self.product.left, self.at, self.product.over, start)
            scope.store(_vector(scope, self.state, self.query + start), query)

    def _piece(self, scope: Scope, x: Expr, at: Places, along: Sequence[Index], start: int) -> Reg:
        """Return one vector of a query, a key or a value, with zeros past its end."""
        place = start + scope.lane
        active = expr.less(place, dims.extent_of(along))
        piece = scope.at(x, at | row_major.spread(place, along), active)
        return scope.vector(expr.select(active, piece, 0))

    @contextmanager
    def _each_group(self, block: Scope) -> Iterator[tuple[Scope, Dim]]:
        """Loop over the block's vectors of keys. They are aligned, so each lies in one page."""
        count = dims.ceildiv(self.key.extent, self.lanes)
        first, stop = self.start // self.lanes, dims.ceildiv(self.stop, self.lanes)
        with block.loop(count, first, stop) as (scope, number):
            yield scope, number * self.lanes

    @contextmanager
    def _each_key(self, group: Scope, first: Dim) -> Iterator[tuple[Scope, Dim]]:
        start, stop = dims.maximum(self.start - first, 0), self.stop - first
        with group.loop(self.lanes, start, dims.minimum(stop, self.lanes)) as found:
            yield found

    def _weights_of(self, scope: Scope, first: Dim) -> Load:
        return _vector(scope, self.weights, first % _BLOCK_KEYS)

    def _score(self, block: Scope) -> Reg:
        """Leave the scores in `weights`, with -inf around them. Return the highest so far."""
        starts = range(0, self.depth, self.lanes)
        query = [block.load(_vector(block, self.state, self.query + at)) for at in starts]
        peak = block.block.variable(block.load(self.peak))
        with self._each_group(block) as (group, first):
            self._prefetch(group, self.product.right, self.product.over, first)
            with self._each_key(group, first) as (scope, slot):
                part, at = self.zero, self.at | {self.key: first + slot}
                for place, factor in zip(starts, query, strict=True):
                    piece = self._piece(scope, self.product.right, at, self.product.over, place)
                    part = scope.block.fma(factor, piece, part)
                scope.store(_vector(scope, self.parts, slot * self.lanes), part)
            b, rows = group.block, range(0, self.lanes**2, self.lanes)
            dots = tiles.sum_of_each(b, [group.load(_vector(group, self.parts, at)) for at in rows])
            scope, key = group.given(self.dot, dots), first + group.lane
            active = expr.at_most(self.start, key) & expr.less(key, self.stop)
            score = scope.at(self.score, self.at | {self.key: key}, active)
            scores = scope.vector(expr.select(active, score, -math.inf))
            scope.store(self._weights_of(scope, first), scores)
            peak.set(b, b.larger(scores, peak.get(b)))
        return block.block.across(block.block.larger, peak.get(block.block))

    def _weigh(self, block: Scope, peak: Reg) -> Reg:
        """Turn the scores into weights; return what to scale the earlier sums by."""
        b = block.block
        shift, scale = softmax.rebased(b, block.load(self.peak), peak)
        block.store(self.peak, peak)
        total = b.variable(b.mul(block.load(self.total), scale))
        with self._each_group(block) as (scope, first):
            b, place = scope.block, self._weights_of(scope, first)
            weights = maths.softmax_weight(b, b.sub(scope.load(place), shift))
            scope.store(place, weights)
            total.set(b, b.add(total.get(b), weights))
        block.store(self.total, total.get(block.block))
        return scale

    def _add_values(self, block: Scope, scale: Reg) -> None:
        every = range(0, self.width, self.lanes)
        for top in range(0, len(every), _MOST_VECTORS):
            sums = {at: block.block.variable(self.zero) for at in every[top:][:_MOST_VECTORS]}
            with self._each_group(block) as (group, first):
                if top == 0:
                    self._prefetch(group, self.attend.value, self.columns, first)
                with self._each_key(group, first) as (scope, slot):
                    b, at = scope.block, self.at | {self.key: first + slot}
                    weight = scope.load(element(self.weights, first % _BLOCK_KEYS + slot))
                    for place, total in sums.items():
                        piece = self._piece(scope, self.attend.value, at, self.columns, place)
                        total.set(b, b.fma(piece, weight, total.get(b)))
            for place, total in sums.items():
                b, out = block.block, self.sums(place // self.lanes)
                block.store(out, b.fma(block.load(out), scale, total.get(b)))

    def _prefetch(self, group: Scope, x: Expr, along: Sequence[Index], first: Dim) -> None:
        """Heads that share keys each fetch their share of those a block ahead."""
        share, count = -(-self.lanes // self.sharing), dims.ceildiv(self.key.extent, self.lanes)
        number = dims.minimum((first + _BLOCK_KEYS) // self.lanes, count - 1)
        ahead = group.fixed(number, count) * self.lanes
        top = 0 if self.head is None else self.at[self.head] % self.sharing * share
        stop = dims.minimum(dims.minimum(top + share, self.lanes), self.key.extent - ahead)
        with group.loop(self.lanes, top, stop) as (scope, slot):
            prefetch_rows(scope, x, self.at | {self.key: ahead + slot}, along, is_in_range=True)

    def _finish(self, unit: Scope, total: Reg) -> None:
        normalised = softmax.normaliser(unit, self.attend, total)
        for vector, column, active in unit.vectors(self.width):
            result = normalised(vector.block, vector.load(self.sums(column // self.lanes)))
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


def _heads_sharing(keys: Expr, head: Index) -> int:
    """Return how many neighbouring heads read the same keys."""
    for count in range(MOST_QUERIES_TOGETHER, 1, -1):
        group, member = dims.fresh_indices([dims.ceildiv(head.extent, count), count])
        if member not in substitute(keys, {head: group * count + member}).variables:
            return count
    return 1
