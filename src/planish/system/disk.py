"""Writing files atomically, and living with memory-mapped ones (private)."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of `path` once it is whole."""
    partial = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def is_rewritten(path: str | os.PathLike[str], before: os.stat_result) -> bool:
    """A map shows what is written to its file, but outlives a removal or a replacement."""
    try:
        now = os.stat(path)
    except OSError:
        return False
    written = (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)
    return written and os.path.samestat(now, before)


def release_pages(view: object) -> None:
    """If an array shows a read-only map, let the map's pages go until they are read again."""
    while view is not None and not isinstance(view, mmap.mmap):
        view = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)
    if view is not None and memoryview(view).readonly:
        with contextlib.suppress(OSError):
            view.madvise(mmap.MADV_DONTNEED)
