"""Opens a model's file and its weights files, and detects when they are overwritten."""

from __future__ import annotations

import mmap
import os
import stat
from pathlib import Path

from planish.errors import ModelError
from planish.system.disk import is_rewritten

_LEAST_MAPPED = 4 << 20
"""Smaller files are read, for each map holds a file descriptor and a model may have thousands."""

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class Files:
    """Hands out the contents of files as read-only views, of a memory map if they are large."""

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self.in_memory: dict[str, memoryview] = {}
        """Contents that stand in for weights files, by location."""
        self.locations: dict[str, memoryview] = {}
        """The weights files that have been read, by what the model calls them."""
        self._contents: dict[Path, memoryview] = {}
        self._mapped: dict[Path, os.stat_result] = {}

    @property
    def paths(self) -> list[Path]:
        """The paths of the files that have been read."""
        return list(self._contents)

    def read(self, path: Path, what: str) -> memoryview:
        if path not in self._contents:
            try:
                self._contents[path] = self._open(path, what)
            except (OSError, ValueError) as error:
                reason = getattr(error, "strerror", error)
                raise ModelError(f"cannot read the {what} {str(path)!r}: {reason}") from None
        return self._contents[path]

    def _open(self, path: Path, what: str) -> memoryview:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"the {what} {str(path)!r} is not a regular file")
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size >= _LEAST_MAPPED:
                self._mapped[path.resolve()] = status
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            data = file.read()
        refuse_lfs_pointer(data, f"the {what} {str(path)!r}")
        return memoryview(data)

    def external(self, location: str) -> memoryview:
        """Return a weights file, which must be in the model's folder or below it."""
        if (given := self.in_memory.get(os.path.normpath(location))) is not None:
            return given
        if location in self.locations:
            return self.locations[location]
        if self._model is None:
            raise ModelError(
                f"its data is in the file {location!r}; give the model's path, not its contents"
            )
        path = self._model.parent / location
        if not location or "\0" in location:
            raise ModelError(f"its data is said to be in {location!r}, which is no file name")
        # In the Hugging Face cache the model and its weights are links into one folder of blobs.
        homes = [self._model.parent.resolve(), self._model.resolve().parent]
        target = Path(os.path.realpath(path))
        climbs = os.path.isabs(location) or os.pardir in Path(os.path.normpath(location)).parts
        if climbs or not any(target.is_relative_to(home) for home in homes):
            raise ModelError(f"its data is in {location!r}, outside the model's folder")
        return self.locations.setdefault(location, self.read(target, "weights file"))

    def check_unchanged(self) -> None:
        for path, before in self._mapped.items():
            if is_rewritten(path, before):
                raise ModelError(
                    f"{str(path)!r} has changed since the model was compiled, and has to be "
                    "read again; compile the model anew"
                )


def refuse_lfs_pointer(data: bytes, what: str) -> None:
    if data.startswith(_LFS_POINTER):
        raise ModelError(f"{what} is a Git LFS pointer; fetch the real file with `git lfs pull`")
