"""Keeps whole Executables on disk, so that a later process runs no front end and no pass.

An entry holds no weight of the model: it takes those from the source, and prepares them again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from planish.errors import PlanishError
from planish.executable.executable import Executable
from planish.executable.saved import archive, objects
from planish.executable.signature import Cacheable
from planish.ir.dtypes import Array
from planish.jit.saving import exported, restored
from planish.runtime.device import Device
from planish.runtime.weights import digest_of
from planish.system.cache import Cache, key_of

_FOLDER = "executables"


def key_for(source: object, device: Device, option: str = "") -> str | None:
    own = source.cache_key() if isinstance(source, Cacheable) else None
    return own and key_of(own, option, objects.fingerprint(), repr(device.target))


def load(key: str, weights: Mapping[str, Array], device: Device) -> Executable | None:
    """Return None if the entry is missing or damaged, or was made for other values of a weight."""
    try:
        file = archive.Archive(Cache(_FOLDER).path_of(key))
        executable = restored(objects.restore(file["executable"]), device)
    except PlanishError:
        return None
    if executable is None or file["decided_by"] != _digests(executable, weights):
        return None
    return executable.with_weights(weights)


def store(key: str, executable: Executable, weights: Mapping[str, Array], device: Device) -> None:
    bare = exported(executable.sealed(prepared=False).without_weights(weights.keys()), device)
    sections = {"executable": objects.store(bare), "decided_by": _digests(executable, weights)}
    with contextlib.suppress(PlanishError), Cache(_FOLDER).writing(key) as path:
        archive.write(path, sections)


def _digests(executable: Executable, weights: Mapping[str, Array]) -> list[str]:
    """Of the weights whose values decided the graph's structure."""
    return [
        digest_of(weights[name]).hex() for name in sorted(executable.guards.weights & {*weights})
    ]
