"""Generates the plug-in library: all that ONNX Runtime calls in a run, or after Python has ended.

The rest is in Python, behind the library's `planish_hooks`. Each structure below starts with the
members of ONNX Runtime's, in its version 23. Every member takes a word.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

from planish.backends.cpu.codegen.llvm import I32, I64, PTR, VOID, Block, Reg, Type, constant
from planish.export import memory
from planish.export.module import (
    NULL,
    HostModule,
    at,
    defined,
    is_null,
    is_set,
    word,
)
from planish.integrations.onnxruntime.provider.api import NAME, VERSION, Api, Code
from planish.integrations.onnxruntime.provider.compute import (
    PART_WORDS,
    SPARE_WORDS,
    Part,
    call_api,
    define_compute,
)


class Hook(enum.IntEnum):
    """Python's functions. Each returns a status, and all are null once Python is ending."""

    attach = 0
    supported_devices = 1
    create_provider = 2
    capability = 3
    compile = 4
    specialise = 5
    forget = 6


def define_library(module: HostModule, version: str) -> None:
    memory.define_routines(module)
    _Library(module).define(version)


class _Library:
    def __init__(self, module: HostModule) -> None:
        self._module = module
        self._hooks = module.data(
            f"{module.exported}global [{len(Hook)} x ptr] zeroinitializer", "planish_hooks"
        )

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
        define_compute(module, lambda b, *words: self._hook(b, Hook.specialise, *words))
        # OrtEp: GetName, GetCapability, Compile and ReleaseNodeComputeInfos. The rest is optional.
        claiming = self._forwarding(Hook.capability, 3), self._forwarding(Hook.compile, 6)
        self._define_new("provider", [name, *claiming, defined("release_parts")], SPARE_WORDS)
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
        self._define_new("factory", [*members.values()], SPARE_WORDS)
        with module.define("CreateEpFactories", PTR, *[PTR] * 6, is_public=True) as f:
            top, (_, base, _, factories, capacity, count) = f.block, f.arguments
            top.store(word(0), count)
            with top.when(is_null(top, top.word(self._hooks, Hook.attach, PTR))) as b:
                api = b.call(b.load(PTR, base), PTR, constant(1, I32))
                message = "only the process that called planish.execution_provider_library() can"
                text = module.text(f"{message} use this library")
                f.leave(b, call_api(b, api, Api.CreateStatus, constant(Code.fail, I32), text))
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
