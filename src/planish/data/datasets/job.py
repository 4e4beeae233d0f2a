"""Runs a dataset's parts, here or elsewhere, and writes their results to a folder."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from planish import progress
from planish.data.datasets.dataset import Dataset, DatasetPart, File
from planish.data.datasets.journal import Journal

Workers = Callable[[Iterable[DatasetPart]], Iterator[Any]]
"""They yield each part's result, once and in order."""


def run_job(dataset: Dataset, workers: Workers, journal: Journal) -> int:
    """Return how many files an earlier run of the job had finished."""
    files, size = dataset.files, dataset.size
    counts: deque[int] = deque()
    done = 0

    def parts(names: list[Path]) -> Iterator[DatasetPart]:
        for name in names:
            journal.begin(name, files[name].path)
            for part in files[name].parts():
                counts.append(part.count)
                yield part

    def results_of(file: File, results: Iterator[Any]) -> Iterator[Any]:
        """Stop at the file's last part, so that a fault in the next file does not lose this one."""
        nonlocal done
        end = done + file.count
        for result in results:
            progress.report(f"{(done := done + counts.popleft())} of {size}")
            yield result
            if done >= end:
                break

    with journal.opened({name: file.path for name, file in files.items()}) as finished:
        done = sum(files[name].count for name in finished)
        progress.report(f"{done} of {size}")
        results = workers(parts(left := [name for name in files if name not in finished]))
        for name in left:
            (path := journal.folder / name).parent.mkdir(parents=True, exist_ok=True)
            files[name].write(results_of(files[name], results), path)
    return len(finished)
