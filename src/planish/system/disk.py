"""Atomic writes, and helpers for memory-mapped files."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import signal
import stat
import threading
from collections.abc import Iterator
from typing import BinaryIO

_OPEN_FILES = "/proc/self/fd"
_FATAL_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that appears at `path` once it is whole, or not at all.

    It keeps the owner and permissions of the file that it replaces. Links are followed, and a pipe
    or a device is written to directly. `durable` waits for the disk, so that not even a power cut
    leaves half a file; a checksummed cache can do without that.
    """
    is_stream = os.path.exists(path) and not os.path.isfile(path)
    try:
        with open(path, "wb") if is_stream else _atomic(os.path.realpath(path), durable) as file:
            yield file
    except OSError as error:
        if error.strerror and error.filename is None:  # Such as a full disk.
            error.filename = os.fspath(path)
        raise


@contextlib.contextmanager
def _atomic(path: str, durable: bool) -> Iterator[BinaryIO]:
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, f".{os.urandom(8).hex()}.partial")
    # A replacement is private until it has the old file's permissions.
    mode = 0o600 if os.path.exists(path) else 0o666
    with contextlib.ExitStack() as cleanup:
        if (unnamed := _open_unnamed(folder, mode)) is None:
            cleanup.enter_context(_removing(temporary))

        def opener(name: str, flags: int) -> int:
            return os.open(name, flags, mode) if unnamed is None else unnamed

        with open(temporary, "xb", opener=opener) as file:
            yield file
            file.flush()
            _copy_permissions(path, file.fileno())
            if durable:
                os.fsync(file.fileno())
            if unnamed is not None:
                with contextlib.suppress(FileExistsError):
                    return _link(unnamed, path)
                cleanup.enter_context(_removing(temporary))
                _link(unnamed, temporary)
        os.replace(temporary, path)  # Windows cannot rename an open file.


def is_leftover(path: str | os.PathLike[str]) -> bool:
    """Whether `replacing` made this name. A killed writer leaves one if its file had a name."""
    return re.fullmatch(r"\.[0-9a-f]{16}\.partial", os.path.basename(path)) is not None


def _open_unnamed(folder: str, mode: int) -> int | None:
    """Open a file that vanishes even on SIGKILL. Only Linux has those, and not on NFS."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


def _link(descriptor: int, path: str) -> None:
    # Python follows the link in /proc only if it is given a dir_fd, which an absolute path ignores.
    os.link(f"{_OPEN_FILES}/{descriptor}", path, src_dir_fd=descriptor)


@contextlib.contextmanager
def _removing(path: str) -> Iterator[None]:
    """Remove a file on the way out, and before a signal ends the process."""
    with _deferred_signals():
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)


@contextlib.contextmanager
def _deferred_signals() -> Iterator[None]:
    """Make a signal that would end the process at once unwind the block first."""
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    can_handle = threading.current_thread() is threading.main_thread()
    taken = [n for n in _FATAL_SIGNALS if can_handle and signal.getsignal(n) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _copy_permissions(path: str, descriptor: int) -> None:
    if not hasattr(os, "fchown") or not os.path.exists(path):
        return
    old = os.stat(path)
    for owner in ((-1, old.st_gid), (old.st_uid, -1)):  # Only root may give a file away.
        with contextlib.suppress(OSError):
            os.fchown(descriptor, *owner)
    with contextlib.suppress(OSError, AttributeError):  # Linux keeps an ACL in this attribute.
        acl = "system.posix_acl_access"
        os.setxattr(descriptor, acl, os.getxattr(path, acl))
    # Another group must not get what the old one had.
    withheld = stat.S_IRWXG if os.fstat(descriptor).st_gid != old.st_gid else 0
    with contextlib.suppress(OSError):  # FAT has no permissions.
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode) & ~withheld)


def first_bytes(path: str | os.PathLike[str]) -> bytes:
    """Return enough of a regular file to tell its format, or nothing if it cannot be read."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):  # Reading a pipe would use it up.
            with open(path, "rb", buffering=0) as file:
                return file.read(512)
    return b""


def is_rewritten(path: str | os.PathLike[str], before: os.stat_result) -> bool:
    """Whether the file was written in place. Removing or replacing it does not change a map."""
    try:
        now = os.stat(path)
    except OSError:
        return False
    written = (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)
    return written and os.path.samestat(now, before)


def release_pages(view: object) -> None:
    """If an array views a read-only map, drop the map's pages until they are read again."""
    while view is not None and not isinstance(view, mmap.mmap):
        view = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)
    if view is not None and memoryview(view).readonly and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):
            view.madvise(mmap.MADV_DONTNEED)
