"""Generates the thread pool's worker loop, and the routine that runs a segment on the pool.

Each thread has a ticket: the range of a kernel's tasks that is meant for it. It takes its own from
the front, then steals from the back of others. So a thread keeps to the same data from kernel to
kernel, yet nobody waits for one that is asleep or has lost its core. No word is written by all.

Concurrent callers divide the workers evenly, anew before each kernel. A seat says whose tasks its
ticket holds, so a worker that is late, or steals from another caller's team, does no harm.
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
    CALLER,
    CALLERS,
    LAUNCH,
    LINE,
    MOST_THREADS,
    NUMBER,
    OWNERS,
    PENDING,
    SCRATCH,
    SEATS,
    SEMAPHORE,
    STOP,
    THREADS,
    Base,
    Header,
    LaunchWord,
)
from planish.executable.cpu.target import Target
from planish.system.targets import SystemCall

_DEFAULT_MXCSR = 0x1F80
_SPINS = 20_000
"""A few hundred microseconds: longer than the gap between calls in a loop."""
NEIGHBOURS = 8
"""How many others a worker steals from. The caller steals from its whole team."""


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


def _call_system(b: Block, call: SystemCall, argument: Reg) -> None:
    before, after = ([constant(x, I64) for x in each] for each in (call.before, call.after))
    b.call(call.name, I32, *before, argument, *after)


def _on_semaphore(b: Block, seat: Reg, target: Target, call: SystemCall) -> None:
    word = _at(b, seat, SEMAPHORE)
    _call_system(b, call, b.load(PTR, word) if target.system.has_handles else word)


def _relax(b: Block, target: Target) -> None:
    if target.triple.startswith("x86_64"):
        b.call("llvm.x86.sse2.pause", VOID)
    else:
        b.call("llvm.aarch64.hint", VOID, constant(1, I32))


def _has_tasks(b: Block, ticket: Reg) -> Reg:
    return b.compare("ult", b.binary("and", ticket, 0xFFFFFFFF), b.binary("lshr", ticket, 32))


def _share(b: Block, total: Reg, part: Reg, parts: Reg) -> Reg:
    return b.binary("udiv", b.mul(total, part), parts)


def _drain(outer: Block, seat: Reg, is_own: Reg, scratch: Reg) -> None:
    """Run the tasks of a seat's ticket. The seat cannot change while one of them is held."""
    with outer.repeat() as (attempt, again):
        ticket = _read(attempt, seat)
        again.set(attempt, _has_tasks(attempt, ticket))
        with attempt.when(again.get(attempt)) as b:
            taken = b.select(is_own, b.add(ticket, 1), b.sub(ticket, 1 << 32))
            task = b.select(
                is_own, b.binary("and", ticket, 0xFFFFFFFF), b.binary("lshr", taken, 32)
            )
            with b.when(_swap(b, seat, ticket, taken)) as held:
                run_task(
                    held, held.word(seat, LAUNCH, PTR), held.word(seat, BASES, PTR), task, scratch
                )
                held.emit(I64, f"atomicrmw sub {_at(held, seat, PENDING)}, i64 1 release")


def run_task(b: Block, launch: Reg, bases: Reg, task: Reg, scratch: Reg) -> None:
    units, tasks = b.word(launch, LaunchWord.units), b.word(launch, LaunchWord.tasks)
    first, end = (_share(b, units, part, tasks) for part in (task, b.add(task, 1)))
    b.call(b.word(launch, LaunchWord.function, PTR), VOID, launch, bases, first, end, scratch)


def _work(outer: Block, pool: Reg, seat: Reg) -> None:
    """Drain a worker's own ticket, and then its neighbours'. Number 0 stands for its caller."""
    own, scratch = outer.word(seat, NUMBER), outer.word(seat, SCRATCH, PTR)
    caller, threads = (_read(outer, _at(outer, seat, word)) for word in (CALLER, THREADS))
    with outer.loop(0, outer.intrinsic("smin", threads, 1 + NEIGHBOURS)) as (b, turn):
        distance = b.binary("lshr", b.add(turn, 1), 1)
        step = b.select(b.convert("trunc", turn, "i1"), b.sub(threads, distance), distance)
        number = b.binary("urem", b.add(own, step), threads)
        other = _seat(b, pool, b.select(b.compare("eq", number, 0), caller, number))
        _drain(b, other, b.compare("eq", turn, 0), scratch)


def worker_source(target: Target) -> str:
    module = Module()
    with module.function(abi.KERNEL_NAME, PTR) as (top, (seat,)):
        _set_float_mode(top, target, None)  # A thread inherits its creator's.
        pool = _at(top, seat, top.sub(-SEATS, top.mul(top.word(seat, NUMBER), LINE)))
        idle = top.variable(constant(0, I64))
        with top.repeat() as (b, again), b.either(_has_tasks(b, _read(b, seat))) as (work, wait):
            _work(work, pool, seat)
            idle.set(work, 0)
            _relax(wait, target)
            idle.set(wait, wait.add(idle.get(wait), 1))
            with wait.when(wait.compare("sgt", idle.get(wait), _SPINS)) as rest:
                _write(rest, _at(rest, seat, ASLEEP), 1)
                _on_semaphore(rest, seat, target, target.system.wait)
                idle.set(rest, 0)
                again.set(rest, rest.compare("eq", _read(rest, _at(rest, seat, STOP)), 0))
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
        team = _Team(top, pool, threads)
        with top.loop(0, trips) as (b, trip):
            frame = _at(b, frames, b.mul(trip, b.word(header, Header.frame_words)))
            b.call(b.word(header, Header.entry, PTR), VOID, frame, values)
            b.store(constant(0, I64), values)  # Where the status was, for constants to pick.
            _fill_table(b, header, values, table)
            bases = _at(b, frame, b.word(header, Header.first_base))
            _resolve_handles(b, header, bases)
            cursor = b.variable(table)
            _read_clock(b, target, header, constant(0, I64))
            with b.loop(0, b.word(header, Header.launches)) as (each, number):
                launch = cursor.get(each)
                cursor.set(each, _at(each, launch, each.word(launch, LaunchWord.length)))
                _launch(each, team, launch, bases, target)
                _read_clock(each, target, header, each.add(number, 1))
        team.disband(top)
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


def _read_clock(outer: Block, target: Target, header: Reg, number: Reg) -> None:
    with outer.when(outer.compare("ne", outer.word(header, Header.clock), 0)) as b:
        timespec = _at(b, b.word(header, Header.clock, PTR), b.mul(number, 2))
        _call_system(b, target.system.read_clock, timespec)


class _Team:
    """The seats that a caller holds: its own, and then its workers'. It starts with none."""

    def __init__(self, b: Block, pool: Reg, threads: Reg) -> None:
        self.pool, self.threads, self._callers = pool, threads, _at(b, pool, CALLERS)
        self.size, self._numbers = b.variable(constant(0, I64)), b.allocate(8 * MOST_THREADS)

    def number(self, b: Block, rank: Reg | int) -> Reg:
        return b.word(self._numbers, rank)

    def _add(self, b: Block, number: Reg) -> None:
        b.store(number, _at(b, self._numbers, self.size.get(b)))
        self.size.set(b, b.add(self.size.get(b), 1))

    def _owner(self, b: Block, number: Reg) -> Reg:
        return _at(b, self.pool, b.add(number, OWNERS))

    def _enter(self, outer: Block) -> None:
        """Take the first seat that is free for a caller, if there is one."""
        with outer.repeat() as (attempt, again):
            taken = _read(attempt, self._callers)
            more = attempt.binary("or", taken, attempt.add(taken, 1))
            again.set(attempt, attempt.compare("ne", more, taken))
            with (
                attempt.when(again.get(attempt)) as b,
                b.when(_swap(b, self._callers, taken, more)) as won,
            ):
                below = won.sub(won.binary("xor", more, taken), 1)
                self._add(won, won.add(won.intrinsic("ctpop", below), MOST_THREADS))
                again.set(won, 0)

    def _shrink(self, outer: Block, size: Reg) -> None:
        with outer.loop(size, self.size.get(outer)) as (b, rank):
            _write(b, self._owner(b, self.number(b, rank)), 0)
        self.size.set(outer, outer.intrinsic("smin", size, self.size.get(outer)))

    def rebalance(self, outer: Block) -> None:
        """Give up or take free workers, to hold an even share of the threads."""
        with outer.when(outer.compare("eq", self.size.get(outer), 0)) as first:
            self._enter(first)
        with outer.when(outer.compare("ne", self.size.get(outer), 0)) as b:
            own, callers = self.number(b, 0), b.intrinsic("ctpop", _read(b, self._callers))
            rounded = b.add(self.threads, b.binary("urem", own, callers))
            share = b.intrinsic("smax", b.binary("udiv", rounded, callers), 1)
            self._shrink(b, share)
            is_short = b.compare("slt", self.size.get(b), share)
            with b.loop(1, b.select(is_short, self.threads, 0)) as (each, number):
                owner, nobody = self._owner(each, number), constant(0, I64)
                is_free = each.compare("eq", _read(each, owner), nobody)
                is_wanted = each.binary(
                    "and", is_free, each.compare("slt", self.size.get(each), share)
                )
                with (
                    each.when(is_wanted) as free,
                    free.when(_swap(free, owner, nobody, own)) as won,
                ):
                    self._add(won, number)

    def disband(self, outer: Block) -> None:
        with outer.when(outer.compare("ne", self.size.get(outer), 0)) as b:
            self._shrink(b, constant(1, I64))
            bit = b.binary("shl", 1, b.sub(self.number(b, 0), MOST_THREADS))
            b.emit(I64, f"atomicrmw xor {self._callers}, {bit} release")


def _launch(b: Block, team: _Team, launch: Reg, bases: Reg, target: Target) -> None:
    scratch, tasks = b.word(bases, Base.scratch, PTR), b.word(launch, LaunchWord.tasks)
    with b.when(b.compare("sgt", b.intrinsic("smin", team.threads, tasks), 1)) as parallel:
        team.rebalance(parallel)
    takers = b.intrinsic("smin", team.size.get(b), tasks)
    with b.either(b.compare("sgt", takers, 1)) as (together, alone):
        _publish(together, team, launch, bases, takers, target)
        with together.loop(0, takers) as (each, rank):
            seat = _seat(each, team.pool, team.number(each, rank))
            _drain(each, seat, each.compare("eq", rank, 0), scratch)
        with together.loop(0, takers) as (each, rank):
            _join(each, _seat(each, team.pool, team.number(each, rank)), target)
        units, zero = alone.word(launch, LaunchWord.units), constant(0, I64)
        with alone.when(alone.compare("sgt", units, 0)) as some:
            function = some.word(launch, LaunchWord.function, PTR)
            some.call(function, VOID, launch, bases, zero, units, scratch)


def _publish(
    outer: Block, team: _Team, launch: Reg, bases: Reg, takers: Reg, target: Target
) -> None:
    tasks = outer.word(launch, LaunchWord.tasks)
    with outer.loop(0, takers) as (b, rank):
        seat = _seat(b, team.pool, team.number(b, rank))
        first, end = (_share(b, tasks, part, takers) for part in (rank, b.add(rank, 1)))
        b.store(launch, _at(b, seat, LAUNCH))
        b.store(bases, _at(b, seat, BASES))
        _write(b, _at(b, seat, CALLER), team.number(b, 0))
        _write(b, _at(b, seat, THREADS), team.threads)
        _write(b, _at(b, seat, PENDING), b.sub(end, first))
        _write(b, seat, b.add(first, b.binary("shl", end, 32)))
        # A thread that is just falling asleep is missed here, and woken for the next kernel.
        with b.when(b.compare("ne", _read(b, _at(b, seat, ASLEEP)), 0)) as wake:
            _write(wake, _at(wake, seat, ASLEEP), 0)
            _on_semaphore(wake, seat, target, target.system.post)


def _join(outer: Block, seat: Reg, target: Target) -> None:
    spins = outer.variable(constant(0, I64))
    with outer.repeat() as (b, again):
        again.set(b, b.compare("ne", _read(b, _at(b, seat, PENDING)), 0))
        spins.set(b, b.add(spins.get(b), 1))
        is_overdue = b.compare("sgt", spins.get(b), _SPINS)
        with b.when(again.get(b)) as wait, wait.either(is_overdue) as (long, short):
            long.call(target.system.yield_thread, I32)
            _relax(short, target)
