"""The plug-in's Python half: it builds the library, and answers ONNX Runtime when it compiles."""

from __future__ import annotations

import atexit
import ctypes
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_size_t, c_void_p
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from planish.errors import DeviceError, InputError, PlanishError
from planish.executable.cpu.target import host_target
from planish.export import systems, toolchain
from planish.frontends.onnx.model import Model
from planish.integrations.onnxruntime.provider import initializers, native
from planish.integrations.onnxruntime.provider.api import NAME, VERSION, Api, Code, EpApi, Runtime
from planish.integrations.onnxruntime.provider.graphs import GraphReader
from planish.integrations.onnxruntime.provider.part import CompiledPart
from planish.integrations.onnxruntime.provider.partition import claims_in
from planish.jit.collector import collector_paused
from planish.runtime.cpu.device import CpuDevice
from planish.system.cache import Cache, key_of
from planish.system.floating_point import default_floating_point
from planish.system.host import host
from planish.system.versions import version_of

_CPU = 0
"""Of `OrtHardwareDeviceType`."""
_OPTIONS = "threads", "precision", "quantize"
_starting = threading.Lock()


def execution_provider_library() -> str:
    """Return a path for `onnxruntime.register_execution_provider_library`, in this process.

    It needs ONNX Runtime 1.23 or later. Its device has the `ep_name` "PlanishExecutionProvider".
    """
    with _starting:
        return str(_plugin().path)


@cache
def _plugin() -> _Plugin:
    if not host.LIBRARY_SUFFIX:
        raise DeviceError("the execution provider for ONNX Runtime is only for Linux and Windows")
    plugin = _Plugin()
    # ONNX Runtime may be running a part while Python ends, so nothing of it may be freed then.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(plugin))
    with suppress(ImportError):
        import onnxruntime

        initializers.mark_from_now_on(onnxruntime.SessionOptions)
    return plugin


def _library() -> bytes:
    module = systems.new_module(target := host_target())
    native.define_library(module, version_of("planish"))
    kept, key = Cache("cpu"), key_of("provider", target.triple, str(module))
    if not (content := kept.get(key)):
        tools = toolchain.find_tools("the execution provider")
        with TemporaryDirectory(prefix="planish-") as folder:
            path = Path(folder, f"planish_provider{host.LIBRARY_SUFFIX}")
            systems.new_library(tools, path.parent, target, path.stem).link(module, path)
            kept.put(key, content := path.read_bytes())
    return content


def _words(address: int, count: int) -> Any:
    return (c_size_t * count).from_address(address)


class _Provider:
    """What one session has asked for."""

    def __init__(self, options: dict[str, str], *, sees_weights: bool) -> None:
        self.sees_weights = sees_weights
        for name in options.keys() - _OPTIONS:
            raise InputError(f"unknown option {name!r}; expected one of {', '.join(_OPTIONS)}")
        threads = options.pop("threads", "0")
        if not threads.isdecimal():
            raise InputError(f"threads must be a whole number, not {threads!r}")
        self.device, self.options = CpuDevice(int(threads)), options
        self.claimed: dict[str, Model] = {}
        """The parts of the graph that it last looked at, by the names of the values they make."""


class _Plugin:
    """Each method that is named after a `native.Hook` takes that function's words."""

    def __init__(self) -> None:
        self.path = host.library_file(_library())
        self._library = ctypes.CDLL(str(self.path))
        self._objects: dict[int, Any] = {}
        """Providers and parts, by the addresses of their structures."""
        self._callbacks = [self._callback(getattr(self, hook.name)) for hook in native.Hook]
        hooks = (c_void_p * len(native.Hook)).in_dll(self._library, "planish_hooks")
        hooks[:] = [ctypes.cast(each, c_void_p).value for each in self._callbacks]
        atexit.register(ctypes.memset, hooks, 0, ctypes.sizeof(hooks))

    def _callback(self, method: Callable[..., None]) -> Any:
        def guarded(*words: int) -> int | None:
            try:
                method(*words)
            except BaseException as error:  # Nothing may be raised through ONNX Runtime.
                code = Code.provider_failed if isinstance(error, Exception) else Code.fail
                code = Code.invalid_argument if isinstance(error, InputError) else code
                message = str(error) if isinstance(error, PlanishError) else repr(error)
                return self._runtime.status(code, f"planish: {message}")
            return None

        count = len(inspect.signature(method).parameters)
        return ctypes.CFUNCTYPE(c_void_p, *[c_size_t] * count)(guarded)

    def _new(self, kind: str) -> int:
        function = self._library[f"planish_new_{kind}"]
        function.restype = c_void_p
        if not (address := function()):
            raise MemoryError
        return int(address)

    def attach(self, base: int, factories: int, capacity: int, count: int) -> None:
        self._runtime = runtime = Runtime(base)
        if runtime.version < VERSION:
            raise DeviceError(f"it needs ONNX Runtime 1.{VERSION} or later, not {runtime.release}")
        if capacity:
            _words(factories, 1)[0], _words(count, 1)[0] = self._new("factory"), 1

    def supported_devices(
        self, factory: int, devices: int, count: int, found: int, capacity: int, found_count: int
    ) -> None:
        runtime = self._runtime
        kinds = {
            x: runtime.plain(Api.HardwareDevice_Type, x, result=ctypes.c_int)
            for x in _words(devices, count)
        }
        cpus = [device for device, kind in kinds.items() if kind == _CPU][: min(capacity, 1)]
        made = [runtime.get(EpApi.CreateEpDevice, factory, cpu, None, None) for cpu in cpus]
        _words(found, len(made))[:], _words(found_count, 1)[0] = made, len(made)

    def create_provider(
        self, factory: int, devices: int, notes: int, count: int, session: int, log: int, made: int
    ) -> None:
        entries, own = self._runtime.config_entries(session), f"ep.{NAME.lower()}."
        options = {key.removeprefix(own): x for key, x in entries.items() if key.startswith(own)}
        provider = _Provider(options, sees_weights=initializers.MARK not in entries)
        _words(made, 1)[0] = address = self._new("provider")
        self._objects[address] = provider

    def capability(self, address: int, graph: int, support: int) -> None:
        if not self._objects[address].sees_weights:
            return
        with collector_paused(), default_floating_point():
            claims = claims_in(self._runtime, graph)
        self._objects[address].claimed = {
            port.name: claim.model for claim in claims for port in claim.model.graph.outputs
        }
        # OrtNodeFusionOptions: the version, and that ONNX Runtime may drop its copy of the weights.
        options = (ctypes.c_uint32 * 16)(VERSION, 1)
        for handles, _ in claims:
            nodes = (c_size_t * len(handles))(*handles)
            self._runtime.call(
                EpApi.EpGraphSupportInfo_AddNodesToFuse, support, nodes, len(nodes), options
            )

    def compile(
        self, address: int, graphs: int, nodes: int, count: int, made: int, contexts: int
    ) -> None:
        provider, parts = self._objects[address], []
        claimed, provider.claimed = provider.claimed, {}
        for graph, node in zip(_words(graphs, count), _words(nodes, count), strict=True):
            reader = GraphReader(self._runtime, graph)
            inputs, outputs = (
                reader.names(x, node) for x in (Api.Node_GetInputs, Api.Node_GetOutputs)
            )
            model = claimed[outputs[0]]
            parts.append(CompiledPart(model, inputs, outputs, provider.device, provider.options))
        for number, part in enumerate(parts):
            _words(made, count)[number] = structure = self._new("part")
            part.attach(structure, self._runtime.table)
            self._objects[structure] = part

    def specialise(self, address: int, inputs: int) -> None:
        self._objects[address].specialise(inputs)

    def forget(self, address: int) -> None:
        self._objects.pop(address, None)
