"""Keeps the journal of a dataset job, which marks its folder as incomplete and lets it resume.

Its first line is JSON that identifies the model and the options. Each other line, written before a
file is begun, has the name of that file's results and the checksum of its input. Results appear
whole or not at all, so any that exist were made from the input in the last line that names them.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from planish.data.overwriting import files_of_model
from planish.errors import InputError
from planish.system.disk import is_leftover
from planish.system.versions import version_of

_NAME = "_INCOMPLETE"


class Journal:
    def __init__(self, folder: Path, model: str, options: Mapping[str, Any]) -> None:
        """Refuse a folder that holds anything but an unfinished run of the same job."""
        self.folder, self._path = folder, folder / _NAME
        if folder.exists() and not folder.is_dir():
            raise InputError(f"the output {str(folder)!r} must be a folder, but it is a file")
        self._resumes = self._path.exists()
        if folder.exists() and not self._resumes and any(folder.iterdir()):
            raise self._in_use("files")
        checksum = _checksum(dict.fromkeys(filter(Path.is_file, files_of_model(model))))
        self._job = {"model": checksum, "planish release": version_of("planish"), **options}
        self._begun = self._read() if self._resumes else {}

    def _read(self) -> dict[Path, str]:
        entries: list[dict[str, Any]] = []
        for line in self._path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # The disk may have filled in the middle of one.
                entries += [entry] if isinstance(entry := json.loads(line), dict) else []
        job, *files = entries or [{}]
        for key in (key for key, value in self._job.items() if job.get(key, ...) != value):
            raise self._in_use(f"an unfinished job's results, with another {key}")
        return {Path(entry.get("results", "")): entry.get("input", "") for entry in files}

    def _in_use(self, held: str) -> InputError:
        return InputError(
            f"the folder {str(self.folder)!r} holds {held}; delete it or name another"
        )

    @contextlib.contextmanager
    def opened(self, inputs: Mapping[Path, Path]) -> Iterator[set[Path]]:
        """Yield the results that are done. The journal stays if the job stops with some written.

        `inputs` has each input's path, by the name of its results.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        finished = self._keep_current(inputs)
        if not self._resumes:
            self._append(self._job, "x")
        try:
            yield finished
        except BaseException:
            if not self._results():
                self._remove_all()
            raise
        self._path.unlink(missing_ok=True)

    def begin(self, results: Path, source: Path) -> None:
        self._begun[results] = _checksum([source])
        self._append({"results": str(results), "input": self._begun[results]}, "a")

    def _append(self, entry: Mapping[str, Any], mode: str) -> None:
        with open(self._path, mode, encoding="utf-8") as file:
            print(f"\n{json.dumps(entry)}" if mode == "a" else json.dumps(entry), end="", file=file)
            file.flush()
            os.fsync(file.fileno())

    def _keep_current(self, inputs: Mapping[Path, Path]) -> set[Path]:
        """Delete the results of inputs that have changed, and return the others."""
        found = self._results()
        for name in sorted(found - (inputs.keys() & self._begun.keys())):
            raise self._in_use(f"{str(name)!r}, which is not a result of these inputs")
        current = {name for name in found if self._begun[name] == _checksum([inputs[name]])}
        stale = [self.folder / name for name in found - current]
        for path in [*stale, *filter(is_leftover, self.folder.rglob(".*"))]:
            path.unlink()
        return current

    def _results(self) -> set[Path]:
        files = filter(Path.is_file, self.folder.rglob("*"))
        names = {path.relative_to(self.folder) for path in files if path != self._path}
        # A hidden file such as .DS_Store is neither a result nor in the way.
        return {name for name in names if name in self._begun or not name.name.startswith(".")}

    def _remove_all(self) -> None:
        """Leave the folder empty, so that any job may use it."""
        self._path.unlink(missing_ok=True)
        for path in sorted(self.folder.rglob("*"), reverse=True):
            with contextlib.suppress(OSError):
                path.rmdir()


def _checksum(paths: Iterable[Path]) -> str:
    whole = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, xxhash.xxh3_128).digest())
    return whole.hexdigest()
