"""Runs a program on the rows of a table."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from planish.data.columns import RowError, by_row, joined, rows_of
from planish.data.feeds.conversion import converted
from planish.data.values import describe_port
from planish.errors import ExecutionError, InputError, ModelError, PlanishError
from planish.executable.signature import Port, is_named, own_name, refuse_variables
from planish.ir.dtypes import Array
from planish.jit.program import Program

_Row = Sequence[Array]
"""One value for each input."""


class Predictor:
    """Runs a program on batches of rows, as Ray Data's `map_batches` gives them.

    The first axis of every input and output is the batch, and a row has the other axes. Rows of
    different shapes run apart, with no padding. A fixed batch is filled as often as need be.

    Args:
        program: a program, or Ray's reference to one.
        batch_size: the most rows in one call of the program; by default, all that have one shape.
    """

    def __init__(self, program: Program | Any, batch_size: int | None = None) -> None:
        if type(program).__name__ == "ObjectRef":
            import ray

            program = ray.get(program)
        if not isinstance(program, Program):
            raise InputError(f"expected a planish.Program, not a {type(program).__name__}")
        if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
            raise InputError(f"batch_size must be a positive integer, not {batch_size!r}")
        self._program = program
        self._fixed_size = fixed_batch(program)
        self._most_rows = self._fixed_size or batch_size

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the columns that are not inputs as they came, and then one for each output.

        An output whose rows differ in shape is an array of arrays.
        """
        if not hasattr(batch, "keys"):  # A DataFrame is no Mapping.
            raise InputError(f"a batch is a dict of columns, not a {type(batch).__name__}")
        columns = dict(batch)
        inputs = input_columns(self._program, columns)
        if len(counts := set(map(len, columns.values()))) > 1:
            raise InputError(f"the columns have different numbers of rows: {sorted(counts)}")
        fed = [rows_of(columns.pop(name), port) for port, name in inputs.items()]
        try:
            rows = list(zip(*fed, strict=True))
            calls = [(places, self._results(rows, places)) for places in self._calls(rows)]
        except RowError as error:
            place, reason = error.args
            raise RowError(place, f"{reason}{_labels(columns, place)}") from None
        for port in self._program.outputs:
            columns[port.name] = joined([(places, x[port.name]) for places, x in calls], port)
        return columns

    def _calls(self, rows: Sequence[_Row]) -> Iterator[list[int]]:
        """Yield the places of the rows that go into each call."""
        alike: dict[object, list[int]] = {}
        for place, row in enumerate(rows):
            alike.setdefault(tuple([(x.shape, x.dtype) for x in row]), []).append(place)
        for places in alike.values():
            step = self._most_rows or len(places)
            yield from (places[start : start + step] for start in range(0, len(places), step))

    def _results(self, rows: Sequence[_Row], places: list[int]) -> dict[str, Array]:
        try:
            results = self._run([rows[place] for place in places])
        except PlanishError as failure:
            for place in places:
                try:
                    self._run([rows[place]])
                except PlanishError as error:
                    raise RowError(place, str(error)) from None
            raise ExecutionError(f"{len(places)} rows fail, but none alone: {failure}") from None
        count = self._fixed_size or len(places)
        return {name: by_row(name, x, count)[: len(places)] for name, x in results.items()}

    def _run(self, rows: list[_Row]) -> dict[str, Any]:
        # Copies of a real row fill a fixed batch, as zeros may be no valid input.
        filled = rows + rows[-1:] * ((self._fixed_size or 0) - len(rows))
        columns = zip(self._program.inputs, zip(*filled, strict=True), strict=True)
        feeds = {port.name: converted(np.stack(column), port) for port, column in columns}
        return self._program.run(feeds)


def input_columns(program: Program, names: Collection[str]) -> dict[Port, str]:
    """Return the column that feeds each input."""
    found = {own_name(name, program.inputs): name for name in names}
    if missing := [port for port in program.inputs if port.name not in found]:
        wanted = ", ".join(f"{port.name!r}: {describe_port(port)}" for port in missing)
        raise InputError(f"there is no column for the input {wanted}; the columns are {[*names]}")
    inputs = {port: found[port.name] for port in program.inputs}
    for port in program.outputs:
        if port.name in names and port.name not in inputs.values():
            raise InputError(f"the output {port.name!r} would replace the column of that name")
    return inputs


def fixed_batch(program: Program) -> int | None:
    """Return the size of the batch, if it is fixed. Refuse a model that has no batch first."""
    refuse_variables(program._source, "run on rows")
    if not program.inputs:
        raise ModelError("a model with no inputs cannot run on rows")
    for port in (*program.inputs, *program.outputs):
        if _lacks_batch_first(port, program.inputs):
            raise ModelError(
                f"to run on rows, a model needs the batch as the first axis of each input and "
                f"output, but {port.name!r} is {describe_port(port)}"
            )
    sizes = {x.shape[0] for x in program.inputs if x.shape and isinstance(x.shape[0], int)}
    if len(sizes) > 1:
        raise ModelError(f"the inputs' first axes cannot be one batch: they are {sorted(sizes)}")
    return sizes.pop() if sizes else None


def _lacks_batch_first(port: Port, inputs: Sequence[Port]) -> bool:
    """Counting an output's rows is not enough, as another axis may happen to be as long."""
    is_batch = ["batch" in str(size).lower() for size in port.shape or ()]
    if any(is_batch):
        return not is_batch[0] or (port in inputs and bool(port.containers))
    if port in inputs:
        return bool(port.containers) or port.shape == ()
    shapes = [each.shape or (None,) for each in inputs]
    if port.containers or not port.shape or any(x[0] == port.shape[0] for x in shapes):
        return False
    first = port.shape[0]
    if isinstance(first, int):
        return first != 1  # Such a model still serves a row at a time.
    return is_named(first) and any(first in shape for shape in shapes)


def _labels(columns: Mapping[str, Any], place: int) -> str:
    """Nobody knows where Ray cuts its batches, so a row is best told by its other columns."""
    values = {name: list(column)[place] for name, column in columns.items()}
    shown = [f"{name}={str(x)[:60]}" for name, x in values.items() if np.isscalar(x)]
    return f" (in the row with {', '.join(shown[:3])})" if shown else ""
