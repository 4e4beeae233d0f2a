"""Generates the calls into Linux's C library that go beyond standard C."""

from __future__ import annotations

from planish.backends.cpu.codegen.llvm import I32, I64, PTR, Block, Reg, Type, constant
from planish.export.module import NULL, HostModule, array, clear, defined, is_set, word

_PAGE, _HUGE_PAGE = 4096, 2 << 20
_MADV_HUGEPAGE = 14
_MOST_CPUS = 4096
_PATH_BYTES = 128
_BYTE = Type("i8")
_SIBLINGS = "/sys/devices/system/cpu/cpu%lld/topology/thread_siblings_list"
_CGROUP = "/sys/fs/cgroup"


def aligned(b: Block, size: Reg) -> Reg:
    """Return pages for `free`, or null. Large blocks get huge pages if the system has them."""
    is_large, found = b.compare("sge", size, _HUGE_PAGE // 2), array(b, NULL)
    alignment = b.select(is_large, word(_HUGE_PAGE), _PAGE)
    whole = b.binary("and", b.add(size, b.sub(alignment, 1)), b.sub(0, alignment))
    b.call("posix_memalign", I32, found, alignment, whole)
    memory = b.load(PTR, found)
    with b.when(b.binary("and", is_large, is_set(b, memory))) as large:
        large.call("madvise", I32, memory, whole, constant(_MADV_HUGEPAGE, I32))
    return memory


def give_way(b: Block) -> None:
    b.call("sched_yield", I32)


def fill_randomly(b: Block, address: Reg, size: int) -> Reg:
    """Return whether it failed."""
    return is_set(b, b.call("getentropy", I32, address, word(size)))


def start_thread(b: Block, handle: Reg, function: Reg, argument: Reg, semaphore: Reg) -> Reg:
    """Return whether it started. `handle` is the address of a word."""
    b.call("sem_init", I32, semaphore, constant(0, I32), constant(0, I32))
    return b.compare("eq", b.call("pthread_create", I32, handle, NULL, function, argument), 0)


def wake(b: Block, semaphore: Reg) -> None:
    b.call("sem_post", I32, semaphore)


def join_thread(b: Block, handle: Reg, semaphore: Reg) -> None:
    b.call("pthread_join", I32, b.load(I64, handle), NULL)
    b.call("sem_destroy", I32, semaphore)


def usable_cores(module: HostModule, top: Block) -> Reg:
    """Count the physical cores that affinity and the container's quota allow."""
    with module.define("read_numbers", I64, PTR, PTR) as f:
        # It returns the file's first number, or -1, and stores the second if there is one.
        (path, second), first = f.arguments, array(f.block, -1)
        file = f.block.call("fopen", PTR, path, module.text("re"))
        with f.block.when(is_set(f.block, file)) as b:
            module.call_variadic(b, "fscanf", I32, (file, module.text("%lld %lld")), first, second)
            b.call("fclose", I32, file)
        f.leave(f.block, f.block.load(I64, first))

    period, unused = array(top, 0), array(top, 0)

    def read(b: Block, path: Reg | str, second: Reg = unused) -> Reg:
        name = module.text(path) if isinstance(path, str) else path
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
            module.print(b, path, _PATH_BYTES, _SIBLINGS, cpu)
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
