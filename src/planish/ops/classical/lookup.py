"""Lookups in constant tables: label encoding and n-gram counting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planish.errors import ModelError
from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import require_rank
from planish.ops.core import strings, views
from planish.ops.core.creation import full
from planish.ops.core.elementwise import pointwise, same_value
from planish.ops.core.indexing import gather
from planish.ops.core.scatter import scatter

_INDEX = DType.int64
_SPARSEST, _SMALL_TABLE = 8, 1024
"""Integer keys index a table directly if that takes few entries for each key, or few in all."""


def take(table: Array, places: Tensor) -> Tensor:
    """Return the entries of a table, which may be strings, at places that are in range."""
    entries = places.graph.weight(table)
    return strings.decode(entries, places) if table.dtype == object else gather(entries, places, 0)


def translate(x: Tensor, keys: Array, values: Array, default: Any) -> Tensor:
    """Replace each element by the value of the last key that equals it. NaN equals NaN."""
    if keys.ndim != 1 or keys.shape != values.shape:
        raise ModelError(f"there are {keys.size} keys for {values.size} values")
    if DType.of(keys.dtype) is not x.dtype:
        raise ModelError(f"the keys are {DType.of(keys.dtype)}, but the input is {x.dtype}")
    ordered, from_end = np.unique(keys[::-1], return_index=True)
    table = np.concatenate([values[::-1][from_end], np.array([default], values.dtype)])
    if x.dtype is DType.string:
        return take(table, strings.find(x, ordered.tolist()))
    if ordered.dtype.kind == "i" and len(ordered):
        low, high = int(ordered[0]), int(ordered[-1])
        if high - low < _SPARSEST * len(ordered) + _SMALL_TABLE:
            dense = np.repeat(table[-1:], high - low + 2)
            dense[ordered.astype(np.int64) - low] = table[:-1]
            return take(dense, _offsets(x, low, high))
    return take(table, _search(x, ordered))


def place_in(x: Tensor, keys: Array) -> Tensor:
    """Return where `keys` has each element, or -1."""
    return translate(x, keys, np.arange(len(keys), dtype=np.int64), -1)


def _offsets(x: Tensor, low: int, high: int) -> Tensor:
    """Return how far each element is past `low`, or the range's size if it is out of range."""

    def offset(a: Expr) -> Expr:
        return expr.select((a >= low) & (a <= high), expr.cast(a, _INDEX) - low, high - low + 1)

    return pointwise(offset, x, dtype=_INDEX)


def _search(x: Tensor, ordered: Array) -> Tensor:
    """Bisect. Return where each element is, or the table's size if it lacks it."""
    count, keys = len(ordered), x.graph.weight(ordered)

    def key(at: Expr) -> Expr:
        return keys[expr.computed(expr.minimum(at, count - 1), count)]

    def skip(step: int, lesser: Expr, element: Expr) -> Expr:
        last = key(lesser + (step - 1))
        is_past = (last < element) | (expr.is_nan(element) & ~expr.is_nan(last))
        return expr.select(is_past & (lesser + step <= count), lesser + step, lesser)

    places = full(x.graph, x.shape, _INDEX, 0)
    for bit in reversed(range(count.bit_length())):
        places = pointwise(lambda *a: skip(1 << bit, *a), places, x, dtype=_INDEX)
    return pointwise(
        lambda at, a: expr.select(same_value(key(at), a), at, count), places, x, dtype=_INDEX
    )


def count_ngrams(
    x: Tensor, columns: Mapping[tuple[Any, ...], int], width: int, most_skipped: int
) -> Tensor:
    """Count in each row of tokens the n-grams that `columns` gives a place in the result.

    The tokens of an n-gram may lie evenly apart, with up to `most_skipped` others between two.
    """
    require_rank(x, 1, 2)
    graph, (*_, rows, length) = x.graph, (1, *x.shape)
    numbers = {token: n for n, token in enumerate({t: None for gram in columns for t in gram})}
    tokens = views.reshape(place_in(x, np.array([*numbers], x.dtype.numpy)), (rows, length))
    steps, targets = _trie(columns, numbers)
    longest = max(map(len, columns), default=0)
    shape: Sequence[Dim] = (rows, most_skipped + 1, length)
    counts = full(graph, (rows, width), DType.float32, 0)
    states = full(graph, shape, _INDEX, 0)
    for before in range(longest):

        def step(row: Dim, skipped: Dim, start: Dim) -> Expr:
            state = states[row, skipped, start]
            token = tokens.padded([row, start + before * (skipped + 1)], -1)
            return expr.select((state < 0) | (token < 0), -1, state * len(numbers) + token)

        states = translate(graph.map(shape, _INDEX, step), steps, np.arange(len(steps)) + 1, -1)
        found = take(targets, states if before else views.strided(states, {1: (0, 1, 1)}))
        counts = scatter(
            counts,
            full(graph, found.shape, DType.float32, 1),
            lambda *i: [i[0], found[i]],
            Op.add,
            only=lambda *i: found[i] >= 0,
        )
    return views.reshape(counts, (*x.shape[:-1], width))


def _trie(
    columns: Mapping[tuple[Any, ...], int], numbers: Mapping[Any, int]
) -> tuple[Array, Array]:
    """Number each prefix of an n-gram as a state, the empty one as 0.

    Returns the step that leads to each later state, and each state's column: -1 where it has none,
    and once more at the end for the state -1.
    """
    states: dict[int, int] = {}
    ends = {}
    for gram, column in columns.items():
        state = 0
        for token in gram:
            state = states.setdefault(state * len(numbers) + numbers[token], len(states) + 1)
        ends[state] = column
    targets = [ends.get(state, -1) for state in range(len(states) + 2)]
    return np.array([*states], np.int64), np.array(targets, np.int64)
