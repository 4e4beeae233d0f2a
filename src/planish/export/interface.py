"""Generates the C library's public functions: open, run, close, error and the ports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from planish.backends.cpu.codegen.llvm import I32, I64, PTR, VOID, Block, Reg
from planish.executable.cpu import abi
from planish.executable.cpu.target import Target
from planish.executable.signature import Port
from planish.export import dlpack, memory, processor
from planish.export.abi import LASTING, MESSAGE_BYTES, CallState, Instance, Result, Tensor
from planish.export.dlpack import Field
from planish.export.module import (
    NULL,
    Function,
    HostModule,
    at,
    clear,
    defined,
    is_null,
    is_set,
    literal,
    word,
    write,
)
from planish.ir.dtypes import DType

_LEVEL = len(Instance)
_HANDLES = _LEVEL + 1
"""A program is an `Instance`, then the number of its level, and then its threads' handles."""


class Linked(NamedTuple):
    """A variant's place in the library."""

    driver: str
    image: str | None
    """Symbols."""
    tables: int
    """An offset in the data."""


class Level(NamedTuple):
    target: Target
    worker: str | None
    variants: Sequence[Linked]


class Interface:
    """`levels` has the best first. `prefix` and `data` are those of the `toolchain.Library`."""

    def __init__(
        self, module: HostModule, name: str, levels: Sequence[Level], prefix: str, data: str
    ) -> None:
        self._module, self._name, self._levels, self._prefix = module, name, levels, prefix
        self._data = self._symbol(data)
        self._error = module.data(
            f"internal thread_local global [{MESSAGE_BYTES} x i8] zeroinitializer"
        )

    def define(self, inputs: Sequence[Port], outputs: Sequence[Port], *, is_complete: bool) -> None:
        """`is_complete` says that the model refuses whatever suits none of the variants."""
        module, name = self._module, self._name
        with module.define(f"{name}_error", PTR, is_public=True) as f:
            f.leave(f.block, self._error)
        self._define_ports("input", inputs)
        self._define_ports("output", outputs)
        self._define_make_output(outputs)
        with module.define(f"{name}_open", I32, I32, PTR, is_public=True) as f:
            self._open(f)
        with module.define(f"{name}_run", I32, PTR, PTR, PTR, is_public=True) as f:
            self._run(f, inputs, len(outputs), is_complete)
        with module.define(f"{name}_close", VOID, PTR, is_public=True) as f:
            [program] = f.arguments
            with f.block.when(is_set(f.block, program)) as b:
                _close(module, b, program)

    def _symbol(self, name: str | None) -> Reg:
        return self._module.data("external hidden constant i8", name) if name else NULL

    def _define_ports(self, side: str, ports: Sequence[Port]) -> None:
        module = self._module
        with module.define(f"{self._name}_{side}", PTR, I32, is_public=True) as f:
            for number, port in enumerate(ports):
                sizes = [size if isinstance(size, int) else -1 for size in port.shape or ()]
                rank = -1 if port.shape is None else len(sizes)
                kind = dlpack.data_type(_dtype(port))
                fields = f"{module.text(port.name)}, i32 {kind}, i32 {rank}, {module.words(sizes)}"
                found = module.data(f"private constant {{ptr, i32, i32, ptr}} {{{fields}}}")
                with f.block.when(f.block.compare("eq", f.arguments[0], number)) as b:
                    f.leave(b, found)

    def _report(self, f: Function) -> Reg:
        """End a function by keeping its message. Return whether it failed."""
        end = f.cleanup
        result = end.word(f.call, CallState.result)
        assert f.result
        f.result.set(end, end.convert("trunc", result, "i32"))
        with end.when(failed := is_set(end, result)) as b:
            self._module.print(
                b, self._error, MESSAGE_BYTES, "%s", at(b, f.call, CallState.message)
            )
        return failed

    # Opening

    def _open(self, f: Function) -> None:
        top, (asked, place) = f.block, f.arguments
        memory.begin_call(f)
        f.fail_if(top, is_null(top, place), Result.invalid_input, "program is NULL")
        top.store(NULL, place)
        message = "threads is %d, expected 0 or more"
        f.fail_if(top, top.compare("slt", asked, 0), Result.invalid_input, message, asked)
        level, worker = self._choose_level(f)
        threads = top.variable(top.convert("sext", asked, "i64"))
        with top.when(top.compare("eq", asked, 0)) as b:
            threads.set(b, f.module.usable_cores(b))
        wanted = top.intrinsic("smin", threads.get(top), abi.MOST_THREADS)

        program = f.need(top, top.call("calloc", PTR, word(_HANDLES + abi.MOST_THREADS), word(8)))
        write(top, f.call, CallState.instance, program)
        pool = f.need(top, f.module.pages(top, word(abi.POOL_BYTES)))
        clear(top, pool, abi.POOL_BYTES)
        write(top, program, Instance.pool, pool, 1)
        write(top, program, _LEVEL, level)
        with top.loop(1, top.select(is_null(top, worker), word(1), wanted)) as (b, number):
            seat = _seat(b, pool, number)
            scratch = f.need(b, f.module.pages(b, word(abi.SCRATCH_BYTES)))
            write(b, seat, abi.NUMBER, number)
            write(b, seat, abi.SCRATCH, scratch)
            handle, semaphore = at(b, program, b.add(number, _HANDLES)), at(b, seat, abi.SEMAPHORE)
            started = f.module.start_thread(b, handle, worker, seat, semaphore)
            with b.either(started) as (more, enough):
                write(more, program, Instance.threads, more.add(number, 1))
                # As in Python, a process that may have no more threads makes do with fewer.
                f.module.free_pages(enough, scratch)
                enough.store(program, place)
                f.leave(enough)
        top.store(program, place)
        with f.cleanup.when(self._report(f)) as b:
            b.call(defined(f"{self._name}_close"), VOID, b.word(f.call, CallState.instance, PTR))

    def _choose_level(self, f: Function) -> tuple[Reg, Reg]:
        """Return the number of the best level that runs here, and its worker."""
        top = f.block
        chosen, worker, missing = top.variable(word(-1)), top.variable(NULL), top.variable(NULL)
        for number, level in enumerate(self._levels):
            with top.when(top.compare("slt", chosen.get(top), 0)) as b:
                missing.set(b, processor.missing_feature(f.module, b, level.target, self._prefix))
                chosen.set(b, b.select(is_null(b, missing.get(b)), word(number), -1))
                worker.set(b, self._symbol(level.worker))
        lacks, message = missing.get(top), "this processor lacks %s, which the library needs"
        f.fail_if(top, is_set(top, lacks), Result.unsupported_processor, message, lacks)
        return chosen.get(top), worker.get(top)

    # Running

    def _define_make_output(self, ports: Sequence[Port]) -> None:
        """An output is one block, so its deleter is `free` and it may outlive the library."""
        dtypes = [*map(_dtype, ports)]
        tables = [
            [dtype.itemsize for dtype in dtypes],
            [dlpack.data_type(dtype) << 32 for dtype in dtypes],
            [dlpack.IS_PADDED * (dtype.bits < 8 and dtype is not DType.bool) for dtype in dtypes],
        ]
        with self._module.define("make_output", PTR, PTR, I64, I64, PTR) as f:
            b, (f.call, number, rank, shape) = f.block, f.arguments
            itemsize, kind, flags = (b.word(f.module.words(table), number) for table in tables)
            head = b.mul(b.add(b.mul(rank, 2), dlpack.MANAGED_WORDS), 8)
            block, data = memory.with_data(b, head, memory.bytes_of(b, rank, shape, itemsize))
            sizes = at(b, f.need(b, block), dlpack.MANAGED_WORDS)
            strides, stride = at(b, sizes, rank), b.variable(word(1))
            with b.loop(0, rank) as (each, back):
                axis = each.sub(each.sub(rank, 1), back)
                write(each, sizes, axis, size := each.word(shape, axis))
                write(each, strides, axis, stride.get(each))
                stride.set(each, each.mul(stride.get(each), size))
            tensor = data, dlpack.CPU, b.add(kind, rank), sizes, strides, 0
            write(b, block, 0, dlpack.VERSION, NULL, f.module.address_of_free(b), flags, *tensor)
            write(b, b.word(f.call, CallState.context, PTR), number, block)
            f.leave(b, data)

    def _run(
        self, f: Function, ports: Sequence[Port], output_count: int, is_complete: bool
    ) -> None:
        top, (program, given, outputs) = f.block, f.arguments
        memory.begin_call(f, defined("make_output"), outputs)
        f.fail_if(top, is_null(top, outputs), Result.invalid_input, "outputs is NULL")
        clear(top, outputs, 8 * output_count)
        f.fail_if(top, is_null(top, program), Result.invalid_input, "program is NULL")
        if ports:
            f.fail_if(top, is_null(top, given), Result.invalid_input, "inputs is NULL")
        inputs = top.allocate(8 * len(Tensor) * len(ports))
        for number, port in enumerate(ports):
            tensor = _accept(f, at(top, given, number * len(Field)), port)
            write(top, inputs, number * len(Tensor), *tensor)
        memory.borrow_workspace(f, program)
        data = top.load(PTR, self._data)
        for number, level in enumerate(self._levels):
            with top.when(top.compare("eq", top.word(program, _LEVEL), number)) as b:
                # The first variant is the likeliest, so its reason is the one to report.
                for variant in (*level.variants, *level.variants[: len(level.variants) > 1]):
                    write(b, f.call, CallState.result, Result.ok)
                    places = self._symbol(variant.image), b.offset(data, variant.tables), data
                    b.call(defined(variant.driver), VOID, f.call, inputs, *places)
                    result = b.word(f.call, CallState.result)
                    with b.when(b.compare("ne", result, Result.not_compiled)) as done:
                        f.leave(done)
        if is_complete:
            write(top, f.call, CallState.result, Result.invalid_input)
        end = f.cleanup
        has_outputs = end.binary("and", self._report(f), is_set(end, outputs))
        with end.when(has_outputs) as failed, failed.loop(0, output_count) as (b, output):
            b.call("free", VOID, b.word(outputs, output, PTR))
            write(b, outputs, output, NULL)


def _dtype(port: Port) -> DType:
    assert port.dtype is not None
    return DType.of(port.dtype)


def _accept(f: Function, given: Reg, port: Port) -> tuple[Reg | int, ...]:
    """Check a DLTensor against its port, and return the words of a `Tensor`."""
    top, dtype = f.block, _dtype(port)

    def refuse(b: Block, condition: Reg, message: str, *shown: Reg) -> None:
        message = f"input {literal(repr(port.name))} {message}"
        f.fail_if(b, condition, Result.invalid_input, message, *shown)

    device = top.load(I32, at(top, given, Field.device))
    is_far = [top.compare("ne", device, kind) for kind in (dlpack.CPU, dlpack.PINNED)]
    refuse(top, top.binary("and", *is_far), "has device type %d, expected kDLCPU", device)
    both = top.word(given, Field.rank_and_type)
    rank = top.convert("sext", top.convert("trunc", both, "i32"), "i64")
    kind = top.binary("lshr", both, 32)
    parts = [top.binary("and", top.binary("lshr", kind, n), 0xFF) for n in (0, 8)]
    wanted = dlpack.data_type(dtype)
    message = f"has dtype {{%lld, %lld, %lld}}, expected {dtype}"
    message += f" {{{wanted & 0xFF}, {wanted >> 8 & 0xFF}, 1}}"
    refuse(top, top.compare("ne", kind, wanted), message, *parts, top.binary("lshr", kind, 16))
    if port.shape is None:
        refuse(top, top.compare("slt", rank, 0), "has rank %lld", rank)
    else:
        count = len(port.shape)
        refuse(top, top.compare("ne", rank, count), f"has rank %lld, expected {count}", rank)
    data, shape, strides = (
        top.word(given, x, PTR) for x in (Field.data, Field.shape, Field.strides)
    )
    refuse(top, top.binary("and", is_null(top, shape), is_set(top, rank)), "has no shape")
    for axis, size in enumerate(port.shape or ()):
        if isinstance(size, int):
            message, found = f"has size %lld on axis {axis}, expected {size}", top.word(shape, axis)
            refuse(top, top.compare("ne", found, size), message, found)
    total = memory.bytes_of(top, rank, shape, dtype.itemsize)
    refuse(top, top.compare("slt", total, 0), "has a size that is negative or too large")
    with top.when(is_set(top, total)) as some:
        refuse(some, is_null(some, data), "has no data")
        stride = some.variable(word(1))
        with some.loop(0, some.select(is_null(some, strides), word(0), rank)) as (b, back):
            place = b.sub(b.sub(rank, 1), back)
            length, differs = (
                b.word(shape, place),
                b.compare("ne", b.word(strides, place), stride.get(b)),
            )
            refuse(b, b.binary("and", differs, b.compare("ne", length, 1)), "is not contiguous")
            stride.set(b, b.mul(stride.get(b), length))
    return LASTING, top.offset(data, top.word(given, Field.byte_offset)), rank, shape


def _seat(b: Block, pool: Reg, number: Reg) -> Reg:
    return at(b, pool, b.add(b.mul(number, abi.LINE), abi.SEATS))


def _close(module: HostModule, outer: Block, program: Reg) -> None:
    pool, threads = outer.word(program, Instance.pool, PTR), outer.word(program, Instance.threads)
    with outer.loop(1, threads) as (b, number):
        seat = _seat(b, pool, number)
        b.emit(VOID, f"store atomic i64 1, {at(b, seat, abi.STOP)} release, align 8")
        module.wake(b, at(b, seat, abi.SEMAPHORE))
    with outer.loop(1, threads) as (b, number):
        seat = _seat(b, pool, number)
        module.join_thread(b, at(b, program, b.add(number, _HANDLES)), at(b, seat, abi.SEMAPHORE))
        module.free_pages(b, b.word(seat, abi.SCRATCH, PTR))
    memory.free_workspaces(module, outer, program)
    module.free_pages(outer, pool)
    outer.call("free", VOID, program)
