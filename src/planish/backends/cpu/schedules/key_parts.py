"""Flash-decoding: a few queries take a long range of keys in parts, which threads can share.

Each part has its own online softmax, and these are merged in order. Sizes alone decide the parts,
so the result is the same whether one unit does it all or a second launch merges the work of many.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from planish.backends.cpu.codegen import maths
from planish.backends.cpu.codegen.frame import KernelFrame
from planish.backends.cpu.codegen.llvm import Type, constant
from planish.backends.cpu.codegen.scope import Scope, element
from planish.backends.cpu.codegen.work import AttentionWork, DecodingWork, SplitWork, Work
from planish.backends.cpu.schedules import softmax
from planish.backends.kernel import Kernel
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, Value
from planish.ir.reductions import Attend

_FEWEST_KEYS = 256
"""Of a part, so that merging it costs little."""
_MOST_SOFTMAXES = 512
"""Queries times parts. That is enough for any threads."""
_SAVED_FLOATS = 1 << 18


class State(NamedTuple):
    """Where an online softmax is kept, in vectors. A slot has one, for one query or for a vector
    of them."""

    peak: Load
    total: Load
    sums: Callable[[Dim], Load]

    @staticmethod
    def at(scope: Scope, buffer: Value, start: Dim, vectors: int) -> State:
        """So many vectors of sums, then the total and the peak."""

        def vector(number: Dim) -> Load:
            return element(buffer, start + number * scope.lanes + scope.lane)

        return State(vector(vectors + 1), vector(vectors), vector)


class KeyParts:
    """Runs a unit's loop over blocks of keys, and leaves its slots ready to be normalised."""

    def __init__(
        self, kernel: Kernel, attend: Attend, slots: Dim, vectors: int, lanes: int,
        state: Callable[[Scope, Dim], State],
    ) -> None:  # fmt: skip
        """The whole kernel has `slots`, each with so many `vectors` of sums."""
        batch, rows, _ = attend.roles(kernel.indices)
        self.vectors, self.state, self.stride = vectors, state, (vectors + 2) * lanes
        fitting = dims.floordiv(_SAVED_FLOATS // self.stride, slots)
        useful = dims.floordiv(_MOST_SOFTMAXES, dims.extent_of([*batch, *rows]))
        most = dims.minimum(attend.extent // _FEWEST_KEYS, dims.minimum(fitting, useful))
        has_cache = not dims.at_most(attend.extent, dims.extent_of(rows))
        self.count = dims.maximum(most, 1) if has_cache else 1
        self.settings = 1 if self.count == 1 else 3
        self._parts: Dim = 1
        self._shares: Dim = 1
        self.zero = constant(0, Type("float", lanes))

    def work(self, whole: AttentionWork | DecodingWork) -> Work:
        return whole if self.count == 1 else SplitWork(whole, self.count)

    @contextmanager
    def units(self, frame: KernelFrame, root: Scope, groups: Dim) -> Iterator[tuple[Scope, Dim]]:
        """Loop over groups of queries. Each comes up once for each share of its parts."""
        if self.count != 1:
            self._parts, self._shares = frame.settings[1:]
            self._saved = frame.scratch(root, _SAVED_FLOATS, DType.float32, is_shared=True)
        with frame.units(root, groups * dims.maximum(self._shares, 1)) as (scope, unit):
            self._share = unit // groups
            yield scope, scope.fixed(unit % groups, groups)

    @contextmanager
    def blocks(
        self, unit: Scope, seen: tuple[Dim, Dim, Dim], first_slot: Dim, slots: Dim
    ) -> Iterator[tuple[Scope, Dim]]:
        """Loop over the unit's share of the blocks that its queries see."""
        count, first, stop = seen
        self._clear(unit, slots)
        if self.count == 1:
            with unit.loop(*seen) as found:
                yield found
            return
        length = unit.named(unit[dims.ceildiv(count, self._parts)])
        low, high = (unit.named(unit[x]) for x in (first // length, dims.ceildiv(stop, length)))
        own = (low + (high - low) * (self._share + n) // self._shares for n in (0, 1))
        is_in_parts = expr.less(1, self._parts)
        with unit.loop(self._parts, *own) as (scope, part):
            ends = dims.maximum(first, part * length), dims.minimum(stop, (part + 1) * length)
            with scope.loop(count, *ends) as found:
                yield found
            with scope.when(is_in_parts) as done:
                with done.loop(slots) as (each, slot):
                    self._copy(
                        each, self.state(each, slot), self._at(each, first_slot + slot, part)
                    )
                self._clear(done, slots)
        with (
            unit.when(is_in_parts & self.finishes) as merging,
            merging.loop(slots) as (each, slot),
            each.loop(self._parts, low, high) as (scope, part),
        ):
            self._merge(scope, self._at(scope, first_slot + slot, part), self.state(scope, slot))

    @property
    def finishes(self) -> Expr:
        """Whether this launch gives the results. One with no shares only merges."""
        return expr.at_most(self._shares, 1)

    def _at(self, scope: Scope, slot: Dim, part: Dim) -> State:
        return State.at(scope, self._saved, (slot * self._parts + part) * self.stride, self.vectors)

    def _clear(self, unit: Scope, slots: Dim) -> None:
        with unit.loop(slots) as (scope, slot):
            state = self.state(scope, slot)
            scope.store(state.peak, constant(-math.inf, self.zero.type))
            scope.store(state.total, self.zero)
            with scope.loop(self.vectors) as (each, n):
                each.store(state.sums(n), self.zero)

    def _copy(self, scope: Scope, source: State, target: State) -> None:
        scope.store(target.peak, scope.load(source.peak))
        scope.store(target.total, scope.load(source.total))
        with scope.loop(self.vectors) as (each, n):
            each.store(target.sums(n), each.load(source.sums(n)))

    def _merge(self, outer: Scope, part: State, whole: State) -> None:
        b, earlier, own = outer.block, outer.load(whole.peak), outer.load(part.peak)
        peak = b.larger(own, earlier)
        outer.store(whole.peak, peak)
        shift, scale = softmax.rebased(b, earlier, peak)
        weight = maths.softmax_weight(b, b.sub(own, shift))

        def add(scope: Scope, source: Load, target: Load) -> None:
            scaled = scope.block.mul(scope.load(target), scale)
            scope.store(target, scope.block.fma(scope.load(source), weight, scaled))

        add(outer, part.total, whole.total)
        with outer.loop(self.vectors) as (each, n):
            add(each, part.sums(n), whole.sums(n))
