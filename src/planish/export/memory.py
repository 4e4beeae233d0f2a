"""Generates the routines that manage a driver's memory: counted tensors, and workspaces."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from planish.backends.cpu.codegen.llvm import I32, I64, PTR, VOID, Block, Reg, Type, constant
from planish.executable.cpu.abi import CACHE_LINE, SCRATCH_BYTES, ZERO_BYTES
from planish.export.abi import MESSAGE_BYTES, SEQUENCE, CallState, Instance, Tensor, Workspace
from planish.export.module import (
    NULL,
    Function,
    HostModule,
    at,
    clear,
    copy,
    defined,
    is_null,
    is_set,
    word,
    write,
)

_DOUBLE = Type("double")
_MOST_BYTES = float(1 << 62)
_BUFFERS = Workspace.scratch, Workspace.zeros, Workspace.values, Workspace.arena


def bytes_of(b: Block, rank: Reg | int, shape: Reg, itemsize: Reg | int) -> Reg:
    """It is negative if a size is, or if the tensor is too large to address."""
    return b.call(defined("bytes_of"), I64, word(rank), shape, word(itemsize))


def with_data(b: Block, head_bytes: Reg, size: Reg) -> tuple[Reg, Reg]:
    """Return one block for `free`, or null, and where `size` aligned bytes start after its head."""
    total = b.select(b.compare("slt", size, 0), _MOST_BYTES, b.add(size, head_bytes))
    block = b.call("malloc", PTR, b.add(total, CACHE_LINE))
    end = b.offset(block, head_bytes)
    padding = b.binary("and", b.sub(0, b.convert("ptrtoint", end, "i64")), CACHE_LINE - 1)
    return block, b.offset(end, padding)


def new_tensor(b: Block, rank: Reg | int, shape: Reg, itemsize: int) -> Reg:
    """Return one with no references yet, or null."""
    return b.call(defined("new_tensor"), PTR, word(rank), shape, word(itemsize))


def assign(b: Block, slot: Reg, tensor: Reg) -> None:
    """Make a slot refer to another tensor, or to null. A tensor goes with its last reference."""
    b.call(defined("assign"), VOID, slot, tensor)


def reserve(b: Block, workspace: Reg, buffer: Workspace, size: Reg | int) -> Reg:
    """Return a buffer of at least this size, or null. If it grows, its content is lost."""
    return b.call(defined("reserve"), PTR, at(b, workspace, buffer), word(size))


def define_routines(module: HostModule) -> None:
    with module.define("bytes_of", I64, I64, PTR, I64) as f:
        top, (rank, shape, itemsize) = f.block, f.arguments
        exact = top.variable(itemsize)
        rough = top.variable(top.convert("uitofp", itemsize, "double"))
        with top.loop(0, rank) as (b, axis):
            size = b.word(shape, axis)
            with b.when(b.compare("slt", size, 0)) as negative:
                f.leave(negative, -1)
            exact.set(b, b.mul(exact.get(b), size))
            rough.set(b, b.mul(rough.get(b), b.convert("sitofp", size, "double")))
        fits = top.compare("olt", rough.get(top), constant(_MOST_BYTES, _DOUBLE))
        f.leave(top, top.select(fits, exact.get(top), -1))

    with module.define("new_tensor", PTR, I64, PTR, I64) as f:
        top, (rank, shape, itemsize) = f.block, f.arguments
        head = top.mul(top.add(rank, len(Tensor)), 8)
        tensor, data = with_data(top, head, bytes_of(top, rank, shape, itemsize))
        with top.when(is_set(top, tensor)) as b:
            sizes = at(b, tensor, len(Tensor))
            copy(b, sizes, shape, b.mul(rank, 8))
            write(b, tensor, 0, 0, data, rank, sizes)
        f.leave(top, tensor)

    with module.define("assign", VOID, PTR, PTR) as f:
        top, (slot, new) = f.block, f.arguments
        old = top.load(PTR, slot)
        top.store(new, slot)
        with top.when(is_set(top, new)) as b:
            b.store(b.add(b.load(I64, new), 1), new)
        with top.when(is_set(top, old)) as b:
            b.store(left := b.sub(b.load(I64, old), 1), old)
            with b.when(b.compare("eq", left, 0)) as last:
                holds_items = last.compare("eq", last.word(old, Tensor.rank), SEQUENCE)
                count = last.select(holds_items, last.word(old, Tensor.shape), 0)
                with last.loop(0, count) as (each, number):
                    assign(each, at(each, each.word(old, Tensor.data, PTR), number), NULL)
                last.call("free", VOID, old)

    with module.define("reserve", PTR, PTR, I64) as f:
        top, (buffer, size) = f.block, f.arguments
        with top.when(top.compare("sge", size, top.word(buffer, 1))) as b:
            module.free_pages(b, b.load(PTR, buffer))
            # Inputs that grow a little with each call should not each get new pages.
            spare = b.binary("lshr", b.word(buffer, 1), 3)
            capacity = b.add(b.add(size, spare), CACHE_LINE)
            memory = module.pages(b, capacity)
            write(b, buffer, 0, memory, b.select(is_null(b, memory), word(0), capacity))
        f.leave(top, top.load(PTR, buffer))


@contextmanager
def _locked(module: HostModule, b: Block, instance: Reg) -> Iterator[Reg]:
    """Yield the head of the list of workspaces. The lock is held for a few instructions."""
    lock = at(b, instance, Instance.lock)
    with b.repeat() as (attempt, again):
        is_held = is_set(attempt, attempt.emit(I64, f"atomicrmw xchg {lock}, i64 1 acquire"))
        again.set(attempt, is_held)
        with attempt.when(is_held) as wait:
            wait.call(module.system.yield_thread, I32)
    yield at(b, instance, Instance.workspaces)
    b.emit(VOID, f"store atomic i64 0, {lock} release, align 8")


def begin_call(f: Function, make_output: Reg = NULL, context: Reg = NULL) -> None:
    """Give a function its `CallState`."""
    f.call = f.block.allocate(8 * CallState.message + MESSAGE_BYTES)
    write(f.block, f.call, 0, NULL, NULL, make_output, context, 0)


def borrow_workspace(f: Function, instance: Reg) -> None:
    """Give the function's call a workspace until it ends."""
    top = f.block
    write(top, f.call, CallState.instance, instance)
    with _locked(f.module, top, instance) as head:
        write(top, f.call, CallState.workspace, first := top.load(PTR, head))
        with top.when(is_set(top, first)) as b:
            b.store(b.word(first, Workspace.next), head)
    with top.when(is_null(top, first)) as b:
        new = f.need(b, b.call("calloc", PTR, word(Workspace.words), word(8)))
        write(b, f.call, CallState.workspace, new)
    workspace = top.word(f.call, CallState.workspace, PTR)
    f.need(top, reserve(top, workspace, Workspace.scratch, SCRATCH_BYTES))
    with top.when(is_null(top, top.word(workspace, Workspace.zeros, PTR))) as b:
        clear(b, f.need(b, reserve(b, workspace, Workspace.zeros, ZERO_BYTES)), ZERO_BYTES)

    end = f.cleanup
    used, owner = (
        end.word(f.call, field, PTR) for field in (CallState.workspace, CallState.instance)
    )
    with end.when(is_set(end, used)) as b, _locked(f.module, b, owner) as head:
        write(b, used, Workspace.next, b.load(PTR, head))
        b.store(used, head)


def free_workspaces(module: HostModule, outer: Block, instance: Reg) -> None:
    head = at(outer, instance, Instance.workspaces)
    with outer.repeat() as (attempt, again):
        again.set(attempt, is_set(attempt, workspace := attempt.load(PTR, head)))
        with attempt.when(again.get(attempt)) as b:
            b.store(b.word(workspace, Workspace.next), head)
            for buffer in _BUFFERS:
                module.free_pages(b, b.word(workspace, buffer, PTR))
            b.call("free", VOID, workspace)
