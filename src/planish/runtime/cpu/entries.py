"""The table of a segment's launches, for each shape that it is called with.

A decoder has a new shape at every step, yet few words of its table change, and its layers repeat
them. So each distinct size or partition is worked out once, and only if a symbol of it has changed.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from planish.executable.cpu.abi import Entry
from planish.executable.cpu.code import CpuCode
from planish.executable.cpu.work import Size, Work
from planish.ir import dims
from planish.ir.dims import Dim, Symbol, Symbolic
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.ir.terms import variables_of
from planish.runtime.cpu.loops import Changes

FAULT_TAG_STEP = 16


class Entries:
    """`places` has each value's base and offset, and `locate` gives a routine's address."""

    def __init__(
        self,
        plan: CpuCode,
        threads: int,
        places: Mapping[Value, tuple[int, Dim]],
        locate: Callable[[bytes], int],
        sizes: Mapping[Symbol, int],
    ) -> None:
        self._threads = threads
        evaluated = cache(partial(self._words_of, size=_sizer(sizes)))
        words: list[int] = []
        spots: dict[Dim | Work, list[list[int]]] = defaultdict(list)
        self._spots: dict[Value | Dim, list[int]] = defaultdict(list)
        """Of each value's offset, and of each size that is an argument."""
        for number, step in enumerate(plan.steps):
            start, (units, tasks, *settings) = len(words), evaluated(step.work)
            arguments = [*(word for value in step.values for word in places[value]), *step.sizes]
            head = {
                Entry.length: Entry.arguments + len(arguments) + len(settings),
                Entry.function: locate(step.function),
                Entry.units: units,
                Entry.tasks: tasks,
                Entry.fault_tag: number * FAULT_TAG_STEP,
                Entry.helper: locate(step.helper) if step.helper else 0,
            }
            words += (head[field] for field in sorted(head))
            for slot, value in enumerate(step.values):
                self._spots[value].append(len(words) + 2 * slot + 1)
            for argument in arguments:
                if isinstance(argument, Symbolic):
                    spots[argument].append([len(words)])
                    self._spots[argument].append(len(words))
                words += evaluated(argument)
            last = range(len(words), len(words) + len(settings))
            spots[step.work].append([start + Entry.units, start + Entry.tasks, *last])
            words += settings
        self._parts = [(part, _symbols_of(part), np.array(at)) for part, at in spots.items()]
        self._last = dict(sizes), np.array(words, np.int64)

    def for_sizes(self, sizes: Mapping[Symbol, int]) -> Array:
        earlier, table = self._last
        changed = {symbol for symbol, size in sizes.items() if earlier.get(symbol) != size}
        table, size = table.copy(), _sizer(sizes)
        for part, symbols, spots in self._parts:
            if not changed.isdisjoint(symbols):
                table[spots] = self._words_of(part, size)
        self._last = dict(sizes), table
        return table

    def only_passes(self, symbol: Symbol) -> bool:
        """Tell whether a symbol decides nothing in the table but its own value as an argument."""
        return all(part is symbol for part, symbols, _ in self._parts if symbol in symbols)

    def repeated(self, table: Array, changes: Changes) -> Array:
        """Return a row like `table` for each trip of a loop."""
        rows = np.tile(table, (max(map(len, changes.values())), 1))
        for changed, words in changes.items():
            rows[:, self._spots.get(changed, [])] = words[:, None]
        return rows

    def _words_of(self, part: Dim | Work, size: Size) -> tuple[int, ...]:
        if isinstance(part, int | Symbolic):
            words: tuple[int, ...] = (size(part),)
        else:
            units, tasks, settings = part.partition(size, self._threads)
            words = (units, tasks, *settings)
        # A symbol alone may be anything that was fed, such as the end of a slice.
        if words[0] >= 1 << 62 and not isinstance(part, Symbol):
            raise MemoryError("a tensor is too large to address")
        return words


def _sizer(sizes: Mapping[Symbol, int]) -> Size:
    return partial(dims.evaluate, sizes=sizes)


def _symbols_of(part: Any) -> frozenset[Symbol]:
    if dataclasses.is_dataclass(part):
        part = tuple(getattr(part, field.name) for field in dataclasses.fields(part))
    if isinstance(part, tuple):
        return frozenset().union(*map(_symbols_of, part))
    return variables_of(part)
