"""The part of ONNX Runtime's Python interface that runs a model."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from planish.backends.device import open_device
from planish.compiler import compile
from planish.errors import DeviceError, InputError
from planish.frontends.onnx.source import OnnxSource
from planish.ir.dtypes import Container, DType
from planish.ir.signature import Port

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_GPU_PROVIDERS = (
    _CUDA,
    "MIGraphXExecutionProvider",
    "ROCMExecutionProvider",
    "TensorrtExecutionProvider",
)

_ELEMENT_NAMES = {
    None: "undefined",
    DType.float4_e2m1fn: "float4e2m1",
    DType.float6_e2m3fn: "float6e2m3",
    DType.float6_e3m2fn: "float6e3m2",
    DType.float8_e8m0fnu: "float8e8m0",
    DType.float32: "float",
    DType.float64: "double",
}

_CONTAINER_TYPES = {
    Container.sequence: "seq({})",
    Container.optional: "optional({})",
    Container.integer_map: "map(int64,{})",
    Container.string_map: "map(string,{})",
}

Provider = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only `intra_op_num_threads` has an effect; the rest tune what planish does not have."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_profiling: bool = False
    log_severity_level: int = -1
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InputError(f"the options have no entry {key!r}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Do nothing: the code that is compiled serves every size."""


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    domain: str = ""
    version: int = 0
    description: str = ""
    graph_name: str = ""
    graph_description: str = ""
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def get_available_providers() -> list[str]:
    """Return the providers that a session can use here, the fastest first."""
    try:
        open_device("cuda")
    except DeviceError:
        return [_CPU]
    return [_CUDA, _CPU]


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`, and takes that library's options too."""

    def __init__(
        self,
        path_or_bytes: object,
        sess_options: Any = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **unused: Any,
    ) -> None:
        self._model = path_or_bytes
        self._options = sess_options or SessionOptions()
        self.set_providers(providers, provider_options)

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Compile the model for the first provider that is available, or else for the CPU."""
        device, self._providers = _first_available(providers or (), provider_options)
        threads = self._options.intra_op_num_threads or None
        self._program = compile(self._model, device, threads=threads)
        source = self._program._source
        self._ports = {port.name: port for port in (*source.inputs, *source.overridable)}
        self._output_names = [port.name for port in source.outputs]
        self._metadata = ModelMetadata(**source.about if isinstance(source, OnnxSource) else {})

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Return the outputs that are named, or with None all of them."""
        if isinstance(input_feed, Mapping):
            input_feed = {
                name: fed if isinstance(fed, np.ndarray) else _converted(fed, self._ports.get(name))
                for name, fed in input_feed.items()
            }
        results = self._program.run(input_feed)
        try:
            return [results[name] for name in output_names or self._output_names]
        except KeyError as error:
            raise InputError(f"unknown output {error}; the model has {list(results)}") from None

    def get_inputs(self) -> list[NodeArg]:
        return [*map(_node_arg, self._program.inputs)]

    def get_outputs(self) -> list[NodeArg]:
        return [*map(_node_arg, self._program.outputs)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [*map(_node_arg, self._program._source.overridable)]

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {name: dict(options) for name, options in self._providers.items()}

    def get_session_options(self) -> Any:
        return self._options

    def disable_fallback(self) -> None:
        """Do nothing: a run that fails is never tried again on another provider."""


def _first_available(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None
) -> tuple[str, dict[str, Mapping[str, Any]]]:
    """Return a device, and the providers in use with their options."""
    if isinstance(providers, str) or (options and len(options) != len(providers)):
        raise InputError("providers must be a list, and provider_options one of the same length")
    for place, provider in enumerate(providers):
        given = options[place] if options else {}
        name, settings = (provider, given) if isinstance(provider, str) else provider
        if name == _CPU:
            break
        try:
            if name not in _GPU_PROVIDERS:
                raise DeviceError("planish has none like it")
            device = f"cuda:{settings.get('device_id', 0)}"
            open_device(device)
        except DeviceError as error:
            warnings.warn(f"provider {name!r} is not available: {error}", stacklevel=4)
        else:
            return device, {name: settings, _CPU: {}}
    return "cpu", {_CPU: {}}


def _converted(fed: Any, port: Port | None) -> Any:
    """ONNX Runtime also takes nested lists for a tensor, and its own OrtValues."""
    if type(fed).__name__ == "OrtValue":
        return fed.numpy()
    if port is None or port.containers or not isinstance(fed, list | tuple):
        return fed
    try:
        return np.array(fed, port.dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"input {port.name!r} is not a tensor of {port.dtype}: {error}") from None


def _node_arg(port: Port) -> NodeArg:
    dtype = None if port.dtype is None else DType.of(port.dtype)
    described = f"tensor({_ELEMENT_NAMES.get(dtype, str(dtype).replace('_', ''))})"
    for container in reversed(port.containers):
        described = _CONTAINER_TYPES[container].format(described)
    is_tensor = set(port.containers) <= {Container.optional}
    return NodeArg(port.name, described, list(port.shape or ()) if is_tensor else [])
