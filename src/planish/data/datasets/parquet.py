"""Runs the files of a Parquet dataset, in which each row is one item of a batch."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from planish.data.columns import RowError
from planish.data.datasets.arrow import to_arrow, to_numpy
from planish.data.datasets.pandas_index import PandasIndex
from planish.data.predictor import Predictor, fixed_batch, input_columns
from planish.errors import InputError
from planish.jit.program import Program
from planish.system.disk import replacing

_BATCHES_PER_PART = 8
"""It does not depend on the workers, so the same rows meet in a call wherever they run."""
_ROW_GROUP_BYTES = 32 << 20
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class _Rows:
    file: str
    first: int
    table: Any
    batch_size: int
    index: PandasIndex

    @property
    def count(self) -> int:
        return len(self.table)

    def run(self, program: Program) -> Any:
        table, names = self.table, list(input_columns(program, self.table.column_names).values())
        try:
            fed = {name: to_numpy(table[name], table.field(name)) for name in names}
            results = Predictor(program, self.batch_size)(fed)
        except RowError as error:
            place, reason = error.args
            raise InputError(f"{self.file!r}, row {self.first + place}: {reason}") from None
        table = table.drop_columns([name for name in names if name not in self.index.columns])
        for port in program.outputs:
            table = table.append_column(port.name, to_arrow(results[port.name], port))
        return self.index.attach(table, self.first, replaced=results.keys())


def open_tables(paths: Sequence[Path], program: Program, batch_size: int) -> list[ParquetFile]:
    """If any file has row ids, all write theirs, so that the results share one schema."""
    files = [ParquetFile(path, program, batch_size) for path in paths]
    if all(file.index.is_default for file in files):
        for file in files:
            file.index = replace(file.index, ids=None)
    return files


class ParquetFile:
    unit = "row"

    def __init__(self, path: Path, program: Program, batch_size: int) -> None:
        self.path, self._batch_size = path, fixed_batch(program) or batch_size
        with self._opened() as file:
            self.count: int = file.metadata.num_rows
            names = file.schema_arrow.names
            self.index = PandasIndex.of(file.schema_arrow, self.count)
        try:
            if len(set(names)) < len(names):
                raise InputError(f"two columns have one name, among {names}")
            input_columns(program, names)
            for name in {port.name for port in program.outputs}.intersection(self.index.columns):
                raise InputError(f"the output {name!r} would replace the index of that name")
        except InputError as error:
            raise InputError(f"{str(path)!r}: {error}") from None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with pq.ParquetFile(self.path, buffer_size=_READ_BYTES, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"cannot read inputs from {str(self.path)!r}: {error}") from None

    def parts(self) -> Iterator[_Rows]:
        with self._opened() as file:
            if file.metadata.num_rows != self.count:
                raise ValueError("it has changed since the job began")
            first, tables = 0, file.iter_batches(self._batch_size * _BATCHES_PER_PART)
            for table in tables if self.count else [_no_rows(file.schema_arrow)]:
                yield _Rows(str(self.path), first, table, self._batch_size, self.index)
                first += len(table)

    def write(self, results: Iterable[Any], path: Path) -> None:
        groups = _row_groups(results)
        first = next(groups)
        with replacing(path) as file, pq.ParquetWriter(file, first.schema) as writer:
            for group in itertools.chain([first], groups):
                writer.write_table(group)


def _no_rows(schema: Any) -> Any:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def _row_groups(tables: Iterable[Any]) -> Iterator[Any]:
    waiting, size = [], 0
    for table in tables:
        waiting.append(table)
        if (size := size + table.nbytes) >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.Table.from_batches(waiting)
