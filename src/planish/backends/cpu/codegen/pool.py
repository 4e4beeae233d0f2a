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
from planish.executable.cpu.abi import (
    ASLEEP,
    BASES,
    BUSY,
    DONE,
    LAUNCH,
    LINE,
    NUMBER,
    SCRATCH,
    SEATS,
    SEMAPHORE,
    THREADS,
    Base,
    Header,
    LaunchWord,
)
from planish.executable.cpu.target import Target

_DEFAULT_MXCSR = 0x1F80
_CLOCK_MONOTONIC = 1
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
    launch, bases = b.word(pool, LAUNCH, PTR), b.word(pool, BASES, PTR)
    units, tasks = b.word(launch, LaunchWord.units), b.word(launch, LaunchWord.tasks)
    first, end = (_share(b, units, part, tasks) for part in (task, b.add(task, 1)))
    b.call(b.word(launch, LaunchWord.function, PTR), VOID, launch, bases, first, end, scratch)
    b.emit(I64, f"atomicrmw add {_at(b, pool, DONE)}, i64 1 release")


def worker_source(target: Target) -> str:
    module = Module()
    with module.function(abi.KERNEL_NAME, PTR) as (top, (seat,)):
        _set_float_mode(top, target, None)  # A thread inherits its creator's.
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


def run_source(target: Target) -> str:
    """`void run(header, frames, trips, values)`"""
    module = Module()
    with module.function(abi.KERNEL_NAME, PTR, PTR, I64, PTR) as (top, arguments):
        header, frames, trips, values = arguments
        pool, threads = top.word(header, Header.pool, PTR), top.word(frames, 0)
        table = _at(top, values, top.word(header, Header.value_words))
        callers_mode = _float_mode(top, target)
        _set_float_mode(top, target, None)
        owns = top.variable(constant(0, Type("i1")))
        with top.when(top.compare("sgt", threads, 1)) as b:
            owns.set(b, _swap(b, _at(b, pool, BUSY), constant(0, I64), constant(1, I64)))
        with top.loop(0, trips) as (b, trip):
            frame = _at(b, frames, b.mul(trip, b.word(header, Header.frame_words)))
            b.call(b.word(header, Header.entry, PTR), VOID, frame, values)
            b.store(constant(0, I64), values)  # Where the status was, for constants to pick.
            _fill_table(b, header, values, table)
            bases = _at(b, frame, b.word(header, Header.first_base))
            _resolve_handles(b, header, bases)
            cursor = b.variable(table)
            _read_clock(b, header, constant(0, I64))
            with b.loop(0, b.word(header, Header.launches)) as (each, number):
                launch = cursor.get(each)
                cursor.set(each, _at(each, launch, each.word(launch, LaunchWord.length)))
                _launch(each, pool, launch, bases, each.select(owns.get(each), threads, 1), target)
                _read_clock(each, header, each.add(number, 1))
        with top.when(owns.get(top)) as b:
            _write(b, _at(b, pool, BUSY), 0)
        _set_float_mode(top, target, callers_mode)
    return str(module)


def _float_mode(b: Block, target: Target) -> Reg:
    if not target.triple.startswith("x86_64"):
        return b.call("llvm.aarch64.get.fpcr", I64)
    mode = b.variable(constant(0, I32))
    b.call("llvm.x86.sse.stmxcsr", VOID, mode.address)
    return mode.get(b)


def _set_float_mode(b: Block, target: Target, mode: Reg | None) -> None:
    """None is IEEE 754's default: results must not depend on a library that flushes subnormals."""
    if target.triple.startswith("x86_64"):
        word = b.variable(mode or constant(_DEFAULT_MXCSR, I32))
        b.call("llvm.x86.sse.ldmxcsr", VOID, word.address)
    else:
        b.call("llvm.aarch64.set.fpcr", VOID, mode or constant(0, I64))


def _fill_table(outer: Block, header: Reg, values: Reg, table: Reg) -> None:
    constants, picks = (outer.word(header, x, PTR) for x in (Header.constants, Header.picks))
    with outer.loop(0, outer.word(header, Header.table_words)) as (b, n):
        b.store(b.add(b.word(constants, n), b.word(values, b.word(picks, n))), _at(b, table, n))


def _resolve_handles(outer: Block, header: Reg, bases: Reg) -> None:
    with outer.loop(0, outer.word(header, Header.handles)) as (b, number):
        word = _at(b, bases, b.add(number, Base.arena))
        b.store(b.load(PTR, b.offset(b.load(PTR, word), b.word(header, Header.data_field))), word)


def _read_clock(outer: Block, header: Reg, number: Reg) -> None:
    with outer.when(outer.compare("ne", outer.word(header, Header.clock), 0)) as b:
        timespec = _at(b, b.word(header, Header.clock, PTR), b.mul(number, 2))
        b.call("clock_gettime", I32, constant(_CLOCK_MONOTONIC, I32), timespec)


def _launch(b: Block, pool: Reg, launch: Reg, bases: Reg, threads: Reg, target: Target) -> None:
    scratch, zero = b.word(bases, Base.scratch, PTR), constant(0, I64)
    takers = b.intrinsic("smin", threads, b.word(launch, LaunchWord.tasks))
    with b.either(b.compare("sgt", takers, 1)) as (together, alone):
        _publish(together, pool, launch, bases, takers)
        _drain(together, pool, zero, scratch)
        _join(together, pool, launch, target)
        units = alone.word(launch, LaunchWord.units)
        with alone.when(alone.compare("sgt", units, 0)) as some:
            function = some.word(launch, LaunchWord.function, PTR)
            some.call(function, VOID, launch, bases, zero, units, scratch)


def _publish(outer: Block, pool: Reg, launch: Reg, bases: Reg, threads: Reg) -> None:
    tasks = outer.word(launch, LaunchWord.tasks)
    outer.store(launch, _at(outer, pool, LAUNCH))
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


def _join(outer: Block, pool: Reg, launch: Reg, target: Target) -> None:
    spins = outer.variable(constant(0, I64))
    with outer.repeat() as (b, again):
        again.set(
            b, b.compare("slt", _read(b, _at(b, pool, DONE)), b.word(launch, LaunchWord.tasks))
        )
        spins.set(b, b.add(spins.get(b), 1))
        is_overdue = b.compare("sgt", spins.get(b), _SPINS)
        with b.when(again.get(b)) as wait, wait.either(is_overdue) as (long, short):
            long.call("sched_yield", I32)
            _relax(short, target)
