"""Reads protobuf's wire format without copying."""

from __future__ import annotations

from collections.abc import Iterator

from google.protobuf.message import DecodeError

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5


def fields_in(data: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's number, and where it starts, where its value starts and where it ends."""
    while at < end:
        key, body = data[at], at + 1
        if key > 0x7F:
            key, body = read_varint(data, at)
        encoding = key & 7
        if encoding == SIZED:
            size, body = (data[body], body + 1) if data[body] < 0x80 else read_varint(data, body)
            tail = body + size
        elif encoding == VARINT:
            _, tail = read_varint(data, body)
        elif encoding in (FIXED32, FIXED64):
            tail = body + (4 if encoding == FIXED32 else 8)
        else:
            raise DecodeError
        if key < 8:
            raise DecodeError
        if tail > end:
            raise IndexError
        yield key >> 3, at, body, tail
        at = tail


def read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if shift > 63:
            raise DecodeError
    return value | data[at] << shift, at + 1


def text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")
