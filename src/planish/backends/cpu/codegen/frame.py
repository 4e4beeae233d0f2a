"""The outside of every kernel: its arguments, its scratch, and how its work is shared out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from planish.backends.cpu.codegen.llvm import I64, PTR, Module, Reg
from planish.backends.cpu.codegen.reducing import reduce
from planish.backends.cpu.codegen.scope import Frame, Scope
from planish.backends.cpu.codegen.work import Work
from planish.backends.kernel import Kernel
from planish.executable.cpu import abi
from planish.executable.cpu.abi import CACHE_LINE, Base, LaunchWord
from planish.executable.cpu.target import Target
from planish.ir.dims import Dim, Symbol
from planish.ir.dtypes import DType
from planish.ir.expr import Value
from planish.ir.reductions import Reduction


@dataclass(frozen=True)
class Generated:
    """A kernel's source, and how to launch it."""

    source: str
    work: Work
    helper: str | None = None
    """The source of a routine that it calls."""


class KernelFrame(Frame):
    def __init__(self, arguments: Sequence[Reg], lanes: int) -> None:
        launch, bases, self._first, self._end, self._scratch = arguments
        super().__init__(launch, bases, lanes)
        self.settings: list[Symbol] = []
        self._scratch_used = 0

    def reduce(self, scope: Scope, reduction: Reduction) -> Reg:
        return reduce(scope, reduction)

    def scratch(self, root: Scope, count: int, dtype: DType, *, is_shared: bool = False) -> Value:
        """Return a buffer that belongs to the thread, or a shared one in the calling thread's
        scratch, which lasts until another kernel runs."""
        base = root.block.word(self.bases, Base.scratch, PTR) if is_shared else self._scratch
        buffer = Value(dtype, (count,))
        self.pointers[buffer] = root.block.offset(base, self._scratch_used)
        self._scratch_used += -(-count * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        assert self._scratch_used <= abi.SCRATCH_BYTES
        return buffer

    @contextmanager
    def units(self, root: Scope, count: Dim) -> Iterator[tuple[Scope, Dim]]:
        """Loop over this task's share of `count` units."""
        with root.loop(count, root.named(self._first), root.named(self._end)) as unit:
            yield unit


@contextmanager
def kernel_frame(
    module: Module, kernel: Kernel, target: Target, lanes: int, settings: int = 0
) -> Iterator[tuple[KernelFrame, Scope]]:
    with module.function(abi.KERNEL_NAME, PTR, PTR, I64, I64, PTR) as (b, arguments):
        frame = KernelFrame(arguments, lanes)
        root = Scope(frame, b)
        words = (b.word(frame.launch, number) for number in range(LaunchWord.arguments, 1 << 30))
        frame.zeros = b.word(frame.bases, Base.zeros, PTR)
        frame.rounds_bfloat16 = target.has("avx512bf16")
        frame.has_avx512 = target.has("avx512vl")
        if target.has("avx"):
            frame.opaque_false = b.compare("ne", b.word(frame.bases, Base.absolute), 0)
        for buffer in kernel.buffers:
            frame.pointers[buffer] = b.offset(b.word(frame.bases, next(words), PTR), next(words))
        for symbol in kernel.symbols:
            root.bind(symbol, next(words))
        frame.settings = [root.named(next(words)) for _ in range(settings)]
        yield frame, root
