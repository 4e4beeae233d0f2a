"""Generates the plug-in's `compute`, which takes a call from ONNX Runtime to a part's driver."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator

from planish.backends.cpu.codegen.llvm import I32, I64, PTR, VOID, Block, Reg, Type, constant
from planish.executable.cpu.abi import CACHE_LINE
from planish.export import memory
from planish.export.abi import LASTING, CallState, Instance, Result, Tensor
from planish.export.module import (
    NULL,
    Function,
    HostModule,
    array,
    at,
    copy,
    defined,
    is_null,
    is_set,
    word,
    write,
)
from planish.integrations.onnxruntime.provider.api import Api, Code

SPARE_WORDS = 32
"""Zeros after a structure, which read as absent members of a later version."""
_MOST_ATTEMPTS = 5
"""A variant that was just compiled can be evicted by another thread before it has run."""


class Part(enum.IntEnum):
    """An `OrtNodeComputeInfo`, and what a run of it needs."""

    version = 0
    create_state = 1
    compute = 2
    release_state = 3
    api = SPARE_WORDS
    inputs = enum.auto()
    """The address of their count, and then of the place of each among the fused node's."""
    variants = enum.auto()
    """The address of their count, and then of each one's driver, image and tables."""
    running = enum.auto()
    """How many calls may be reading the variants."""
    instance = enum.auto()
    """From here: an `Instance`."""


PART_WORDS = Part.instance + len(Instance)


class _Context(enum.IntEnum):
    """What a call shares with its `make_output`."""

    api = 0
    kernel = 1
    status = 2
    count = 3
    inputs = 4
    lengths = 5
    """The address of each input's count of bytes."""
    overlaps = 6
    """Whether the driver was stopped because an output is bound to an input's memory."""
    copies = 7
    """Of all the inputs, for the next attempt."""


def call_api(b: Block, api: Reg, function: Api, *arguments: Reg) -> Reg:
    return b.call(b.word(api, function, PTR), PTR, *arguments)


def define_compute(module: HostModule, specialise: Callable[[Block, Reg, Reg], Reg]) -> None:
    """`specialise` takes a part and its inputs, and returns a status."""
    with module.define("make_output", PTR, PTR, I64, I64, PTR) as f:
        _make_output(f)
    with module.define("compute", PTR, PTR, PTR, PTR) as f:
        top, (part, _, kernel) = f.block, f.arguments
        api = top.word(part, Part.api, PTR)
        context = array(top, api, kernel, *[0] * (len(_Context) - 2))
        memory.begin_call(f, defined("make_output"), context)
        inputs = _read_inputs(f, top.word(part, Part.inputs, PTR))
        memory.borrow_workspace(f, at(top, part, Part.instance))
        with top.loop(0, _MOST_ATTEMPTS) as (attempt, _):
            _try_variants(attempt, f.call, part, inputs)
            overlaps = is_set(attempt, attempt.word(context, _Context.overlaps))
            with attempt.either(overlaps) as (bound, b):
                _copy_inputs(f, bound)
                result = b.word(f.call, CallState.result)
                with b.when(b.compare("ne", result, Result.not_compiled)) as done:
                    f.leave(done)
                _check(f, b, specialise(b, part, inputs))
        _finish(f)


def _place(f: Function, b: Block, field: _Context) -> Reg:
    return at(b, b.word(f.call, CallState.context, PTR), field)


def _field(f: Function, b: Block, field: _Context, kind: Type = PTR) -> Reg:
    return b.load(kind, _place(f, b, field))


def _call(f: Function, b: Block, function: Api, *arguments: Reg) -> Reg:
    return call_api(b, _field(f, b, _Context.api), function, *arguments)


def _check(f: Function, outer: Block, status: Reg) -> None:
    with outer.when(is_set(outer, status), is_rare=True) as b:
        b.store(status, _place(f, b, _Context.status))
        write(b, f.call, CallState.result, Result.run_failed)
        f.leave(b)


def _get(f: Function, b: Block, function: Api, *arguments: Reg, result: Type = PTR) -> Reg:
    _check(f, b, _call(f, b, function, *arguments, found := array(b, NULL)))
    return b.load(result, found)


def _read_inputs(f: Function, places: Reg) -> Reg:
    top = f.block
    count, kernel = top.word(places, 0), _field(f, top, _Context.kernel)
    inputs = top.emit(PTR, f"alloca [{len(Tensor)} x i64], {count}")
    lengths = top.emit(PTR, f"alloca i64, {count}")
    write(top, _place(f, top, _Context.count), 0, count, inputs, lengths)
    with top.loop(0, count) as (b, number):
        value = _get(f, b, Api.KernelContext_GetInput, kernel, b.word(places, b.add(number, 1)))
        write(b, lengths, number, _get(f, b, Api.GetTensorSizeInBytes, value, result=I64))
        data, info = (_get(f, b, x, value) for x in (Api.GetTensorData, Api.GetTensorTypeAndShape))
        rank = _get(f, b, Api.GetDimensionsCount, info, result=I64)
        shape = b.emit(PTR, f"alloca i64, {rank}")
        _check(f, b, _call(f, b, Api.GetDimensions, info, shape, rank))
        _call(f, b, Api.ReleaseTensorTypeAndShapeInfo, info)
        write(b, inputs, b.mul(number, len(Tensor)), LASTING, data, rank, shape)
    return inputs


def _each_input(f: Function, outer: Block) -> Iterator[tuple[Block, Reg, Reg]]:
    """Loop over the place of each one's address, and its count of bytes."""
    inputs, lengths = (_field(f, outer, x) for x in (_Context.inputs, _Context.lengths))
    with outer.loop(0, _field(f, outer, _Context.count, I64)) as (b, number):
        tensor = at(b, inputs, b.mul(number, len(Tensor)))
        yield b, at(b, tensor, Tensor.data), b.word(lengths, number)


def _make_output(f: Function) -> None:
    """Kernels would overwrite an input that they still read, so that stops the driver."""
    top, (f.call, number, rank, shape) = f.block, f.arguments
    kernel = _field(f, top, _Context.kernel)
    value = _get(f, top, Api.KernelContext_GetOutput, kernel, number, shape, rank)
    data = _get(f, top, Api.GetTensorMutableData, value)
    start = top.convert("ptrtoint", data, "i64")
    end = top.add(start, _get(f, top, Api.GetTensorSizeInBytes, value, result=I64))
    for b, place, length in _each_input(f, top):
        other = b.load(I64, place)
        first, last = (
            b.intrinsic("umax", start, other),
            b.intrinsic("umin", end, b.add(other, length)),
        )
        with b.when(b.compare("ult", first, last), is_rare=True) as shared:
            shared.store(word(1), _place(f, shared, _Context.overlaps))
            write(shared, f.call, CallState.result, Result.run_failed)
    f.leave(top, data)


def _copy_inputs(f: Function, outer: Block) -> None:
    def padded(b: Block, length: Reg) -> Reg:
        return b.binary("and", b.add(length, CACHE_LINE - 1), -CACHE_LINE)

    total = outer.variable(word(0))
    for b, _, length in _each_input(f, outer):
        total.set(b, b.add(total.get(b), padded(b, length)))
    copies = f.need(outer, f.module.pages(outer, total.get(outer)))
    write(outer, _place(f, outer, _Context.overlaps), 0, 0, copies)
    free = outer.variable(copies)
    for b, place, length in _each_input(f, outer):
        copy(b, free.get(b), b.load(PTR, place), length)
        b.store(free.get(b), place)
        free.set(b, b.offset(free.get(b), padded(b, length)))


def _try_variants(outer: Block, call: Reg, part: Reg, inputs: Reg) -> None:
    running, listed = at(outer, part, Part.running), at(outer, part, Part.variants)
    write(outer, call, CallState.result, Result.not_compiled, 0)
    outer.emit(I64, f"atomicrmw add {running}, i64 1 seq_cst")
    variants = outer.emit(PTR, f"load atomic ptr, {listed} seq_cst, align 8")
    with (
        outer.loop(0, outer.word(variants, 0)) as (each, number),
        each.when(each.compare("eq", each.word(call, CallState.result), Result.not_compiled)) as b,
    ):
        variant = at(b, variants, b.mul(number, 3))
        driver, image, tables = (b.word(variant, n, PTR) for n in (1, 2, 3))
        write(b, call, CallState.result, Result.ok)
        b.call(driver, VOID, call, inputs, image, tables, NULL)
    outer.emit(I64, f"atomicrmw sub {running}, i64 1 seq_cst")


def _finish(f: Function) -> None:
    """Return ONNX Runtime's own status if there is one, or else make one of a failure."""
    end = f.cleanup
    assert f.result
    f.module.free_pages(end, _field(f, end, _Context.copies))
    result, status = end.word(f.call, CallState.result), _field(f, end, _Context.status)
    f.result.set(end, status)
    with end.when(end.binary("and", is_set(end, result), is_null(end, status))) as b:
        is_argument = b.compare("ule", result, Result.run_failed)
        code = b.select(is_argument, constant(Code.invalid_argument, I32), Code.fail)
        f.result.set(b, _call(f, b, Api.CreateStatus, code, at(b, f.call, CallState.message)))
