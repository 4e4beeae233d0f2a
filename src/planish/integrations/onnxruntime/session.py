"""A program behind ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planish.errors import ExecutionError, InputError
from planish.executable.saved.archive import is_archive
from planish.executable.signature import Port, listed_names
from planish.integrations.onnxruntime.binding import IOBinding
from planish.integrations.onnxruntime.descriptions import (
    ModelMetadata,
    NodeArg,
    metadata_of,
    node_arg,
)
from planish.integrations.onnxruntime.missing import Partial
from planish.integrations.onnxruntime.options import SessionOptions
from planish.integrations.onnxruntime.providers import Provider, first_available
from planish.jit.compiler import compile
from planish.jit.loader import load


class InferenceSession(Partial):
    """Stands in for `onnxruntime.InferenceSession`, and takes that library's options too.

    Optimum and InsightFace read `_model_path`, `_providers` and `_provider_options`.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **unused: Any,
    ) -> None:
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model = path_or_bytes
        self._model_path = os.fsdecode(self._model) if is_path else None
        self._device: str | None = None
        self._options = SessionOptions() if sess_options is None else sess_options
        if not hasattr(self._options, "intra_op_num_threads"):
            raise InputError(f"sess_options must be SessionOptions, not {sess_options!r}")
        self.set_providers(providers, provider_options)

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Compile the model for the first provider that is available, or else for the CPU."""
        device, in_use = first_available(providers or (), provider_options)
        if device != self._device:
            opener = load if is_archive(self._model) else compile
            threads = max(self._options.intra_op_num_threads, 0) or None
            self._program, self._device = opener(self._model, device, threads=threads), device
        self._providers, self._provider_options = list(in_use), in_use
        source = self._program._source
        self._ports = {port.name: port for port in (*source.inputs, *source.overridable)}
        self._output_names = [port.name for port in source.outputs]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Return the outputs that are named, or with None all of them."""
        if getattr(run_options, "terminate", False):
            raise ExecutionError("the run's options say to terminate")
        if isinstance(input_feed, Mapping):
            input_feed = {
                name: fed if isinstance(fed, np.ndarray) else _converted(fed, self._ports.get(name))
                for name, fed in input_feed.items()
            }
        results = self._program.run(input_feed)
        try:
            return [results[name] for name in output_names or self._output_names]
        except (KeyError, TypeError, ValueError):
            names = listed_names(output_names, "output_names")
        for name in names:
            if name not in results:
                raise InputError(f"unknown output {name!r}; the model has {list(results)}")
        return [results[name] for name in names]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if not isinstance(iobinding, IOBinding) or not iobinding._outputs:
            raise InputError("expected a planish.IOBinding with at least one output bound")
        iobinding._deliver(self.run([*iobinding._outputs], iobinding._inputs, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return [*map(node_arg, self._program.inputs)]

    def get_outputs(self) -> list[NodeArg]:
        return [*map(node_arg, self._program.outputs)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [*map(node_arg, self._program._source.overridable)]

    def get_modelmeta(self) -> ModelMetadata:
        return metadata_of(self._program._source)

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {name: dict(options) for name, options in self._provider_options.items()}

    def get_session_options(self) -> Any:
        return self._options

    def disable_fallback(self) -> None:
        """Do nothing: a run that fails is never tried again on another provider."""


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
