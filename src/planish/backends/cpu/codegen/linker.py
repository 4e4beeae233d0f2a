"""Links ELF objects into one position-independent image.

LLVM's own JIT cannot give all its memory back, and a saved program would need LLVM to start.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from planish.executable.cpu import abi
from planish.executable.cpu.code import Image
from planish.executable.cpu.target import Target

_SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<IIQQQQIIQQ", "<IBBHQQ", "<QIIq"))
_PROGBITS, _SYMTAB, _RELA = 1, 2, 4
_WRITE, _ALLOC = 1, 2

# A stub jumps to the address that follows it. That word also serves as the function's GOT entry.
_X86_STUB = bytes.fromhex("ff2502000000 cccc")  # jmp *2(%rip)
_ARM_STUB = struct.pack("<II", 0x58000050, 0xD61F0200)  # ldr x16, .+8; br x16
_STUB_BYTES = 8

_X86_PC32, _X86_PLT32, _X86_GOT = 2, 4, (9, 41, 42)
_ARM_PREL32, _ARM_PAGE, _ARM_BRANCHES = 261, 275, (282, 283)
_ARM_GOT_PAGE, _ARM_GOT_LOW = 311, 312
_ARM_LOW_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, _ARM_GOT_LOW: 3}
"""ADD_ABS_LO12_NC and the LDST*_ABS_LO12_NC, which count in units of their access."""


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def link(objects: Iterable[bytes], target: Target) -> tuple[Image, dict[bytes, int]]:
    """Return the image, and where each object's function is in it."""
    linker = _Linker(target.triple.startswith("x86_64"))
    offsets = {each: linker.add(each) for each in dict.fromkeys(objects)}
    imports = tuple((name, stub + _STUB_BYTES) for name, stub in linker.stubs.items())
    return Image(target, bytes(linker.content), imports), offsets


class _Linker:
    def __init__(self, is_x86: bool) -> None:
        self.content = bytearray()
        self.stubs: dict[str, int] = {}
        self._is_x86 = is_x86

    def add(self, elf: bytes) -> int:
        [start], [count] = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
        table = elf[start : start + count * _SECTION.size]
        sections = [*map(_Section._make, _SECTION.iter_unpack(table))]

        def content(section: _Section) -> bytes:
            return elf[section.offset : section.offset + section.size]

        placed = {
            number: self._append(content(section), max(section.alignment, abi.CACHE_LINE))
            for number, section in enumerate(sections)
            if section.type == _PROGBITS and section.flags & (_WRITE | _ALLOC) == _ALLOC
        }
        [symtab] = (section for section in sections if section.type == _SYMTAB)
        symbols = [*_symbols(content(symtab), content(sections[symtab.link]))]
        for section in sections:
            if section.type == _RELA and section.info in placed:
                for at, kind, symbol, addend in _RELOCATION.iter_unpack(content(section)):
                    name, home, value = symbols[symbol]
                    address = placed[home] + value if home else self._stub(name)
                    self._relocate(placed[section.info] + at, kind, address + addend, not home)
        return next(placed[home] + at for name, home, at in symbols if name == abi.KERNEL_NAME)

    def _append(self, data: bytes, alignment: int) -> int:
        self.content += bytes(-len(self.content) % alignment) + data
        return len(self.content) - len(data)

    def _stub(self, name: str) -> int:
        if name not in self.stubs:
            self.stubs[name] = self._append(
                (_X86_STUB if self._is_x86 else _ARM_STUB) + bytes(8), 16
            )
        return self.stubs[name]

    def _relocate(self, at: int, kind: int, address: int, is_import: bool) -> None:
        if kind in (*_X86_GOT, _ARM_GOT_PAGE, _ARM_GOT_LOW):
            assert is_import, "only the C library's functions have GOT entries"
            address += _STUB_BYTES
        [word] = struct.unpack_from("<I", self.content, at)
        if kind in (_X86_PC32, _X86_PLT32, *_X86_GOT, _ARM_PREL32):
            word = address - at & 0xFFFFFFFF
        elif kind in _ARM_BRANCHES:
            word |= address - at >> 2 & 0x3FFFFFF
        elif kind in (_ARM_PAGE, _ARM_GOT_PAGE):
            pages = (address >> 12) - (at >> 12)
            word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
        else:
            word |= (address & 0xFFF) >> _ARM_LOW_SHIFTS[kind] << 10
        struct.pack_into("<I", self.content, at, word)


def _symbols(table: bytes, names: bytes) -> Iterator[tuple[str, int, int]]:
    """Yield each one's name, its section or 0 if it is undefined, and its offset there."""
    for name, _, _, section, value, _ in _SYMBOL.iter_unpack(table):
        yield names[name : names.index(0, name)].decode(), section, value
