"""Generated code on disk, under $PLANISH_CACHE. The cache is only ever an optimisation."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from planish.system.disk import replacing

_MOST_BYTES = 512 << 20
"""For each folder."""
_LARGE_ENTRY = 1 << 20
_FOLDERS = {
    "executables": "whole programs",
    "cpu": "CPU kernels",
    "gpu": "GPU kernels and autotuning",
    "triton": "Triton's files",
    "programs": "programs sent by pickle",
}
_ENTRY = re.compile(r"[0-9a-f]{40}(\.planish)?|\.[0-9a-f]+\.partial|[A-Z2-7]{52}")
"""Ours, one whose writer was killed, or a folder of Triton's. Nothing else is ever deleted."""
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    """A user with no home gets a folder that cannot be made."""
    if chosen := os.environ.get("PLANISH_CACHE"):
        return Path(chosen)
    with contextlib.suppress(RuntimeError):
        if (usual := platformdirs.user_cache_path("planish")).is_absolute():
            return usual
    return Path(os.devnull)


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


class Cache:
    """Checksummed blobs by key. Entries appear atomically, so processes can share a folder."""

    def __init__(self, name: str) -> None:
        self._folder = cache_folder() / name

    def get(self, key: str) -> bytes | None:
        """Return None for an entry that is missing or damaged."""
        try:
            entry = (self._folder / key).read_bytes()
        except OSError:
            return None
        digest, blob = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        return blob if digest == _digest(key, blob) else None

    def put(self, key: str, blob: bytes) -> None:
        with (
            contextlib.suppress(OSError),
            self.writing(key) as path,
            replacing(path, durable=False) as file,
        ):
            file.write(_digest(key, blob) + blob)

    def path_of(self, key: str) -> Path:
        return self._folder / key

    @contextlib.contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        """Yield where an entry goes, for a caller that checksums it and writes it atomically."""
        with contextlib.suppress(OSError):
            for folder in (self._folder.parent, self._folder):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield (path := self.path_of(key))
        with contextlib.suppress(OSError):
            path.chmod(0o600)
            # Keys are uniform, so one small write in 256 pays for a look at the whole cache.
            if key.startswith("00") or path.stat().st_size > _LARGE_ENTRY:
                trim(_MOST_BYTES, spared="programs")


def contents() -> dict[str, list[int]]:
    """Return the size of every entry, by what kind it is."""
    return {what: [size for _, size, _ in _entries(name)] for name, what in _FOLDERS.items()}


def trim(most_bytes: int, spared: str = "") -> None:
    """Delete the oldest entries of each folder until the rest fit."""
    for name in _FOLDERS.keys() - {spared}:
        budget = most_bytes
        for _, size, path in sorted(_entries(name), reverse=True):
            budget -= size or 1
            if budget < 0:
                with contextlib.suppress(OSError):
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _entries(folder: str) -> Iterator[tuple[float, int, Path]]:
    """Yield each one's age, size and path."""
    for path in (cache_folder() / folder).glob("*"):
        with contextlib.suppress(OSError):  # Another process may have taken it away.
            if _ENTRY.fullmatch(path.name):
                parts = [each.stat() for each in (path, *path.glob("*"))]
                size = sum(max(x.st_size, getattr(x, "st_blocks", 0) * 512) for x in parts)
                yield parts[0].st_mtime, size, path


def _digest(key: str, blob: bytes) -> bytes:
    return hashlib.sha256(key.encode() + blob).digest()
