"""Runs the files of a dataset in which each holds the inputs of one whole call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planish.data.feeds.files import read_inputs
from planish.data.values import save_npz
from planish.errors import InputError, PlanishError
from planish.jit.program import Program


@dataclass(frozen=True)
class _Call:
    file: str
    feeds: dict[str, Any]
    count = 1

    def run(self, program: Program) -> dict[str, Any]:
        try:
            return program.run(self.feeds)
        except PlanishError as error:
            raise InputError(f"{self.file!r}: {error}") from None


class CallFile:
    unit, count = "call", 1

    def __init__(self, path: Path, program: Program) -> None:
        self.path, self._name, self._source = path, str(path), program._source

    def parts(self) -> Iterator[_Call]:
        try:
            feeds = read_inputs([self._name], self._source.inputs, self._source.overridable)
        except InputError as error:
            place = f"{self._name!r}: " * (repr(self._name) not in str(error))
            raise InputError(f"{place}{error}") from None
        yield _Call(self._name, feeds)

    def write(self, results: Iterable[dict[str, Any]], path: Path) -> None:
        [outputs] = results
        save_npz(path, outputs)
