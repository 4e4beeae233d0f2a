"""Takes a program to another process or machine, which is how one is pickled (private).

It travels as the bytes of its saved file. The first process on a machine to receive them puts them
in the cache, with new code if that machine needs it. Every process there maps that one file, so
they share the weights.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from planish.errors import InputError, ModelError
from planish.executable.cpu.target import host_target
from planish.executable.saved.archive import Archive, checksum_of
from planish.executable.saved.objects import fingerprint
from planish.ir.dtypes import Array
from planish.jit.loader import load
from planish.jit.program import Program
from planish.jit.saving import restore_variants
from planish.runtime.device import SavingDevice
from planish.system.cache import cache_folder, key_of
from planish.system.cores import usable_cores
from planish.system.disk import replacing

_MOST_KEPT = 4
"""How many programs a process keeps loaded, and a machine keeps in its cache."""

_loaded: dict[object, Program] = {}


def pack(program: Program) -> Array:
    """Return an array, as Ray and pickle's protocol 5 pass one on with no copy."""
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "sent.planish"))
        with path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def unpack(packed: Array, device: str | None = None) -> Program:
    """Return the program, on the cores that this process has now."""
    key = checksum_of(packed.data), device, usable_cores()
    program = _loaded.pop(key, None) or _received(packed, device)
    _loaded[key] = program
    for oldest in list(_loaded)[:-_MOST_KEPT]:
        _loaded.pop(oldest, None)
    return program


def _received(packed: Array, device: str | None) -> Program:
    # Machines of different kinds may share a home folder.
    name = key_of(checksum_of(packed.data).hex(), repr(host_target()), fingerprint())
    path = cache_folder() / "programs" / f"{name}.planish"
    try:
        with _locked(path.parent):
            with contextlib.suppress(ModelError):  # It is not there yet, or it is damaged.
                return _shared(path, device)
            _make_room(path.parent)
            return _shared(_written(packed, path), device)
    except OSError:
        with tempfile.TemporaryDirectory() as folder:
            return load(_written(packed, Path(folder, path.name)), device)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:  # Closing is not enough, for a child that was forked meanwhile has the file too.
            fcntl.flock(lock, fcntl.LOCK_UN)


def _make_room(folder: Path) -> None:
    """Whoever has mapped a file goes on using it."""
    by_age = sorted(folder.glob("*.planish"), key=lambda path: path.stat().st_mtime_ns)
    for path in [*by_age[: 1 - _MOST_KEPT], *folder.glob(".*.partial")]:
        path.unlink()


def _written(packed: Array, path: Path) -> Path:
    with replacing(path) as file:
        file.write(packed.data)
    return path


def _shared(path: Path, device: str | None) -> Program:
    """If loading had to compile, save the result, so that nobody else on this machine does."""
    program = load(path, device)
    can_save = isinstance(program._device, SavingDevice) and program._variants
    if can_save and not restore_variants(Archive(path), program._device):
        with contextlib.suppress(InputError):  # The disk is full.
            program.save(path)
            return load(path, device)
    return program
