"""Points Triton's own cache at a folder of planish's for a while.

It does without PyTorch, which a compiler's worker process would take seconds to import.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from functools import cache

import triton

from planish.system.cache import cache_folder

_redirecting = threading.Lock()


@contextlib.contextmanager
def our_cache() -> Iterator[None]:
    """Have Triton keep the C modules that it builds with planish's cache."""
    folder = cache_folder() / "triton"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with triton_cache(str(folder) if os.access(folder, os.W_OK) else _temporary_folder().name):
        yield


@contextlib.contextmanager
def triton_cache(folder: str) -> Iterator[None]:
    with _redirecting, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        yield


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="planish-")
