"""The code of the pool's threads, and of the routine that runs a segment on them.

Each thread has a ticket: the range of a kernel's tasks that is meant for it. It takes its own from
the front, then the others' from the back. So a thread keeps to the same data from kernel to
kernel, yet nobody waits for one that is asleep or has lost its core. A caller that finds the pool
busy works alone.
"""

from __future__ import annotations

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
from planish.executable.cpu import abi
from planish.executable.cpu.abi import Base, Entry
from planish.executable.cpu.target import Target
from planish.runtime.cpu.threads import (
    ASLEEP,
    BASES,
    BUSY,
    DONE,
    ENTRY,
    LINE,
    NUMBER,
    SCRATCH,
    SEATS,
    SEMAPHORE,
    THREADS,
)

_SPINS = 20_000
"""A few hundred microseconds: longer than the gap between calls in a loop."""


def _at(b: Block, words: Reg, number: Reg | int) -> Reg:
    return b.offset(words, number, "i64")


def _seat(b: Block, pool: Reg, number: Reg) -> Reg:
    return _at(b, pool, b.add(b.mul(number, LINE), SEATS))


def _read(b: Block, address: Reg) -> Reg:
    return b.emit(I64, f"load atomic i64, {address} acquire, align 8")


def _write(b: Block, address: Reg, x: Reg | int) -> None:
    x = constant(x, I64) if isinstance(x, int) else x
    b.emit(VOID, f"store atomic {x}, {address} release, align 8")


def _swap(b: Block, address: Reg, old: Reg, new: Reg) -> Reg:
    """Return whether `old` was there, and so was replaced."""
    pair = b.emit(Type("{i64, i1}"), f"cmpxchg {address}, {old}, {new} acq_rel acquire")
    return b.emit(Type("i1"), f"extractvalue {pair}, 1")


def _relax(b: Block, target: Target) -> None:
    if target.triple.startswith("x86_64"):
        b.call("llvm.x86.sse2.pause", VOID)
    else:
        b.call("llvm.aarch64.hint", VOID, constant(1, I32))


def _has_tasks(b: Block, ticket: Reg) -> Reg:
    return b.compare("ult", b.binary("and", ticket, 0xFFFFFFFF), b.binary("lshr", ticket, 32))


def _share(b: Block, total: Reg, part: Reg, parts: Reg) -> Reg:
    return b.binary("udiv", b.mul(total, part), parts)


def _drain(outer: Block, pool: Reg, own: Reg, scratch: Reg) -> None:
    """Run tasks until no ticket has any. The kernel cannot change while a task is held."""
    threads = _read(outer, _at(outer, pool, THREADS))
    with outer.loop(0, threads) as (each, turn):
        address = _seat(each, pool, each.binary("urem", each.add(own, turn), threads))
        is_own = each.compare("eq", turn, 0)
        with each.repeat() as (attempt, again):
            ticket = _read(attempt, address)
            again.set(attempt, _has_tasks(attempt, ticket))
            with attempt.when(again.get(attempt)) as b:
                taken = b.select(is_own, b.add(ticket, 1), b.sub(ticket, 1 << 32))
                task = b.select(
                    is_own, b.binary("and", ticket, 0xFFFFFFFF), b.binary("lshr", taken, 32)
                )
                with b.when(_swap(b, address, ticket, taken)) as held:
                    _run_task(held, pool, task, scratch)


def _run_task(b: Block, pool: Reg, task: Reg, scratch: Reg) -> None:
    entry, bases = b.word(pool, ENTRY, PTR), b.word(pool, BASES, PTR)
    units, tasks = b.word(entry, Entry.units), b.word(entry, Entry.tasks)
    first, end = (_share(b, units, part, tasks) for part in (task, b.add(task, 1)))
    b.call(b.word(entry, Entry.function, PTR), VOID, entry, bases, first, end, scratch)
    b.emit(I64, f"atomicrmw add {_at(b, pool, DONE)}, i64 1 release")


def worker_source(target: Target) -> str:
    module = Module()
    with module.function(abi.KERNEL_NAME, PTR) as (top, (seat,)):
        own, scratch = top.word(seat, NUMBER), top.word(seat, SCRATCH, PTR)
        pool = _at(top, seat, top.sub(-SEATS, top.mul(own, LINE)))
        idle = top.variable(constant(0, I64))
        with top.repeat() as (b, _), b.either(_has_tasks(b, _read(b, seat))) as (work, wait):
            _drain(work, pool, own, scratch)
            idle.set(work, 0)
            _relax(wait, target)
            idle.set(wait, wait.add(idle.get(wait), 1))
            with wait.when(wait.compare("sgt", idle.get(wait), _SPINS)) as rest:
                _write(rest, _at(rest, seat, ASLEEP), 1)
                rest.call("sem_wait", I32, _at(rest, seat, SEMAPHORE))
                idle.set(rest, 0)
    return str(module)


def runner_source(target: Target) -> str:
    """`void run(pool, entries, count, bases, threads)`"""
    module = Module()
    with module.function(abi.KERNEL_NAME, PTR, PTR, I64, PTR, I64) as (top, arguments):
        pool, entries, count, bases, threads = arguments
        scratch, cursor = top.word(bases, Base.scratch, PTR), top.variable(entries)
        zero, one = constant(0, I64), constant(1, I64)
        owns = top.variable(constant(0, Type("i1")))
        with top.when(top.compare("sgt", threads, 1)) as b:
            owns.set(b, _swap(b, _at(b, pool, BUSY), zero, one))
        with top.loop(0, count) as (b, _):
            entry = cursor.get(b)
            cursor.set(b, _at(b, entry, b.word(entry, Entry.length)))
            is_shared = b.compare("sgt", b.word(entry, Entry.tasks), 1)
            with b.either(b.binary("and", owns.get(b), is_shared)) as (together, alone):
                _publish(together, pool, entry, bases, threads)
                _drain(together, pool, zero, scratch)
                _join(together, pool, entry, target)
                units = alone.word(entry, Entry.units)
                with alone.when(alone.compare("sgt", units, 0)) as some:
                    function = some.word(entry, Entry.function, PTR)
                    some.call(function, VOID, entry, bases, zero, units, scratch)
        with top.when(owns.get(top)) as b:
            _write(b, _at(b, pool, BUSY), 0)
    return str(module)


def _publish(outer: Block, pool: Reg, entry: Reg, bases: Reg, threads: Reg) -> None:
    tasks = outer.word(entry, Entry.tasks)
    threads = outer.intrinsic("smin", threads, tasks)
    outer.store(entry, _at(outer, pool, ENTRY))
    outer.store(bases, _at(outer, pool, BASES))
    _write(outer, _at(outer, pool, THREADS), threads)
    _write(outer, _at(outer, pool, DONE), 0)
    with outer.loop(0, threads) as (b, number):
        seat = _seat(b, pool, number)
        first, end = (_share(b, tasks, part, threads) for part in (number, b.add(number, 1)))
        _write(b, seat, b.add(first, b.binary("shl", end, 32)))
        # A thread that is just falling asleep is missed here, and woken for the next kernel.
        with b.when(b.compare("ne", _read(b, _at(b, seat, ASLEEP)), 0)) as wake:
            _write(wake, _at(wake, seat, ASLEEP), 0)
            wake.call("sem_post", I32, _at(wake, seat, SEMAPHORE))


def _join(outer: Block, pool: Reg, entry: Reg, target: Target) -> None:
    spins = outer.variable(constant(0, I64))
    with outer.repeat() as (b, again):
        again.set(b, b.compare("slt", _read(b, _at(b, pool, DONE)), b.word(entry, Entry.tasks)))
        spins.set(b, b.add(spins.get(b), 1))
        is_overdue = b.compare("sgt", spins.get(b), _SPINS)
        with b.when(again.get(b)) as wait, wait.either(is_overdue) as (long, short):
            long.call("sched_yield", I32)
            _relax(short, target)
