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
_FOLDERS = ("cpu", "executables", "gpu", "torch", "triton")
_ENTRY = re.compile(r"[0-9a-f]{40}|\.[0-9a-f]+\.partial|[A-Z2-7]{52}")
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
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield self.path_of(key)
        # Keys are uniform, so one write in 256 pays for a look at the whole cache.
        if key.startswith("00"):
            for name in _FOLDERS:
                _trim(self._folder.with_name(name))


def _trim(folder: Path) -> None:
    """Delete the oldest entries until the rest fit."""
    entries = []
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):  # Another process may have taken it away.
            if _ENTRY.fullmatch(path.name):
                parts = [each.stat() for each in (path, *path.glob("*"))]
                size = sum(max(part.st_size, part.st_blocks * 512) for part in parts)
                entries.append((parts[0].st_mtime, size, path))
    budget = _MOST_BYTES
    for _, size, path in sorted(entries, reverse=True):
        budget -= size
        if budget < 0:
            with contextlib.suppress(OSError):
                (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _digest(key: str, blob: bytes) -> bytes:
    return hashlib.sha256(key.encode() + blob).digest()
