"""Adds to the kernels' IR builder what host code needs: results, constants and early exits."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from planish.backends.cpu.codegen.llvm import (
    I32,
    I64,
    PTR,
    VOID,
    Block,
    Module,
    Reg,
    Type,
    constant,
)
from planish.export.abi import MESSAGE_BYTES, CallState, Result
from planish.system.targets import System

NULL = Reg("null", PTR)
PAGE = 4096


def word(x: Reg | int) -> Reg:
    return constant(x, I64) if isinstance(x, int) else x


def at(b: Block, words: Reg, number: Reg | int) -> Reg:
    return b.offset(words, number, "i64")


def write(b: Block, words: Reg, first: Reg | int, *items: Reg | int) -> None:
    start = at(b, words, first)
    for number, item in enumerate(items):
        b.store(word(item), at(b, start, number))


def array(b: Block, *items: Reg | int) -> Reg:
    """Return these words on the stack."""
    words = b.allocate(8 * len(items))
    write(b, words, 0, *items)
    return words


def is_null(b: Block, pointer: Reg) -> Reg:
    return b.compare("eq", pointer, NULL)


def is_set(b: Block, x: Reg) -> Reg:
    return b.compare("ne", x, NULL if x.type == PTR else 0)


def clear(b: Block, address: Reg, size: Reg | int) -> None:
    b.call("memset", PTR, address, constant(0, I32), word(size))


def copy(b: Block, to: Reg, source: Reg, size: Reg | int) -> None:
    b.call("memcpy", PTR, to, source, word(size))


def literal(text: str) -> str:
    """Escape text that goes into the format of a message."""
    return text.replace("%", "%%").replace("\0", "\\0")


class Function:
    """One that is being written. `leave` jumps to its end, where `cleanup` runs."""

    def __init__(self, module: HostModule, result: Type, parameters: Sequence[Type]) -> None:
        self.module, self.block = module, Block(module, [])
        self.cleanup = Block(module, self.block.variables)
        self.arguments = [Reg(f"%{module.fresh()}", type_) for type_ in parameters]
        zero = Reg("zeroinitializer", result)
        self.result = None if result == VOID else self.block.variable(zero)
        self.call = NULL
        """The `CallState` that failures are written to."""

    def leave(self, b: Block, result: Reg | int | None = None) -> None:
        if self.result and result is not None:
            self.result.set(b, result)
        b.emit(VOID, "br label %end")

    def fail_if(
        self, outer: Block, condition: Reg, result: Result, message: str, *shown: Reg
    ) -> None:
        """`message` is a format for printf."""
        with outer.when(condition, is_rare=True) as b:
            write(b, self.call, CallState.result, result)
            self.module.print(
                b, at(b, self.call, CallState.message), MESSAGE_BYTES, message, *shown
            )
            self.leave(b)

    def leave_if_failed(self, outer: Block) -> None:
        with outer.when(is_set(outer, outer.word(self.call, CallState.result)), is_rare=True) as b:
            self.leave(b)

    def need(self, b: Block, memory: Reg) -> Reg:
        """Fail if an allocation has."""
        self.fail_if(b, is_null(b, memory), Result.out_of_memory, "out of memory")
        return memory


class HostModule(Module, ABC):
    """Each operating system has a subclass, for all that goes beyond standard C."""

    system: System
    exported: str
    """The linkage of a public function."""

    def __init__(self) -> None:
        super().__init__()
        self._texts: dict[str, Reg] = {}

    @contextmanager
    def define(
        self, name: str, result: Type, *parameters: Type, is_public: bool = False
    ) -> Iterator[Function]:
        yield (function := Function(self, result, parameters))
        end = function.cleanup
        end.emit(VOID, f"ret {function.result.get(end) if function.result else 'void'}")
        linkage = self.exported if is_public else "internal "
        arguments = ", ".join(map(str, function.arguments))
        self._functions += [f"define {linkage}{result} @{name}({arguments}) #0 {{"]
        self._functions += [*function.block.variables, *function.block.lines]
        self._functions += ["br label %end", "end:", *end.lines, "}"]

    def data(self, definition: str, name: str | None = None) -> Reg:
        """Return the address of a global, such as "private constant i64 1"."""
        address = Reg(f"@{name or self.fresh()}", PTR)
        self.declarations[f"{address.name} = {definition}"] = None
        return address

    def text(self, text: str) -> Reg:
        if text not in self._texts:
            content = text.encode(errors="backslashreplace") + b"\0"
            escaped = "".join(f"\\{byte:02x}" for byte in content)
            self._texts[text] = self.data(f'private constant [{len(content)} x i8] c"{escaped}"')
        return self._texts[text]

    def words(self, items: Sequence[int]) -> Reg:
        listed = ", ".join(f"i64 {item}" for item in items)
        return self.data(f"private constant [{len(items)} x i64] [{listed}]")

    def imports(self) -> list[str]:
        """Return the names of the functions that it calls and does not define."""
        return re.findall(r"^declare \S+ @(\w+)\(", "\n".join(self.declarations), re.MULTILINE)

    @abstractmethod
    def print(self, b: Block, buffer: Reg, size: int, form: str, *shown: Reg) -> None:
        """Call snprintf."""

    @abstractmethod
    def pages(self, b: Block, size: Reg) -> Reg:
        """Return memory that starts a page, or null."""

    @abstractmethod
    def free_pages(self, b: Block, pages: Reg) -> None: ...

    @abstractmethod
    def address_of_free(self, b: Block) -> Reg:
        """It stays valid after the library is unloaded."""

    @abstractmethod
    def fill_randomly(self, b: Block, address: Reg) -> Reg:
        """Fill a word. Return whether that failed."""

    @abstractmethod
    def start_thread(self, b: Block, handle: Reg, start: Reg, argument: Reg, semaphore: Reg) -> Reg:
        """Make its semaphore too. Return whether it started. `handle` is a null word's address."""

    @abstractmethod
    def wake(self, b: Block, semaphore: Reg) -> None: ...

    @abstractmethod
    def join_thread(self, b: Block, handle: Reg, semaphore: Reg) -> None:
        """Wait for its end, and destroy its semaphore."""

    @abstractmethod
    def usable_cores(self, top: Block) -> Reg:
        """Count the physical cores that the process may use."""

    @abstractmethod
    def request_amx(self, b: Block) -> Reg:
        """Return whether the process may use AMX's registers."""


def defined(name: str) -> Reg:
    """Return a function of this module, for `Block.call`, which would declare a bare name."""
    return Reg(f"@{name}", PTR)
