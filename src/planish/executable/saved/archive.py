"""The container of a saved program: named JSON sections, and the blobs that they point to.

docs/deployment.md gives the layout. Every later release must open what this one writes.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import stat
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO, TypeGuard

import numpy as np
import xxhash

from planish.errors import InputError, ModelError
from planish.executable.saved.schema import dtype_named
from planish.system.disk import is_rewritten, release_pages, replacing

MAGIC = b"\x89PLANISH"
VERSION = 1

_HEAD = struct.Struct("<8sQ")
"""The magic and the version."""
_TAIL = struct.Struct("<QQ")
"""The offset and the length of the table of sections. The checksum follows."""
_CHECKSUM_BYTES = 16
_ALIGNMENT = 64
_READ_BYTES = 256 << 10


def is_archive(model: object) -> TypeGuard[str | os.PathLike[str]]:
    """Whether a file's name allows its native code to run. Its content alone never does."""
    return isinstance(model, str | os.PathLike) and os.fsdecode(model).lower().endswith(".planish")


def write(path: str | os.PathLike[str], sections: Mapping[str, Any], durable: bool = True) -> None:
    """A section is JSON's kinds of data, with arrays and bytes among them."""
    name = _name_of(path)
    try:
        real = os.path.realpath(name)
        if os.path.exists(real) and not os.path.isfile(real):
            raise InputError(f"cannot write {name!r}: it is not a regular file")
        with replacing(real, durable) as file:
            _Writer(file).finish(sections)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {name!r}: {getattr(error, 'strerror', error)}") from None


def checksum_of(content: memoryview) -> bytes:
    """Return what a whole file says that its checksum is."""
    return bytes(content[-_CHECKSUM_BYTES:])


def _name_of(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path, not a {type(path).__name__}")
    return os.fsdecode(path)


class _Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum = file, xxhash.xxh3_128()
        self._offsets: dict[bytes, int] = {}
        self._append(_HEAD.pack(MAGIC, VERSION))

    def finish(self, sections: Mapping[str, Any]) -> None:
        table = {name: self._document(content) for name, content in sections.items()}
        self._append(_TAIL.pack(*self._document(table)))
        self._file.write(self._checksum.digest())

    def _document(self, content: Any) -> tuple[int, int]:
        text = json.dumps(content, default=self._leaf, allow_nan=False, separators=(",", ":"))
        return self._blob(text.encode()), len(text)

    def _leaf(self, x: Any) -> Any:
        if isinstance(x, bytes):
            return {"$bytes": self._blob(x), "length": len(x)}
        if x.dtype.kind in "OUT":
            return {"$strings": x.ravel().tolist(), "shape": x.shape}
        offset = self._blob(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)
        release_pages(x)
        return {"$tensor": offset, "dtype": x.dtype.name, "shape": x.shape}

    def _blob(self, data: bytes | memoryview) -> int:
        """Return its offset. Equal blobs are stored once."""
        digest = xxhash.xxh3_128_digest(data)
        if digest not in self._offsets:
            self._append(bytes(-self._file.tell() % _ALIGNMENT))
            self._offsets[digest] = self._file.tell()
            self._append(data)
        return self._offsets[digest]

    def _append(self, data: bytes | memoryview) -> None:
        self._checksum.update(data)
        self._file.write(data)


class Archive:
    """A file whose every byte has been checked. Its arrays are views of a read-only map."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = _name_of(path)
        try:
            self._path = os.path.realpath(self.name)
            if not stat.S_ISREG(os.stat(self._path).st_mode):
                raise ModelError(f"{self.name!r} is not a regular file")
            with open(self._path, "rb") as file:
                self._status = os.fstat(file.fileno())
                self._check(file)
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ModelError(f"cannot read {self.name!r}: {reason}") from None
        tail = len(self._map) - _CHECKSUM_BYTES - _TAIL.size
        self._table = self._document(*_TAIL.unpack_from(self._map, tail))

    def _check(self, file: Any) -> None:
        """Read through a buffer, as the pages of a map would stay resident."""
        head = file.read(_HEAD.size)
        if not head.startswith(MAGIC):
            raise ModelError(f"{self.name!r} is not a saved planish program, or it is damaged")
        checksum, buffer = xxhash.xxh3_128(head), memoryview(bytearray(_READ_BYTES))
        left = self._status.st_size - len(head) - _CHECKSUM_BYTES
        while left > 0 and (count := file.readinto(buffer[:left])):
            checksum.update(buffer[:count])
            left -= count
        is_whole = file.read() == checksum.digest()
        if len(head) == _HEAD.size and (version := _HEAD.unpack(head)[1]) > VERSION:
            # A later format may keep its checksum elsewhere.
            doubt = "" if is_whole else "is damaged, or "
            raise ModelError(
                f"{self.name!r} {doubt}has format version {version}, and this planish reads up to "
                f"{VERSION}; upgrade planish"
            )
        if not is_whole:
            raise ModelError(f"{self.name!r} is damaged or truncated: its checksum does not match")

    def __contains__(self, section: str) -> bool:
        return section in self._table

    def __getitem__(self, section: str) -> Any:
        return self._document(*self._table[section])

    def check_unchanged(self) -> None:
        if is_rewritten(self._path, self._status):
            raise ModelError(f"{self.name!r} has changed since it was loaded; load it again")

    def _document(self, offset: int, length: int) -> Any:
        return json.loads(self._map[offset : offset + length], object_hook=self._leaf)

    def _leaf(self, x: dict[str, Any]) -> Any:
        if "$tensor" in x:
            dtype, count = dtype_named(x["dtype"]), math.prod(x["shape"])
            return np.frombuffer(self._map, dtype, count, x["$tensor"]).reshape(x["shape"])
        if "$strings" in x:
            return np.array(x["$strings"], object).reshape(x["shape"])
        if "$bytes" in x:
            return self._map[x["$bytes"] : x["$bytes"] + x["length"]]
        return x
