"""Runs a dataset's parts, here or elsewhere, and writes their results to a folder."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from planish import progress
from planish.data.datasets.dataset import File, Part
from planish.errors import InputError
from planish.text import counted

Workers = Callable[[Iterable[Part]], Iterator[Any]]
"""They yield each part's result, once and in order."""

_MARK = "_INCOMPLETE"


def check_unused(folder: Path) -> None:
    """Results are never written over, nor mixed with others."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"the output {str(folder)!r} must be a folder, but it is a file")
    if folder.exists() and any(folder.iterdir()):
        held = "an unfinished job's results" if (folder / _MARK).exists() else "files"
        raise InputError(f"the folder {str(folder)!r} holds {held}; delete it or name another")


def run_job(files: Mapping[Path, File], workers: Workers, folder: Path) -> str:
    """Return how much was done, in words."""
    whole = counted(sum(x.count for x in files.values()), next(iter(files.values())).unit)
    begun: deque[tuple[Path, int]] = deque()

    def parts() -> Iterator[Part]:
        for name, file in files.items():
            for part in file.parts():
                begun.append((name, part.count))
                yield part

    def results() -> Iterator[tuple[Path, Any]]:
        done = 0
        progress.report(f"0 of {whole}")
        for result in workers(parts()):
            name, count = begun.popleft()
            progress.report(f"{(done := done + count)} of {whole}")
            yield name, result

    with _marked(folder):
        for name, own in itertools.groupby(results(), key=lambda pair: pair[0]):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            files[name].write((result for _, result in own), folder / name)
    return whole


@contextlib.contextmanager
def _marked(folder: Path) -> Iterator[None]:
    """The mark stays if the job stops with only some of its files written."""
    check_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (mark := folder / _MARK).touch(exist_ok=False)
    try:
        yield
    except BaseException:
        if list(folder.iterdir()) == [mark]:
            mark.unlink()
        raise
    mark.unlink()
