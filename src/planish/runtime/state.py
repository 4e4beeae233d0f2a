"""Places a call's state, such as its KV caches: where it already is, if it was donated.

Caches that grow share a block of memory with spare capacity, and the caller gets views of the rows
in use. Only the latest views of a block may grow, or they would overwrite a later result.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from typing import Any

from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.expr import Value
from planish.ir.graph import State
from planish.runtime.device import Memory, Sizes, Tensors

_FIRST_ROWS, _FIRST_BYTES = 256, 256 << 20
"""The least capacity: so many rows, or fewer if they are large."""
_GROWTH = 2
_ROW_MULTIPLE = 16
"""Keeps each cache of a block aligned for a GPU's vector loads."""


def when_copied(states: Sequence[State], sizes: Sizes) -> dict[Symbol, int]:
    """Return the sizes with those of the states added: no spare capacity, and all rows to fill."""
    found = dict(sizes)
    for state in states:
        lengths = [dims.evaluate(x.shape[state.axis], sizes) for x in state.pairs[0]]
        found.update(zip(state.capacities, lengths, strict=False))
        found[state.filled] = lengths[1]
    return found


class Placement:
    """Where a segment's state lies in a call that donates some of it."""

    def __init__(
        self,
        states: Sequence[State],
        tensors: Tensors,
        sizes: Sizes,
        donated: Set[Value],
        memory: Memory,
    ) -> None:
        self.sizes = when_copied(states, sizes)
        self.buffers: dict[Value, Any] = {}
        """What kernels are given for these inputs and results. Each is dense, at full capacity."""
        self.views: dict[Value, Any] = {}
        """What the caller gets for those results that have spare capacity."""
        self._tensors, self._memory = tensors, memory
        self._shared = _sharing_memory(tensors.values(), memory)
        # An exporter may name each cache's length differently, but they can still share a block.
        alike: dict[object, list[State]] = defaultdict(list)
        for state in states:
            given = {old: tensors[old] for old, _ in state.pairs if old in donated}
            if given and not _is_cropped(state, sizes) and all(map(memory.holds, given.values())):
                old, growth = state.pairs[0][0], (state.axis, self.sizes[state.filled])
                alike[old.dtype, tensors[old].shape, growth, not state.capacities].append(state)
            else:
                self.buffers.update({old: memory.dense(x) for old, x in given.items()})
        for group in alike.values():
            self._place(group, donated)

    def _place(self, states: Sequence[State], donated: Set[Value]) -> None:
        """A state's tensors share their sizes, so those that are not donated are moved as well."""
        pairs = [pair for state in states for pair in state.pairs]
        given = {old: self._tensors[old] for old, _ in pairs if old in donated}
        kept = {old: self._tensors[old] for old, _ in pairs if old not in donated}
        memory, axis, olds = self._memory, states[0].axis, [*given.values()]
        before, after = olds[0].shape[axis], self.sizes[states[0].filled]
        block = self._claimed(olds, axis) if states[0].capacities else None
        if block is not None and block.capacity >= after:
            capacity, placed = block.capacity, self._carved(block, olds, after)
        elif after == before:
            news = [x if self._is_free(x) else memory.copy(x) for x in olds]
            capacity, placed = after, [(x, x) for x in news]
        else:
            least = min(_FIRST_ROWS, _FIRST_BYTES // max(1, _bytes_of(olds, axis, 1)))
            capacity = -(-max(least, _GROWTH * after) // _ROW_MULTIPLE) * _ROW_MULTIPLE
            placed = self._moved(olds, axis, after, capacity)
        if kept:
            copies = [x if memory.holds(x) else memory.copy(x) for x in kept.values()]
            is_full = capacity == before
            placed += (
                [(x, x) for x in map(memory.copy, copies)]
                if is_full
                else self._moved(copies, axis, after, capacity)
            )
        for state in states:
            self.sizes.update(dict.fromkeys(state.capacities, capacity))
            self.sizes[state.filled] = 0  # The spare rows of a block are zeros already.
        found = dict(zip([*given, *kept], placed, strict=True))
        for old, new in pairs:
            self.buffers[old], self.views[new] = found[old]
            self.buffers[new] = self.buffers[old]

    def _claimed(self, olds: Sequence[Any], axis: int) -> Any:
        """Return the block of which these are the latest views, and keep others from getting it."""
        block = self._memory.block_of(olds[0])
        if block is None or block.axis != axis or not self._shared.isdisjoint(map(id, olds)):
            return None
        latest = vars(block).pop("latest", ())  # In one step, so two threads cannot both have them.
        views = [*map(operator.call, latest)]
        is_same = len(views) == len(olds) and all(map(operator.is_, views, olds))
        return block if is_same and all(map(self._memory.is_writable, olds)) else None

    def _is_free(self, x: Any) -> bool:
        memory = self._memory
        is_alone = id(x) not in self._shared and memory.block_of(x) is None
        return is_alone and memory.span(x) is not None and memory.is_writable(x)

    def _carved(self, block: Any, olds: Sequence[Any], rows: int) -> list[tuple[Any, Any]]:
        """Return each cache of a block, whole and as a view of its first rows."""
        like, axis = olds[0], block.axis
        shape = (len(olds), *like.shape[:axis], block.capacity, *like.shape[axis + 1 :])
        whole = self._memory.viewed(block, like.dtype, shape)
        views = [*whole[_first(rows, axis + 1)]]
        block.latest = [*map(weakref.ref, views)]
        return [*zip(whole, views, strict=True)]

    def _moved(
        self, olds: Sequence[Any], axis: int, rows: int, capacity: int
    ) -> list[tuple[Any, Any]]:
        block = self._memory.reserve(_bytes_of(olds, axis, capacity))
        block.axis, block.capacity = axis, capacity
        placed = self._carved(block, olds, rows)
        for old, (whole, _) in zip(olds, placed, strict=True):
            whole[_first(old.shape[axis], axis)] = old
        return placed


def _is_cropped(state: State, sizes: Sizes) -> bool:
    """Sizes that are spelled differently are often equal, so only a call can tell."""
    old, new = state.pairs[0]
    return any(
        before != after and dims.evaluate(before, sizes) != dims.evaluate(after, sizes)
        for axis, (before, after) in enumerate(zip(old.shape, new.shape, strict=True))
        if axis != state.axis
    )


def _bytes_of(olds: Sequence[Any], axis: int, rows: int) -> int:
    shape, itemsize = olds[0].shape, int(olds[0].itemsize)
    return len(olds) * math.prod((*shape[:axis], rows, *shape[axis + 1 :])) * itemsize


def _first(rows: int, axis: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(rows))


def _sharing_memory(tensors: Iterable[Any], memory: Memory) -> set[int]:
    """Return the ids of tensors that overlap. One tensor of zeros often stands for every cache.

    Strided inputs that are not donated have been copied, so only dense ones can be shared.
    """
    spans = [(*span, id(x)) for x in tensors if (span := memory.span(x)) and span[1]]
    shared: set[int] = set()
    end = last = 0
    for start, size, name in sorted(spans):
        if start < end:
            shared |= {name, last}
        if start + size > end:
            end, last = start + size, name
    return shared
