"""Parses protocol buffers without a schema and without copying. The caller knows the fields."""

from __future__ import annotations

from google.protobuf.message import DecodeError

from planish.errors import ModelError
from planish.frontends.protobuf import SIZED, fields_in, read_varint, text


class DamagedError(ModelError):
    """Bytes that are not what their format says. Whoever knows the file adds its name."""


class Message:
    def __init__(self, data: memoryview) -> None:
        self._fields: dict[int, list[tuple[bool, memoryview]]] = {}
        try:
            for number, head, body, tail in fields_in(data, 0, len(data)):
                is_sized = data[head] & 7 == SIZED
                self._fields.setdefault(number, []).append((is_sized, data[body:tail]))
        except (DecodeError, IndexError):
            raise DamagedError("a field is cut short or is not valid") from None

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def chunks(self, number: int) -> list[memoryview]:
        fields = self._fields.get(number, ())
        if not all(is_sized for is_sized, _ in fields):
            raise DamagedError(f"field {number} holds a number, and should not")
        return [data for _, data in fields]

    def packed(self, number: int) -> memoryview:
        """Return the bytes of all a field's values, whether or not they were written as one."""
        parts = [data for _, data in self._fields.get(number, ())]
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def ints(self, number: int) -> list[int]:
        data, at, values = self.packed(number), 0, []
        while at < len(data):
            value, at = varint(data, at)
            values.append((value + (1 << 63)) % (1 << 64) - (1 << 63))
        return values

    def integer(self, number: int) -> int:
        return [0, *self.ints(number)][-1]

    def strings(self, number: int) -> list[str]:
        return [text(bytes(chunk)) for chunk in self.chunks(number)]

    def string(self, number: int) -> str:
        return ["", *self.strings(number)][-1]

    def messages(self, number: int) -> list[Message]:
        return [*map(Message, self.chunks(number))]

    def message(self, number: int) -> Message:
        return Message(self.packed(number))

    def entries(self, number: int) -> dict[str, memoryview]:
        """Return a map whose keys are strings."""
        return {entry.string(1): entry.packed(2) for entry in self.messages(number)}


def varint(data: memoryview, at: int) -> tuple[int, int]:
    """Return a number, and where it ends."""
    try:
        return read_varint(data, at)
    except (DecodeError, IndexError):
        raise DamagedError("a number is cut short or is too long") from None
