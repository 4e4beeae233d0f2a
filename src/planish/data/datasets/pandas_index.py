"""Carries the index and the column types of a pandas table over to its results.

pandas keeps both in the schema's metadata. A range of row ids is stored nowhere else.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

_UNNAMED = "__index_level_0__"


@dataclass(frozen=True)
class PandasIndex:
    metadata: dict[str, Any] = field(default_factory=dict)
    columns: tuple[str, ...] = ()
    """Those that hold the index, unless it is a range."""
    ids: range | None = None
    name: str | None = None
    """Of the range."""

    @staticmethod
    def of(schema: Any, count: int) -> PandasIndex:
        metadata = schema.pandas_metadata or {}
        levels = metadata.get("index_columns", [])
        match levels:
            case [{"kind": "range", "start": int(start), "stop": int(stop), "step": int(step)}]:
                # A tool that filters rows may leave the range as it was. pandas then ignores it.
                if len(ids := range(start, stop, step)) == count:
                    return PandasIndex(metadata, (), ids, levels[0].get("name"))
        return PandasIndex(metadata, tuple(name for name in levels if name in schema.names))

    @property
    def is_default(self) -> bool:
        """Whether the rows are just numbered from 0."""
        is_counting = self.ids is None or self.ids == range(len(self.ids))
        return is_counting and not self.columns and self.name is None

    def attach(self, table: Any, first: int, replaced: Collection[str]) -> Any:
        """Return the results of the rows from `first` on, with their ids and pandas' metadata.

        A range becomes a column, as its metadata would be lost on reading a folder of files.
        """
        if not self.metadata:
            return table.replace_schema_metadata()
        kept = set(table.column_names) - set(replaced)
        columns = [x for x in self.metadata.get("columns", []) if x.get("field_name") in kept]
        index = list(self.columns)
        if self.ids is not None:
            is_free = isinstance(self.name, str) and self.name not in table.column_names
            index = [str(self.name) if is_free else _UNNAMED]
            ids = np.fromiter(self.ids[first : first + len(table)], np.int64)
            table = table.append_column(index[0], pa.array(ids))
            types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
            columns.append({"name": self.name, "field_name": index[0], **types})
        # The names of the outputs need not suit the type that the columns' names had.
        changes = {"columns": columns, "index_columns": index, "column_indexes": []}
        return table.replace_schema_metadata({"pandas": json.dumps(self.metadata | changes)})
