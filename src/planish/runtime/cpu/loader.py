"""Maps an image into this process as executable memory, for as long as anything refers to it."""

from __future__ import annotations

import ctypes
import weakref
from functools import cache
from typing import Any

from planish.errors import DeviceError
from planish.executable.cpu.code import Image
from planish.system.host import host


class ForeignCodeError(DeviceError):
    """The code is for a processor with instructions that this one lacks."""


class LoadedImage:
    def __init__(self, image: Image) -> None:
        if not image.target.runs_here:
            raise ForeignCodeError(f"this machine cannot run code for {image.target}")
        content = bytearray(image.content)
        for name, offset in image.imports:
            content[offset : offset + 8] = host.address_of_function(name).to_bytes(8, "little")
        self.address = host.map_code(bytes(content))
        # At exit a daemon thread may still be inside it.
        weakref.finalize(self, host.unmap_code, self.address, len(content)).atexit = False

    def function(self, offset: int, arguments: int, *, releases_gil: bool = False) -> Any:
        """Return a function of so many addresses or integers, which keeps the image loaded."""
        function = _prototype(arguments, releases_gil)(self.address + offset)
        function.image = self
        return function


@cache
def _prototype(arguments: int, releases_gil: bool) -> Any:
    kind = ctypes.CFUNCTYPE if releases_gil else ctypes.PYFUNCTYPE
    return kind(None, *[ctypes.c_void_p] * arguments)


_loaded: weakref.WeakValueDictionary[Image, LoadedImage] = weakref.WeakValueDictionary()


def load(image: Image) -> LoadedImage:
    """Segments, and programs, with equal images share one copy."""
    return _loaded.get(image) or _loaded.setdefault(image, LoadedImage(image))
