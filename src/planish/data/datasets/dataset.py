"""Finds the files of a dataset, and names the file for the results of each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from planish.data.datasets.calls import CallFile
from planish.data.feeds.files import SUFFIXES, kind_of
from planish.errors import InputError
from planish.executable.signature import Source
from planish.extras import needing
from planish.jit.program import Program
from planish.text import counted

_KINDS = ("parquet", "npz", "npy", "json")
"""A folder stands for its files of the first of these kinds that it has."""
_PARQUET_SUMMARIES = ("_metadata", "_common_metadata")


class DatasetPart(Protocol):
    """Work that can be sent to another machine."""

    @property
    def count(self) -> int: ...

    def run(self, program: Program) -> Any: ...


class File(Protocol):
    unit: str
    """What `count` counts."""
    count: int
    path: Path

    def parts(self) -> Iterator[DatasetPart]:
        """Yield at least one."""

    def write(self, results: Iterable[Any], path: Path) -> None:
        """Write its parts' results, all or none."""


@dataclass(frozen=True)
class Dataset:
    files: dict[Path, File]
    """By the name of their results, which is their own within their folder."""
    skipped: list[Path]
    """What else its folders hold, but for other tools' bookkeeping."""

    @property
    def size(self) -> str:
        files = self.files.values()
        return counted(sum(file.count for file in files), next(iter(files)).unit)


def is_dataset(specs: Sequence[str], source: Source) -> bool:
    """Tell a dataset from the inputs of one call."""
    paths = list(map(Path, specs))
    inside = {each: kind_of(each) for path in filter(Path.is_dir, paths) for each in _data_in(path)}
    kinds = set(inside.values())
    if "parquet" in {*kinds, *map(kind_of, paths)}:
        return True
    arrays = [each for each, kind in inside.items() if kind == "npy"]
    names = {port.name for port in source.inputs + source.overridable}
    others = [each for each in arrays if each.stem not in names or each.parent not in paths]
    if arrays and not others:
        return False
    if any(each.name.lower().startswith("input_") for each in inside if inside[each] == "pb"):
        return False
    if arrays and "npz" not in kinds:
        return len(source.inputs) == 1 and len(arrays) > 1
    return not kinds.isdisjoint(_KINDS)


def open_dataset(specs: Sequence[str], program: Program, batch_size: int, output: Path) -> Dataset:
    """The folder `output` is no part of it, even if it lies inside."""
    paths: dict[Path, Path] = {}
    skipped: list[Path] = []
    for root in map(Path, specs):
        root.stat()
        found, left = _choose(root, output) if root.is_dir() else ([root], [])
        skipped += left
        for path in found:
            name = _results_name(path, root)
            if name in paths:
                raise InputError(
                    f"the results of {str(paths[name])!r} and {str(path)!r} would both be called "
                    f"{str(name)!r}"
                )
            paths[name] = path
    return Dataset(
        dict(zip(paths, _open([*paths.values()], program, batch_size), strict=True)), skipped
    )


def _results_name(path: Path, root: Path) -> Path:
    name = path.relative_to(root) if root.is_dir() else Path(path.name)
    stem = name.stem if name.suffix.lower() in SUFFIXES else name.name
    return name.with_name(stem + (".parquet" if kind_of(path) == "parquet" else ".npz"))


def _choose(folder: Path, output: Path) -> tuple[list[Path], list[Path]]:
    """Return the files to run, and the ones to report as skipped."""
    inside = {path: kind_of(path) for path in _walk(folder, output.resolve())}
    for wanted in _KINDS:
        if found := {x: None for x, kind in inside.items() if kind == wanted and not _is_hidden(x)}:
            left = (x for x in inside if x not in found and not _is_bookkeeping(x, inside[x]))
            return list(found), list(left)
    raise InputError(f"the folder {str(folder)!r} has no Parquet, .npz, .npy or .json files")


def _data_in(folder: Path) -> Iterator[Path]:
    return (path for path in _walk(folder) if not _is_hidden(path))


def _walk(folder: Path, output: Path | None = None) -> Iterator[Path]:
    """Yield the files, and the hidden folders without what is in them."""
    for path in sorted(folder.iterdir()):
        if not path.is_dir() or _is_hidden(path):
            yield path
        elif path.resolve() != output:
            yield from _walk(path, output)


def _is_hidden(path: Path) -> bool:
    """Spark and Dask keep unfinished work and summaries under names like `_temporary`."""
    is_private = path.name.startswith("_") and (path.name in _PARQUET_SUMMARIES or path.is_dir())
    return is_private or path.name.startswith(".")


def _is_bookkeeping(path: Path, kind: str | None) -> bool:
    """Tell whether a file is no data: `_SUCCESS`, `.DS_Store`, or macOS's `._NAME`."""
    if path.name in _PARQUET_SUMMARIES or path.name.startswith("._"):
        return True
    return path.name.startswith((".", "_")) and kind is None and not path.is_dir()


def _open(paths: Sequence[Path], program: Program, batch_size: int) -> Sequence[File]:
    are_tables = {kind_of(path) == "parquet" for path in paths}
    if len(are_tables) > 1:
        raise InputError("the inputs mix Parquet files with others")
    if not any(are_tables):
        return [CallFile(path, program) for path in paths]
    with needing("parquet", f"reading {str(paths[0])!r}"):
        from planish.data.datasets.parquet import open_tables
    return open_tables(paths, program, batch_size)
