"""Keeps whole Executables on disk, so that a later process runs no front end and no pass.

An entry holds no weight of the model: it takes those from the source, and prepares them again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from planish.errors import PlanishError
from planish.executable.executable import Executable
from planish.executable.saved import archive, objects
from planish.executable.signature import Cacheable
from planish.ir.dtypes import Array
from planish.jit.file_cache import OnnxFile
from planish.jit.quantizing import QuantizedSource
from planish.jit.saving import exported, restored
from planish.numerics.precision import Precision
from planish.runtime.device import Device
from planish.runtime.weights import digest_of
from planish.system.cache import Cache, key_of

_FOLDER = "executables"


def executable_of(
    source: Any, device: Device, precision: Precision | None, build: Callable[[], Executable]
) -> Executable:
    """Return the source's first Executable, from the cache if it is there."""
    is_quantized = isinstance(source, QuantizedSource)
    inner: Any = source.original if is_quantized else source
    options = f"{precision} {is_quantized and source.scheme}"
    if isinstance(inner, OnnxFile):
        if not (executable := inner.load_executable(device, options)):
            inner.store_executable(executable := build(), device, options)
        return executable
    # With a 16-bit precision, the weights' values decide which of them are narrowed.
    is_cached = isinstance(inner, Cacheable) and (precision is None or precision.is_tf32)
    if not (is_cached and (own := inner.cache_key())):
        return build()
    key = key_of(own, options, objects.fingerprint(), repr(device.target))
    if not (executable := _load(key, inner.weights, device)):
        _store(key, executable := build(), inner.weights, device)
    return executable


def _load(key: str, weights: Mapping[str, Array], device: Device) -> Executable | None:
    """Return None if the entry is missing or damaged, or was made for other values of a weight."""
    try:
        file = archive.Archive(Cache(_FOLDER).path_of(key))
        executable = restored(objects.restore(file["executable"]), device)
    except PlanishError:
        return None
    if executable is None or file["decided_by"] != _digests(executable, weights):
        return None
    return executable.with_weights(weights)


def _store(key: str, executable: Executable, weights: Mapping[str, Array], device: Device) -> None:
    bare = exported(executable.sealed(prepared=False).without_weights(weights.keys()), device)
    sections = {"executable": objects.store(bare), "decided_by": _digests(executable, weights)}
    with contextlib.suppress(PlanishError), Cache(_FOLDER).writing(key) as path:
        archive.write(path, sections, durable=False)


def _digests(executable: Executable, weights: Mapping[str, Array]) -> list[str]:
    """Return digests of the weights whose values decided the graph's structure."""
    return [
        digest_of(weights[name]).hex() for name in sorted(executable.guards.weights & {*weights})
    ]
