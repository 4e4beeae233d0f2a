"""Finds the files of a dataset, and says where the results of each go."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from planish.data.datasets.calls import CallFile
from planish.errors import InputError
from planish.executable.signature import Source
from planish.extras import needing
from planish.jit.program import Program

_PARQUET = (".parquet", ".pq")
_KINDS = (_PARQUET, (".npz",), (".npy",), (".json",))
"""A folder stands for its files of the first kind that it has."""


class Part(Protocol):
    """Work that can be sent to another machine."""

    @property
    def count(self) -> int: ...

    def run(self, program: Program) -> Any: ...


class File(Protocol):
    unit: str
    """What `count` counts."""
    suffix: str
    """That of its results."""
    count: int

    def parts(self) -> Iterator[Part]:
        """Yield at least one."""

    def write(self, results: Iterable[Any], path: Path) -> None:
        """Write its parts' results, all or none."""


def is_dataset(specs: Sequence[str], source: Source) -> bool:
    """Tell a dataset from the inputs of one call."""
    paths = list(map(Path, specs))
    if any(path.suffix.lower() in _PARQUET for path in paths):
        return True
    inside = [each for path in paths if path.is_dir() for each in _walk(path)]
    if any(each.suffix.lower() == ".pb" for each in inside):
        return False
    if arrays := {each.stem for each in inside if each.suffix.lower() == ".npy"}:
        # They are one call's if they are named after its inputs.
        names = {port.name for port in source.inputs + source.overridable}
        return len(source.inputs) == 1 and len(arrays - names) > 1
    return any(each.suffix.lower() in suffixes for each in inside for suffixes in _KINDS)


def open_files(specs: Sequence[str], program: Program, batch_size: int) -> dict[Path, File]:
    """Return each file by the name of its results, which is its own within its folder."""
    files: dict[Path, File] = {}
    for path, name in (pair for spec in specs for pair in _named(Path(spec))):
        file = _open(path, program, batch_size)
        if (name := name.with_suffix(file.suffix)) in files:
            raise InputError(f"the results of two inputs would both be called {str(name)!r}")
        files[name] = file
    if len({file.unit for file in files.values()}) > 1:
        raise InputError("the inputs mix Parquet files with others")
    return files


def _named(path: Path) -> list[tuple[Path, Path]]:
    if not path.is_dir():
        path.stat()
        return [(path, Path(path.name))]
    inside = list(_walk(path))
    for suffixes in _KINDS:
        if found := [each for each in inside if each.suffix.lower() in suffixes]:
            return [(each, each.relative_to(path)) for each in found]
    raise InputError(f"the folder {str(path)!r} has no .parquet, .npz, .npy or .json files")


def _walk(folder: Path) -> Iterator[Path]:
    """Leave out hidden files, and the `_temporary` folders and the like of other tools."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or (entry.name.startswith("_") and entry.is_dir()):
            continue
        yield from _walk(Path(entry.path)) if entry.is_dir() else [Path(entry.path)]


def _open(path: Path, program: Program, batch_size: int) -> File:
    if path.suffix.lower() not in _PARQUET:
        return CallFile(path, program)
    with needing("parquet", f"reading {str(path)!r}"):
        from planish.data.datasets.parquet import ParquetFile
    return ParquetFile(path, program, batch_size)
