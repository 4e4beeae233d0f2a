"""Reads a SavedModel's variables from its checkpoint, and finds the key of each."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import google_crc32c

from planish.errors import ModelError
from planish.frontends.dataflow.model import Use
from planish.frontends.files import Files
from planish.frontends.limits import MOST_NESTING, TOO_DEEP
from planish.frontends.protobuf import text
from planish.frontends.tensorflow.graphs import Body, NodeDef, reachable
from planish.frontends.tensorflow.messages import DamagedError, Message, varint
from planish.frontends.tensorflow.tensors import dtype_named, from_bytes, read_full_shape, type_name
from planish.ir.dtypes import Array

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER = 48
_CHUNK = 1 << 18
_TRAILER = struct.Struct("<BI")
"""After each block of the index: how it is compressed, and its checksum."""


class Checkpoint:
    """A tensor bundle: an index, which is a LevelDB table, and shards of raw data."""

    def __init__(self, folder: Path, files: Files) -> None:
        self._index, self._files = folder / "variables.index", files

    def read(self, key: str) -> Array:
        try:
            return self._read(key)
        except DamagedError as error:
            place = str(self._index.parent)
            raise ModelError(
                f"the variables in {place!r} are truncated or damaged: {error}"
            ) from None

    def _read(self, key: str) -> Array:
        if not self._entries.keys() >= {"", key}:
            raise DamagedError(f"{key!r} is not among them")
        header, entry = Message(self._entries[""]), Message(self._entries[key])
        if header.integer(2):
            raise ModelError("big-endian variables are not supported")
        name = f"variables.data-{entry.integer(3):05}-of-{header.integer(1):05}"
        shard = self._files.read(self._index.with_name(name), "variables file")
        start, size = entry.integer(4), entry.integer(5)
        dtype, shape = dtype_named(type_name(entry.integer(1))), read_full_shape(entry.message(2))
        array = from_bytes(data := shard[start : start + size], dtype, shape)
        if _masked_crc32c(data) != int.from_bytes(entry.packed(6), "little"):
            raise DamagedError(f"{key!r} fails its checksum")
        return array

    @cached_property
    def _entries(self) -> dict[str, memoryview]:
        table = self._files.read(self._index, "index of variables")
        if len(table) < _FOOTER or table[-len(_MAGIC) :] != _MAGIC:
            raise DamagedError("the index does not end as an index does")
        footer = table[-_FOOTER:]
        _, at = varint(footer, varint(footer, 0)[1])
        blocks = [handle for _, handle in _block(table, footer[at:])]
        return {text(key): value for handle in blocks for key, value in _block(table, handle)}


def _block(table: memoryview, handle: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield keys and values. A key is stored as what it adds to a prefix of the one before."""
    start, at = varint(handle, 0)
    end = start + varint(handle, at)[0]
    if not start + 4 <= end <= len(table) - _TRAILER.size:
        raise DamagedError("a block lies outside the index")
    compression, checksum = _TRAILER.unpack_from(table, end)
    if checksum != _masked_crc32c(table[start : end + 1]):
        raise DamagedError("a block of the index fails its checksum")
    if compression:
        raise ModelError("a compressed index of variables is not supported")
    restarts = int.from_bytes(table[end - 4 : end], "little")
    at, key = start, b""
    while at < end - 4 * (restarts + 1):
        shared, at = varint(table, at)
        added, at = varint(table, at)
        size, at = varint(table, at)
        key = key[:shared] + table[at : at + added]
        at += added + size
        yield key, table[at - size : at]


def _masked_crc32c(data: memoryview) -> int:
    crc = 0
    for start in range(0, len(data), _CHUNK):  # The library takes only bytes.
        crc = google_crc32c.extend(crc, bytes(data[start : start + _CHUNK]))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def restored_keys(graph: Body, restorer: str) -> dict[str, str]:
    """Return each variable's key in the checkpoint, by following the node that restores them.

    That works alike for TensorFlow 1 and 2, whose keys have nothing else in common.
    """
    root = graph.use(restorer).label
    steps = reachable([root], lambda name: graph.find(name).sources)
    nodes = [graph.nodes[name] for name in steps]
    return dict(_assignments(graph, nodes, {name: name for name in graph.nodes}, 0))


def _assignments(
    body: Body, nodes: list[NodeDef], variables: Mapping[str, str], depth: int
) -> Iterator[tuple[str, str]]:
    """`variables` says what the names in this body stand for in the main graph."""
    if depth > MOST_NESTING:
        raise ModelError(TOO_DEEP)
    for node in nodes:
        targets = [variables.get(body.use(name).label, "") for name in node.inputs]
        if node.operator in ("Assign", "AssignVariableOp") and len(targets) == 2:
            if key := _key(body, body.origin(node.inputs[1])):
                yield targets[0], key
        elif node.operator in ("StatefulPartitionedCall", "PartitionedCall"):
            inner = body.library.body(str(node.attribute("f")))
            passed = dict(zip(inner.parameters, targets, strict=False))
            yield from _assignments(inner, list(inner.nodes.values()), passed, depth + 1)


def _key(body: Body, value: Use) -> str | None:
    """Return the key of the tensor that a value is, if it is a whole one."""
    node = body.nodes.get(value.label)
    if node is None or node.operator != "RestoreV2":
        return None
    lists = [body.find(body.use(name).label).attribute("value") for name in node.inputs[1:]]
    if len(lists) != 2 or not all(value.output < getattr(each, "size", 0) for each in lists):
        raise DamagedError(f"node {node.name!r} does not say what it restores")
    key, part = (str(each.flat[value.output]) for each in lists)
    return None if part else key
