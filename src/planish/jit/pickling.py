"""Pickles a program, to take it to another process or machine.

It travels as the bytes of its saved file. The first process on a machine to receive them puts them
in the cache, with new code if that machine needs it. Every process there maps that one file, so
they share the weights.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from planish.errors import InputError, ModelError
from planish.executable.cpu.target import host_target
from planish.executable.saved.archive import checksum_of
from planish.executable.saved.objects import fingerprint
from planish.ir.dtypes import Array
from planish.jit.saving import restore
from planish.system.cache import cache_folder, key_of
from planish.system.cores import usable_cores
from planish.system.disk import replacing
from planish.system.host import host

_MOST_KEPT = 4
"""How many programs a process keeps loaded, and a machine keeps in its cache."""

_loaded: dict[object, Any] = {}

P = TypeVar("P", bound=Any)


def pack(save: Callable[[Path], None]) -> Array:
    """Return a saved file as an array, which Ray and pickle's protocol 5 pass on with no copy."""
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, "sent.planish"))
        with path.open("rb") as file:
            return np.frombuffer(host.map_doomed(file), np.uint8)


def unpack(kind: Callable[..., P], packed: Array, device: str | None = None) -> P:
    """Return a program of the class `kind`, on the cores that this process has now."""
    key = checksum_of(packed.data), device, usable_cores()
    program: P = _loaded.pop(key, None) or _received(kind, packed, device)
    _loaded[key] = program
    for oldest in list(_loaded)[:-_MOST_KEPT]:
        _loaded.pop(oldest, None)
    return program


def _received(kind: Callable[..., P], packed: Array, device: str | None) -> P:
    # Machines of different kinds may share a home folder.
    name = key_of(checksum_of(packed.data).hex(), repr(host_target()), fingerprint())
    path = cache_folder() / "programs" / f"{name}.planish"
    try:
        with _locked(path.parent):
            with contextlib.suppress(ModelError):  # It is not there yet, or it is damaged.
                return _shared(kind, path, device)
            _evict(path.parent)
            return _shared(kind, _written(packed, path), device)
    except OSError:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return kind(*restore(_written(packed, Path(folder, path.name)), device, mmap=True))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder / "lock", "a") as lock, host.locked(lock):
        yield


def _evict(folder: Path) -> None:
    """Whoever has mapped a file goes on using it."""
    by_age = sorted(folder.glob("*.planish"), key=lambda path: path.stat().st_mtime_ns)
    for path in [*by_age[: 1 - _MOST_KEPT], *folder.glob(".*.partial")]:
        with contextlib.suppress(PermissionError):  # Windows keeps a file that is mapped.
            path.unlink()


def _written(packed: Array, path: Path) -> Path:
    with replacing(path) as file:
        file.write(packed.data)
    return path


def _shared(kind: Callable[..., P], path: Path, device: str | None) -> P:
    """If loading had to compile, save the result, so that nobody else on this machine does."""
    restored = restore(path, device, mmap=True)
    program: P = kind(*restored)
    if program._variants and not restored.variants:
        with contextlib.suppress(InputError):  # The disk is full.
            program.save(path)
            program = kind(*restore(path, device, mmap=True))
    return program
