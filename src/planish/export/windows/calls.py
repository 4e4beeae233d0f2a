"""Generates the calls into Windows, and into its Universal C Runtime."""

from __future__ import annotations

from planish.backends.cpu.codegen.llvm import I32, I64, PTR, VOID, Block, Reg, Type, constant
from planish.export.module import NULL, PAGE, HostModule, array, at, is_set, word
from planish.system.targets import WINDOWS

_AS_IN_C99 = 2
"""_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR: text that is cut short is still terminated."""
_FOREVER = constant(-1, I32)
_RELATION_WORDS, _MOST_RELATIONS, _CORE = 4, 1024, 0
"""A SYSTEM_LOGICAL_PROCESSOR_INFORMATION starts with a mask, and then says what shares it."""


class WindowsModule(HostModule):
    system, exported = WINDOWS, "dllexport "

    def print(self, b: Block, buffer: Reg, size: int, form: str, *shown: Reg) -> None:
        # Windows has snprintf only in its headers. A va_list is the address of some words.
        arguments = buffer, word(size), self.text(form), NULL, array(b, *shown) if shown else NULL
        b.call("__stdio_common_vsprintf", I32, word(_AS_IN_C99), *arguments)

    def pages(self, b: Block, size: Reg) -> Reg:
        return b.call("_aligned_malloc", PTR, size, word(PAGE))

    def free_pages(self, b: Block, pages: Reg) -> None:
        b.call("_aligned_free", VOID, pages)

    def address_of_free(self, b: Block) -> Reg:
        # The function's own name would give a jump inside this library.
        return b.load(PTR, self.data("external global ptr", "__imp_free"))

    def fill_randomly(self, b: Block, address: Reg) -> Reg:
        low, high = (b.call("rand_s", I32, b.offset(address, half)) for half in (0, 4))
        return is_set(b, b.binary("or", low, high))

    def start_thread(self, b: Block, handle: Reg, start: Reg, argument: Reg, semaphore: Reg) -> Reg:
        none, most = constant(0, I32), constant(1 << 30, I32)
        b.store(made := b.call("CreateSemaphoreW", PTR, NULL, none, most, NULL), semaphore)
        with b.when(is_set(b, made)) as ready:
            thread = ready.call("CreateThread", PTR, NULL, word(0), start, argument, none, NULL)
            ready.store(thread, handle)
            with ready.when(ready.compare("eq", thread, NULL)) as failed:
                failed.call("CloseHandle", I32, made)
        return is_set(b, b.load(PTR, handle))

    def wake(self, b: Block, semaphore: Reg) -> None:
        b.call("ReleaseSemaphore", I32, b.load(PTR, semaphore), constant(1, I32), NULL)

    def join_thread(self, b: Block, handle: Reg, semaphore: Reg) -> None:
        b.call("WaitForSingleObject", I32, b.load(PTR, handle), _FOREVER)
        for each in (handle, semaphore):
            b.call("CloseHandle", I32, b.load(PTR, each))

    def usable_cores(self, top: Block) -> Reg:
        """Those of the process's own group, which has at most 64 logical processors."""
        masks, size = array(top, 0, 0), 8 * _RELATION_WORDS * _MOST_RELATIONS
        process = top.call("GetCurrentProcess", PTR)
        top.call("GetProcessAffinityMask", I32, process, masks, at(top, masks, 1))
        # A process that spans groups is given no mask.
        allowed = top.select(is_set(top, top.word(masks, 0)), top.word(masks, 0), -1)
        relations, length = top.allocate(size), array(top, size)
        has_list = is_set(top, top.call("GetLogicalProcessorInformation", I32, relations, length))
        words = top.select(has_list, top.binary("lshr", top.load(I64, length), 3), 0)
        cores = top.variable(word(0))
        with top.loop(0, top.binary("udiv", words, _RELATION_WORDS)) as (b, number):
            relation = at(b, relations, b.mul(number, _RELATION_WORDS))
            is_core = b.compare("eq", b.load(I32, at(b, relation, 1)), _CORE)
            is_allowed = is_set(b, b.binary("and", b.word(relation, 0), allowed))
            counts = b.convert("zext", b.binary("and", is_core, is_allowed), "i64")
            cores.set(b, b.add(cores.get(b), counts))
        return top.intrinsic("smax", cores.get(top), 1)

    def request_amx(self, b: Block) -> Reg:
        return constant(1, Type("i1"))
