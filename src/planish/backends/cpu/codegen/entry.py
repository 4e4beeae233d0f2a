"""Generates the functions that work out, from a call's sizes, its guards, shapes and launches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from planish.backends.cpu.codegen.integers import Int, Runtime, most, reg_of, where
from planish.backends.cpu.codegen.llvm import I64, PTR, Block, Module, Reg, Type, constant
from planish.backends.cpu.codegen.scope import Frame, Scope
from planish.backends.cpu.codegen.work import Work
from planish.executable.cpu import abi
from planish.executable.cpu.abi import Status
from planish.executable.cpu.code import EntryValue, Word
from planish.ir import dims, expr
from planish.ir.dims import Dim, Symbol
from planish.ir.expr import Expr

_TOO_LARGE = 1 << 62
_DOUBLE = Type("double")


class SizeScope(Scope):
    """Size arithmetic that saturates where a kernel's wraps, so no huge tensor passes for small."""

    def _sum(self, dim: dims.Sum) -> Reg:
        b, exact, rough = self.block, constant(0, I64), constant(0, _DOUBLE)
        for atoms, scale in dim.terms:
            whole, near = constant(scale % (1 << 64), I64), constant(scale, _DOUBLE)
            for atom in atoms:
                whole = b.mul(whole, self[atom])
                near = b.mul(near, b.convert("sitofp", self[atom], "double"))
            exact, rough = b.add(exact, whole), b.add(rough, near)
        fits = b.compare("olt", b.intrinsic("fabs", rough), 1.5 * _TOO_LARGE)
        return b.select(fits, exact, b.call("llvm.fptosi.sat.i64.f64", I64, rough))


class EntryFunction:
    """`void entry(frame, values)`, while it is being written. It computes each value once."""

    def __init__(self, block: Block, frame: Reg, values: Reg, symbols: Sequence[Symbol]) -> None:
        self._block, self._values = block, values
        self._sizes = SizeScope(Frame(frame, frame, 2), block)
        for number, symbol in enumerate(symbols, 1):
            self._sizes.bind(symbol, block.word(frame, number))
        self._threads = Runtime(block, block.word(frame, 0))
        self._words: dict[Reg, EntryValue] = {}
        self._partitions: dict[Work, tuple[Word, ...]] = {}
        self._largest: Int = 0
        self.value_count = 1

    def append(self, x: Int) -> EntryValue:
        """Write the next value."""
        self._block.store(reg_of(x), self._block.offset(self._values, self.value_count, "i64"))
        self.value_count += 1
        return EntryValue(self.value_count - 1)

    def size(self, dim: Dim) -> Int:
        if isinstance(dim, int):
            return min(dim, _TOO_LARGE)
        return Runtime(self._block, self._sizes[dim])

    def largest(self, sizes: Iterable[Dim]) -> Int:
        """A negative size counts as too large."""
        found: Int = 0
        for size in map(self.size, dict.fromkeys(sizes)):
            found = most(found, where(size < 0, _TOO_LARGE, size))
        return found

    def limited(self, x: Int) -> Int:
        """Have the call fail if this is too large to address."""
        self._largest = most(self._largest, x)
        return x

    def word(self, dim: Dim) -> Word:
        return self._word(self.size(dim))

    def partition(self, work: Work) -> tuple[Word, ...]:
        """Return a launch's units, its tasks, and then its settings."""
        if work not in self._partitions:
            units, tasks, settings = work.partition(self.size, self._threads)
            self._partitions[work] = tuple(map(self._word, (self.limited(units), tasks, *settings)))
        return self._partitions[work]

    def _word(self, x: Int) -> Word:
        if isinstance(x, int):
            return int(x)
        if x.reg not in self._words:
            self._words[x.reg] = self.append(x)
        return self._words[x.reg]


@contextmanager
def entry_function(module: Module, symbols: Sequence[Symbol]) -> Iterator[EntryFunction]:
    with module.function(abi.KERNEL_NAME, PTR, PTR) as (b, (frame, values)):
        yield (entry := EntryFunction(b, frame, values, symbols))
        b.store(reg_of(where(entry._largest >= _TOO_LARGE, Status.too_large, Status.ok)), values)


def guard_source(
    declared: Sequence[Dim], guards: Sequence[Expr], requirements: Sequence[Expr]
) -> tuple[str, tuple[Symbol, ...]]:
    """Return `void guard(dimensions, values)`, and the symbols that it writes after the status."""
    module = Module()
    symbols = tuple(dict.fromkeys(dim for dim in declared if isinstance(dim, Symbol)))
    with module.function(abi.KERNEL_NAME, PTR, PTR) as (b, (dimensions, values)):
        sizes = SizeScope(Frame(dimensions, values, 2), b)
        for number, symbol in enumerate(symbols, 1):
            sizes.bind(symbol, b.word(dimensions, declared.index(symbol)))
            b.store(sizes[symbol], b.offset(values, number, "i64"))
        holds = sizes[expr.all_of(guards)]
        for number, dim in enumerate(declared):
            holds = b.binary("and", holds, b.compare("eq", b.word(dimensions, number), sizes[dim]))
        is_valid = sizes[expr.all_of(requirements)]
        status = b.select(is_valid, constant(Status.ok, I64), Status.requirement_failed)
        b.store(b.select(holds, status, Status.guard_failed), values)
    return str(module), symbols
