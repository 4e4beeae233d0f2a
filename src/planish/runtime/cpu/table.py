"""Lays out a segment's launches as the table of words that generated code reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from planish.executable.cpu.abi import FAULT_TAG_STEP, Base, Header, LaunchWord
from planish.executable.cpu.code import CpuCode, EntryValue, Word
from planish.ir.dtypes import Array
from planish.ir.expr import Value


def launch_table(
    code: CpuCode, image: int, tensors: Sequence[Value], weights: Mapping[Value, int]
) -> Array:
    """Return the rows `constants` and `picks` of `abi.Header`.

    `image` and `weights` are addresses. `tensors` are those whose addresses each call gives.
    """
    places: dict[Value, tuple[int, Word]] = {
        **{value: (Base.arena, offset) for value, offset in code.offsets.items()},
        **{value: (Base.absolute, address) for value, address in weights.items()},
        **{value: (number, 0) for number, value in enumerate(tensors, Base.tensors)},
    }
    words: list[Word] = []
    for number, launch in enumerate(code.launches):
        arguments = [*(word for x in launch.buffers for word in places[x]), *launch.arguments]
        head = {
            LaunchWord.length: LaunchWord.arguments + len(arguments),
            LaunchWord.function: image + launch.kernel,
            LaunchWord.units: launch.units,
            LaunchWord.tasks: launch.tasks,
            LaunchWord.fault_tag: number * FAULT_TAG_STEP,
            LaunchWord.helper: 0 if launch.helper is None else image + launch.helper,
        }
        words += (*(head[field] for field in sorted(head)), *arguments)
    # A constant picks the first value, which `run` has cleared.
    constants = [0 if isinstance(word, EntryValue) else word for word in words]
    picks = [word.number if isinstance(word, EntryValue) else 0 for word in words]
    return np.array([constants, picks], np.int64)


def header(code: CpuCode, image: int, pool: int, table: int, words: int, tensors: int) -> list[int]:
    """Return the words of `abi.Header`, for a table of so many `words` at the address `table`."""
    first_base = 1 + len(code.symbols)
    fields = {
        Header.pool: pool,
        Header.entry: image + code.entry,
        Header.constants: table,
        Header.picks: table + 8 * words,
        Header.table_words: words,
        Header.value_words: code.value_count,
        Header.frame_words: first_base + Base.tensors + tensors,
        Header.first_base: first_base,
        Header.launches: len(code.launches),
    }
    return [fields.get(field, 0) for field in Header]
