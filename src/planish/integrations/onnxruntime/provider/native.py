"""Generates the plug-in library: all that ONNX Runtime calls in a run, or after Python has ended.

The rest is in Python, behind the library's `planish_hooks`. Each structure below starts with the
members of ONNX Runtime's, in its version 23. Every member takes a word.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

from planish.backends.cpu.codegen.llvm import I32, I64, PTR, VOID, Block, Reg, Type, constant
from planish.export import memory
from planish.export.abi import LASTING, CallState, Instance, Result, Tensor
from planish.export.module import (
    NULL,
    Function,
    HostModule,
    array,
    at,
    defined,
    is_null,
    is_set,
    word,
    write,
)
from planish.integrations.onnxruntime.provider.api import NAME, VERSION, Api, Code

_MOST_ATTEMPTS = 4
"""A variant that was just compiled can be evicted by another thread before it has run."""
_SPARE_WORDS = 32
"""Zeros after a structure, which read as absent members of a later version."""


class Hook(enum.IntEnum):
    """Python's functions. Each returns a status, and all are null once Python is ending."""

    attach = 0
    supported_devices = 1
    create_provider = 2
    capability = 3
    compile = 4
    specialise = 5
    forget = 6


class Part(enum.IntEnum):
    """An `OrtNodeComputeInfo`, and what a run of it needs."""

    version = 0
    create_state = 1
    compute = 2
    release_state = 3
    api = _SPARE_WORDS
    inputs = enum.auto()
    """The address of their count, and then of the place of each among the fused node's."""
    variants = enum.auto()
    """The address of their count, and then of each one's driver, image and tables."""
    running = enum.auto()
    """How many calls may be reading the variants."""
    instance = enum.auto()
    """From here: an `Instance`."""


PART_WORDS = Part.instance + len(Instance)


def define_library(module: HostModule, version: str) -> None:
    memory.define_routines(module)
    _Library(module).define(version)


class _Library:
    def __init__(self, module: HostModule) -> None:
        self._module = module
        self._hooks = module.data(f"global [{len(Hook)} x ptr] zeroinitializer", "planish_hooks")

    def _hook(self, b: Block, hook: Hook, *arguments: Reg) -> Reg:
        """Return its status, or null if it is not there."""
        function, status = b.word(self._hooks, hook, PTR), b.variable(NULL)
        with b.when(is_set(b, function)) as present:
            status.set(present, present.call(function, PTR, *arguments))
        return status.get(b)

    def _forwarding(self, hook: Hook, count: int) -> Reg:
        with self._module.define(hook.name, PTR, *[PTR] * count) as f:
            f.leave(f.block, self._hook(f.block, hook, *f.arguments))
        return defined(hook.name)

    def _giving(self, result: Reg = NULL, *, cleared: int | None = None) -> Reg:
        """Define a function with a constant result, which writes null to its argument `cleared`."""
        name, parameters = self._module.fresh(), [PTR] * (0 if cleared is None else cleared + 1)
        with self._module.define(name, result.type, *parameters) as f:
            if parameters:
                f.block.store(NULL, f.arguments[-1])
            f.leave(f.block, result)
        return defined(name)

    def _structure(self, members: Sequence[Reg], size: int) -> Reg:
        words = [f"ptr inttoptr (i64 {VERSION} to ptr)", *map(str, members)]
        listed = ", ".join(words + [str(NULL)] * (size - len(words)))
        return self._module.data(f"private constant [{size} x ptr] [{listed}]")

    def define(self, version: str) -> None:
        module, nothing = self._module, self._giving()
        name = self._giving(module.text(NAME))
        self._define_releases()
        self._define_make_output()
        with module.define("compute", PTR, PTR, PTR, PTR) as f:
            self._compute(f)
        # OrtEp: GetName, GetCapability, Compile and ReleaseNodeComputeInfos. The rest is optional.
        claiming = self._forwarding(Hook.capability, 3), self._forwarding(Hook.compile, 6)
        self._define_new("provider", [name, *claiming, defined("release_parts")], _SPARE_WORDS)
        self._define_new("part", [self._giving(cleared=2), defined("compute"), nothing], PART_WORDS)
        members = {
            "GetName": name,
            "GetVendor": self._giving(module.text("planish")),
            "GetSupportedDevices": self._forwarding(Hook.supported_devices, 6),
            "CreateEp": self._forwarding(Hook.create_provider, 7),
            "ReleaseEp": defined("release_provider"),
            "GetVendorId": self._giving(constant(0, I32)),
            "GetVersion": self._giving(module.text(version)),
            "ValidateCompiledModelCompatibilityInfo": NULL,
            "CreateAllocator": self._giving(cleared=3),
            "ReleaseAllocator": nothing,
            "CreateDataTransfer": self._giving(cleared=1),
            "IsStreamAware": self._giving(constant(0, Type("i8"))),
            "CreateSyncStreamForDevice": self._giving(cleared=3),
        }
        self._define_new("factory", [*members.values()], _SPARE_WORDS)
        with module.define("CreateEpFactories", PTR, *[PTR] * 6, is_public=True) as f:
            top, (_, base, _, factories, capacity, count) = f.block, f.arguments
            top.store(word(0), count)
            with top.when(is_null(top, top.word(self._hooks, Hook.attach, PTR))) as b:
                api = b.call(b.load(PTR, base), PTR, constant(1, I32))
                message = "only the process that called planish.execution_provider_library() can"
                f.leave(b, _status(b, api, Code.fail, module.text(f"{message} use this library")))
            f.leave(top, self._hook(top, Hook.attach, base, factories, capacity, count))
        with module.define("ReleaseEpFactory", PTR, PTR, is_public=True) as f:
            f.block.call("free", VOID, *f.arguments)

    def _define_new(self, kind: str, members: Sequence[Reg], size: int) -> None:
        """Python makes each structure through one of these, since it may have to outlive Python."""
        with self._module.define(f"planish_new_{kind}", PTR, is_public=True) as f:
            new = f.block.call("malloc", PTR, word(8 * size))
            with f.block.when(is_set(f.block, new)) as b:
                b.call("memcpy", PTR, new, self._structure(members, size), word(8 * size))
            f.leave(f.block, new)

    def _define_releases(self) -> None:
        with self._module.define("release_provider", VOID, PTR, PTR) as f:
            self._hook(f.block, Hook.forget, f.arguments[1])
            f.block.call("free", VOID, f.arguments[1])
        with self._module.define("release_parts", VOID, PTR, PTR, I64) as f:
            _, parts, count = f.arguments
            with f.block.loop(0, count) as (b, number):
                self._hook(b, Hook.forget, part := b.word(parts, number, PTR))
                memory.free_workspaces(self._module, b, at(b, part, Part.instance))
                b.call("free", VOID, part)

    def _define_make_output(self) -> None:
        """The call's context is the API, the kernel's context, and a place for a status."""
        with self._module.define("make_output", PTR, PTR, I64, I64, PTR) as f:
            top, (call, number, rank, shape) = f.block, f.arguments
            context, found = top.word(call, CallState.context, PTR), array(top, NULL)
            api, kernel = top.word(context, 0, PTR), top.word(context, 1, PTR)

            def get(function: Api, *arguments: Reg) -> Reg:
                write(top, context, 2, status := _api(top, api, function, *arguments, found))
                with top.when(is_set(top, status), is_rare=True) as b:
                    write(b, call, CallState.result, Result.run_failed)
                    f.leave(b)
                return top.load(PTR, found)

            value = get(Api.KernelContext_GetOutput, kernel, number, shape, rank)
            f.leave(top, get(Api.GetTensorMutableData, value))

    def _compute(self, f: Function) -> None:
        top, (part, _, kernel) = f.block, f.arguments
        api = top.word(part, Part.api, PTR)
        context = array(top, api, kernel, NULL)
        memory.begin_call(f, defined("make_output"), context)

        def check(outer: Block, status: Reg) -> None:
            with outer.when(is_set(outer, status), is_rare=True) as b:
                write(b, context, 2, status)
                f.leave(b)

        def get(b: Block, function: Api, *arguments: Reg, result: Type = PTR) -> Reg:
            check(b, _api(b, api, function, *arguments, found := array(b, NULL)))
            return b.load(result, found)

        places = top.word(part, Part.inputs, PTR)
        count = top.word(places, 0)
        inputs = top.emit(PTR, f"alloca [{len(Tensor)} x i64], {count}")
        with top.loop(0, count) as (b, number):
            value = get(b, Api.KernelContext_GetInput, kernel, b.word(places, b.add(number, 1)))
            data, info = get(b, Api.GetTensorData, value), get(b, Api.GetTensorTypeAndShape, value)
            rank = get(b, Api.GetDimensionsCount, info, result=I64)
            shape = b.emit(PTR, f"alloca i64, {rank}")
            check(b, _api(b, api, Api.GetDimensions, info, shape, rank))
            _api(b, api, Api.ReleaseTensorTypeAndShapeInfo, info)
            write(b, inputs, b.mul(number, len(Tensor)), LASTING, data, rank, shape)
        memory.borrow_workspace(f, at(top, part, Part.instance))
        with top.loop(0, _MOST_ATTEMPTS) as (attempt, _):
            _try_variants(attempt, f.call, part, inputs)
            result = attempt.word(f.call, CallState.result)
            with attempt.when(attempt.compare("ne", result, Result.not_compiled)) as done:
                f.leave(done)
            check(attempt, self._hook(attempt, Hook.specialise, part, inputs))

        end = f.cleanup
        assert f.result
        result, status = end.word(f.call, CallState.result), end.word(context, 2, PTR)
        f.result.set(end, status)
        with end.when(end.binary("and", is_set(end, result), is_null(end, status))) as b:
            is_argument = b.compare("ule", result, Result.run_failed)
            code = b.select(is_argument, constant(Code.invalid_argument, I32), Code.fail)
            f.result.set(
                b,
                _api(
                    b,
                    b.word(context, 0, PTR),
                    Api.CreateStatus,
                    code,
                    at(b, f.call, CallState.message),
                ),
            )


def _try_variants(outer: Block, call: Reg, part: Reg, inputs: Reg) -> None:
    running = at(outer, part, Part.running)
    write(outer, call, CallState.result, Result.not_compiled, 0)
    outer.emit(I64, f"atomicrmw add {running}, i64 1 seq_cst")
    variants = outer.emit(
        PTR, f"load atomic ptr, {at(outer, part, Part.variants)} seq_cst, align 8"
    )
    with (
        outer.loop(0, outer.word(variants, 0)) as (each, number),
        each.when(each.compare("eq", each.word(call, CallState.result), Result.not_compiled)) as b,
    ):
        driver, image, tables = (
            b.word(at(b, variants, b.mul(number, 3)), n, PTR) for n in (1, 2, 3)
        )
        write(b, call, CallState.result, Result.ok)
        b.call(driver, VOID, call, inputs, image, tables, NULL)
    outer.emit(I64, f"atomicrmw sub {running}, i64 1 seq_cst")


def _api(b: Block, api: Reg, function: Api, *arguments: Reg) -> Reg:
    return b.call(b.word(api, function, PTR), PTR, *arguments)


def _status(b: Block, api: Reg, code: Code, message: Reg) -> Reg:
    return _api(b, api, Api.CreateStatus, constant(code, I32), message)
