"""Generated code on disk, under $PLANISH_CACHE. The cache is only ever an optimisation."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from planish.disk import replacing

_MOST_BYTES = 512 << 20
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("PLANISH_CACHE") or platformdirs.user_cache_dir("planish"))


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
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self._folder / key) as file:
                file.write(_digest(key, blob) + blob)
            # Keys are uniform, so one write in 256 pays for a look at the whole folder.
            if key.startswith("00"):
                self.trim(_MOST_BYTES)

    def trim(self, most_bytes: int) -> None:
        """Delete the oldest files, what killed writers left among them, until the rest fit."""
        files = []
        for path in self._folder.iterdir():
            with contextlib.suppress(OSError):  # Another process may have taken it away.
                files.append((path.stat(), path))
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            most_bytes -= max(status.st_size, status.st_blocks * 512)
            if most_bytes < 0:
                with contextlib.suppress(OSError):
                    path.unlink()


def _digest(key: str, blob: bytes) -> bytes:
    return hashlib.sha256(key.encode() + blob).digest()
