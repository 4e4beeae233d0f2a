"""Takes a table's columns apart into rows for a model, and makes columns of its results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from planish.data.values import widened
from planish.errors import InputError, ModelError, without_controls
from planish.executable.signature import Port
from planish.ir.dtypes import Array


class RowError(InputError):
    """The model cannot run on one row. `args` is its place in the batch, and the reason."""

    def __str__(self) -> str:
        return without_controls("row {} of a batch: {}".format(*self.args))


def rows_of(column: Iterable[Any], port: Port) -> Iterator[Array]:
    for place, value in enumerate(column):
        try:
            row = _array(value)
        except ValueError:
            fault = "has a null, or lists of different lengths"
            raise RowError(place, f"input {port.name!r} {fault}") from None
        # A column of numbers suits an input of [batch, 1].
        yield row[None] if row.ndim == 0 and len(port.shape or ()) == 2 else row


def _array(value: Any) -> Array:
    """Lists and arrays of objects may nest in any way."""
    if value is None:
        raise ValueError
    if isinstance(value, Decimal):  # As databases export numbers, ids among them.
        value = int(value) if value.is_finite() and value == int(value) else float(value)
    array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    if array.dtype == object and array.ndim and len(array):
        return np.stack([_array(item) for item in array])
    return array


def by_row(name: str, result: Any, count: int) -> Array:
    """Return the result of a call on `count` rows as a column."""
    if isinstance(result, list) and all(isinstance(item, dict) for item in result):
        result = np.array(result, object)  # A classifier's map for each row.
    if not isinstance(result, np.ndarray) or result.shape[:1] != (count,):
        found = list(result.shape) if isinstance(result, np.ndarray) else "no tensor"
        raise ModelError(
            f"the output {name!r} does not have the batch first: for {count} rows it is {found}"
        )
    return widened(result)


def joined(parts: Sequence[tuple[list[int], Array]], port: Port) -> Array:
    """Each part comes with the places of its rows. Rows of several shapes go in as objects."""
    if not parts:
        sizes = [size if isinstance(size, int) else 0 for size in (port.shape or ())[1:]]
        return widened(np.empty((0, *sizes), object if port.containers else port.dtype))
    count, (_, first) = sum(len(part) for _, part in parts), parts[0]
    if len(parts) == 1:
        return first
    is_even = all(part.shape[1:] == first.shape[1:] for _, part in parts)
    column = np.empty((count, *first.shape[1:]), first.dtype) if is_even else np.empty(count, "O")
    for places, part in parts:
        for place, row in zip(places, part, strict=True):
            column[place] = row
    return column
