"""A saved program as a source of graphs. Its model is read only if a graph is asked for."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from planish.executable.guards import Guards
from planish.executable.saved.archive import Archive
from planish.executable.saved.schema import restore_ports, restore_precision, too_new
from planish.executable.signature import Source
from planish.frontends.formats import FRONT_ENDS, reader_of
from planish.ir.dtypes import Array
from planish.ir.graph import Graph
from planish.numerics.precision import Precision


class SavedSource:
    def __init__(self, file: Archive) -> None:
        self._file, head = file, file["program"]
        self.inputs, self.outputs = restore_ports(head["inputs"]), restore_ports(head["outputs"])
        self.overridable = restore_ports(head["overridable"])
        self.front_end, _, self.quantize = head["front_end"].partition("+")

    @property
    def variables(self) -> dict[str, Array]:
        """As they were when the program was saved."""
        return dict(self._file["variables"]) if "variables" in self._file else {}

    def precision(self, activations: bool) -> Precision | None:
        return restore_precision(self._file["program"].get("precision"), activations)

    @cached_property
    def original(self) -> Source:
        """The source that was saved."""
        front_end, model = self.describe()
        if front_end not in FRONT_ENDS:
            raise too_new(f"a model of the kind {front_end!r}")
        reader = reader_of(front_end, f"{self._file.name!r} must be compiled again, which")
        source: Source = reader.restore(model)
        return source

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Guards]:
        self._file.check_unchanged()
        return self.original.build(example)

    def describe(self) -> tuple[str, Any]:
        self._file.check_unchanged()
        return self.front_end, self._file["model"]
