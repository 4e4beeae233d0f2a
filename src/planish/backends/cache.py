"""Generated code on disk, under $PLANISH_CACHE. The cache is only ever an optimisation."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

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
            handle, partial = tempfile.mkstemp(dir=self._folder, suffix=".partial")
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(key, blob) + blob)
            os.replace(partial, self._folder / key)
            # Keys are uniform, so one write in 256 pays for a look at the whole folder.
            if key.startswith("00"):
                self.trim(_MOST_BYTES)

    def trim(self, most_bytes: int) -> None:
        """Delete the oldest entries until the rest fit."""
        with contextlib.suppress(OSError):
            entries = [(path.stat(), path) for path in self._folder.iterdir()]
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                most_bytes -= status.st_size
                if most_bytes < 0:
                    path.unlink(missing_ok=True)


def _digest(key: str, blob: bytes) -> bytes:
    return hashlib.sha256(key.encode() + blob).digest()
