"""The `quantize=` option: wraps a source so that every graph built from it is quantised."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from planish.errors import InputError
from planish.executable.guards import Guards
from planish.executable.saved.schema import too_new
from planish.executable.signature import Describable, FileBacked, Port, Source, variables_in
from planish.frontends.saved import SavedSource
from planish.ir.dtypes import Array
from planish.ir.graph import Graph
from planish.quantization.ir.schemes import SCHEMES, scheme_named


def quantized(source: Source, scheme: object = None) -> Source:
    """Unless another scheme is named, a saved program keeps its own."""
    if scheme is None and isinstance(source, SavedSource) and source.quantize:
        if source.quantize not in SCHEMES:
            raise too_new(f"the quantisation {source.quantize!r}")
        scheme = source.quantize
    return source if scheme is None else QuantizedSource(source, scheme)


class QuantizedSource:
    def __init__(self, original: Source, scheme: object) -> None:
        self.original, self.scheme = original, scheme_named(scheme)

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self.original.inputs

    @property
    def overridable(self) -> tuple[Port, ...]:
        return self.original.overridable

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self.original.outputs

    @property
    def variables(self) -> Mapping[str, Array]:
        return variables_in(self.original)

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Guards]:
        from planish.quantization.ir.weights import quantize_weights  # A cached start needs none.

        graph, guards = self.original.build(example)
        return quantize_weights(graph, self.scheme), guards

    def describe(self) -> tuple[str, Any]:
        """The scheme joins the front end's name, so a reader that lacks it refuses the file."""
        if not isinstance(self.original, Describable):
            raise InputError("a program from this kind of model cannot be saved")
        front_end, model = self.original.describe()
        return f"{front_end}+{self.scheme}", model

    def check_unchanged(self) -> None:
        if isinstance(self.original, FileBacked):
            self.original.check_unchanged()
