"""Collects a driver's constant data, which would be slow to compile as LLVM's source."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from planish.backends.cpu.codegen.llvm import Block, Reg
from planish.ir.dtypes import Array


class Tables:
    """Each method adds some data, and returns its address."""

    def __init__(self, address: Reg) -> None:
        self._address, self._content = address, bytearray()

    def bytes(self, b: Block, content: bytes) -> Reg:
        start = len(self._content)
        self._content += content + bytes(-len(content) % 8)
        return b.offset(self._address, start)

    def words(self, b: Block, items: Sequence[int]) -> Reg:
        return self.bytes(b, np.array(items, np.int64).tobytes())

    def text(self, b: Block, choices: Sequence[str], number: Reg) -> Reg:
        encoded = [choice.encode() + b"\0" for choice in choices]
        starts = self.words(b, [*accumulate(map(len, encoded), initial=0)])
        return b.offset(self.bytes(b, b"".join(encoded)), b.word(starts, number))

    def content(self) -> Array:
        return np.frombuffer(self._content, np.int64)
