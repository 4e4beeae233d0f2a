"""Generates the calls into Linux's C library that go beyond standard C."""

from __future__ import annotations

from collections.abc import Sequence

from planish.backends.cpu.codegen.llvm import I32, I64, PTR, VOID, Block, Reg, Type, constant
from planish.export.module import NULL, PAGE, HostModule, array, clear, defined, is_set, word
from planish.system.targets import LINUX

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_MOST_CPUS = 4096
_PATH_BYTES = 128
_BYTE = Type("i8")
_SIBLINGS = "/sys/devices/system/cpu/cpu%lld/topology/thread_siblings_list"
_CGROUP = "/sys/fs/cgroup"
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


class LinuxModule(HostModule):
    system, exported = LINUX, ""

    def print(self, b: Block, buffer: Reg, size: int, form: str, *shown: Reg) -> None:
        self._call_variadic(b, "snprintf", I32, (buffer, word(size), self.text(form)), *shown)

    def pages(self, b: Block, size: Reg) -> Reg:
        """Large blocks get huge pages if the system has them."""
        is_large, found = b.compare("sge", size, _HUGE_PAGE // 2), array(b, NULL)
        alignment = b.select(is_large, word(_HUGE_PAGE), PAGE)
        whole = b.binary("and", b.add(size, b.sub(alignment, 1)), b.sub(0, alignment))
        b.call("posix_memalign", I32, found, alignment, whole)
        memory = b.load(PTR, found)
        with b.when(b.binary("and", is_large, is_set(b, memory))) as large:
            large.call("madvise", I32, memory, whole, constant(_MADV_HUGEPAGE, I32))
        return memory

    def free_pages(self, b: Block, pages: Reg) -> None:
        b.call("free", VOID, pages)

    def address_of_free(self, b: Block) -> Reg:
        return defined("free")

    def fill_randomly(self, b: Block, address: Reg) -> Reg:
        return is_set(b, b.call("getentropy", I32, address, word(8)))

    def start_thread(self, b: Block, handle: Reg, start: Reg, argument: Reg, semaphore: Reg) -> Reg:
        b.call("sem_init", I32, semaphore, constant(0, I32), constant(0, I32))
        return b.compare("eq", b.call("pthread_create", I32, handle, NULL, start, argument), 0)

    def wake(self, b: Block, semaphore: Reg) -> None:
        b.call("sem_post", I32, semaphore)

    def join_thread(self, b: Block, handle: Reg, semaphore: Reg) -> None:
        b.call("pthread_join", I32, b.load(I64, handle), NULL)
        b.call("sem_destroy", I32, semaphore)

    def usable_cores(self, top: Block) -> Reg:
        """Those that its affinity and the container's quota allow."""
        with self.define("read_numbers", I64, PTR, PTR) as f:
            # It returns the file's first number, or -1, and stores the second if there is one.
            (path, second), first = f.arguments, array(f.block, -1)
            file = f.block.call("fopen", PTR, path, self.text("re"))
            with f.block.when(is_set(f.block, file)) as b:
                self._call_variadic(b, "fscanf", I32, (file, self.text("%lld %lld")), first, second)
                b.call("fclose", I32, file)
            f.leave(f.block, f.block.load(I64, first))

        period, unused = array(top, 0), array(top, 0)

        def read(b: Block, path: Reg | str, second: Reg = unused) -> Reg:
            name = self.text(path) if isinstance(path, str) else path
            return b.call(defined("read_numbers"), I64, name, second)

        mask, seen, path = map(top.allocate, (_MOST_CPUS // 8, _MOST_CPUS, _PATH_BYTES))
        clear(top, mask, _MOST_CPUS // 8)
        clear(top, seen, _MOST_CPUS)
        top.call("sched_getaffinity", I32, constant(0, I32), word(_MOST_CPUS // 8), mask)
        cores = top.variable(word(0))
        with top.loop(0, _MOST_CPUS) as (each, cpu):
            bits = each.word(mask, each.binary("lshr", cpu, 6))
            bit = each.binary("lshr", bits, each.binary("and", cpu, 63))
            with each.when(each.convert("trunc", bit, "i1")) as b:
                self.print(b, path, _PATH_BYTES, _SIBLINGS, cpu)
                sibling = read(b, path)
                core = b.offset(seen, b.select(b.compare("ult", sibling, _MOST_CPUS), sibling, cpu))
                is_new = b.compare("eq", b.load(_BYTE, core), 0)
                cores.set(b, b.add(cores.get(b), b.convert("zext", is_new, "i64")))
                b.store(constant(1, _BYTE), core)
        limits = [
            (read(top, f"{_CGROUP}/cpu.max", period), top.load(I64, period)),
            (
                read(top, f"{_CGROUP}/cpu/cpu.cfs_quota_us"),
                read(top, f"{_CGROUP}/cpu/cpu.cfs_period_us"),
            ),
        ]
        for quota, length in limits:
            with top.when(top.compare("sgt", top.intrinsic("smin", quota, length), 0)) as b:
                allowed = b.binary("udiv", b.add(quota, b.sub(length, 1)), length)
                cores.set(b, b.intrinsic("smin", cores.get(b), allowed))
        return top.intrinsic("smax", cores.get(top), 1)

    def request_amx(self, b: Block) -> Reg:
        request = word(_REQUEST_PERMISSION), word(_TILE_DATA)
        answer = self._call_variadic(b, "syscall", I64, [word(_ARCH_PRCTL)], *request)
        return b.compare("eq", answer, 0)

    def _call_variadic(
        self, b: Block, name: str, result: Type, fixed: Sequence[Reg], *more: Reg
    ) -> Reg:
        types = ", ".join([*(str(x.type) for x in fixed), "..."])
        self.declarations[f"declare {result} @{name}({types})"] = None
        arguments = ", ".join(map(str, (*fixed, *more)))
        return b.emit(result, f"call {result} ({types}) @{name}({arguments})")
