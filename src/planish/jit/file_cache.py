"""Keeps the Executable of an ONNX file in the cache, so that a later start does not even parse it.

An entry is found by the file's content, and is used only if each weights file is as it was too. It
points into those files for the weights that lie there as they are, and holds the others.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from planish.errors import PlanishError
from planish.executable.executable import Executable
from planish.executable.guards import Guards
from planish.executable.saved import archive, objects
from planish.executable.saved.schema import restore_ports, store_ports
from planish.frontends import custom_operators
from planish.frontends.files import Files
from planish.ir.dtypes import Array
from planish.ir.graph import Graph
from planish.jit.saving import exported, restored
from planish.runtime.device import Device
from planish.system.cache import Cache, key_of
from planish.system.disk import release_pages

_FOLDER = "executables"
_PORTS = ("inputs", "overridable", "outputs")
_MOST_HELD_BYTES = 128 << 20
_HASHED_AT_ONCE = 32 << 20


class OnnxFile:
    """A source that reads its model only if a graph is asked for.

    It holds the files open from the start, so they may be deleted or replaced meanwhile.
    """

    def __init__(
        self, path: Path, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str] | None
    ) -> None:
        self._files, self._shapes, self._outputs = Files(path), {**shapes}, outputs
        self._path, self._model = path, self._files.read(path, "model file")

    @cached_property
    def original(self) -> Any:
        from planish.frontends.onnx.source import OnnxSource

        self.check_unchanged()
        return OnnxSource(self._path, self._shapes, self._outputs, self._files)

    def __getattr__(self, name: str) -> Any:
        """The ports come from the model, unless the cache has given them."""
        if name not in _PORTS:
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(self.original, name))

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Guards]:
        built: tuple[Graph, Guards] = self.original.build(example)
        if example is None:  # That fills in their shapes.
            self.outputs = self.original.outputs
        return built

    def describe(self) -> Any:
        return self.original.describe()

    def check_unchanged(self) -> None:
        self._files.check_unchanged()

    def load_executable(self, device: Device, options: str) -> Executable | None:
        if (key := self._key(device, options)) is None:
            return None
        try:
            entry = archive.Archive(Cache(_FOLDER).path_of(key))
            about = entry["model"]
            contents = [self._model, *map(self._files.external, about["locations"])]
            if about["digests"] != [*map(_digest, contents[1:])]:
                return None
            executable = restored(objects.restore(entry["executable"]), device)
        except PlanishError:
            return None
        if executable is None:
            return None
        constants = {**executable.graph.constants}
        for value, place in zip(constants, about["places"], strict=True):
            if place is not None:
                shape: Any = value.shape
                constants[value] = np.ndarray(
                    shape, value.dtype.numpy, contents[place[0]], place[1]
                )
        vars(self).update({name: restore_ports(about[name]) for name in _PORTS})
        return replace(executable, graph=replace(executable.graph, constants=constants))

    def store_executable(self, executable: Executable, device: Device, options: str) -> None:
        sealed, external = executable.sealed(prepared=False), self._files.locations
        contents = [np.frombuffer(x, np.uint8) for x in (self._model, *external.values())]
        used = sealed.weights.union(*(segment.inputs for segment in sealed.code))
        constants = {value: x for value, x in sealed.graph.constants.items() if value in used}
        places = [_place_of(array, contents) for array in constants.values()]
        held: dict[Any, Any] = {
            value: None if place else array
            for (value, array), place in zip(constants.items(), places, strict=True)
        }
        key = self._key(device, options)
        if key is None or sum(x.nbytes for x in held.values() if x is not None) > _MOST_HELD_BYTES:
            return
        about = {name: store_ports(getattr(self, name)) for name in _PORTS}
        sections = {
            "model": about
            | {"locations": [*external], "digests": [*map(_digest, external.values())]}
            | {"places": places},
            "executable": objects.store(
                exported(replace(sealed, graph=replace(sealed.graph, constants=held)), device)
            ),
        }
        with contextlib.suppress(PlanishError), Cache(_FOLDER).writing(key) as path:
            self.check_unchanged()
            archive.write(path, sections, durable=False)

    def _key(self, device: Device, options: str) -> str | None:
        if custom_operators.registered:  # Nothing tells whether they mean what they meant before.
            return None
        chosen = repr((sorted(self._shapes.items(), key=repr), self._outputs, options))
        return key_of(
            self._digest, chosen, repr(device.target), objects.fingerprint(), _onnx_release()
        )

    @cached_property
    def _digest(self) -> str:
        return _digest(self._model)


def _digest(content: memoryview) -> str:
    """Pages are dropped on the way, or the whole file would count towards the peak of memory."""
    digest = xxhash.xxh3_128()
    for start in range(0, len(content), _HASHED_AT_ONCE):
        digest.update(content[start : start + _HASHED_AT_ONCE])
        release_pages(content)
    return digest.hexdigest()


def _place_of(array: Array, contents: Sequence[Array]) -> tuple[int, int] | None:
    """Return which file an array is a plain view of, and its offset there."""
    for number, content in enumerate(contents if array.flags.c_contiguous and array.size else ()):
        if 0 <= (offset := array.ctypes.data - content.ctypes.data) < content.size:
            return number, offset
    return None


def _onnx_release() -> str:
    """Identify the installed onnx, whose functions define operators, without its slow import."""
    spec = importlib.util.find_spec("onnx")
    status = os.stat(spec.origin) if spec and spec.origin else None
    return f"{spec and spec.origin} {status and status.st_mtime_ns}"
