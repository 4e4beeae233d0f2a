"""InferenceSession: ONNX Runtime's interface to a planish program."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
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
from planish.integrations.onnxruntime.models import with_options
from planish.integrations.onnxruntime.options import SessionOptions
from planish.integrations.onnxruntime.probes import Adapters, is_onnxruntime
from planish.integrations.onnxruntime.profiling import Profile
from planish.integrations.onnxruntime.providers import Provider, first_available
from planish.integrations.onnxruntime.values import OrtValue, content_of
from planish.ir.dtypes import Container
from planish.jit.compiler import compile
from planish.jit.loader import load
from planish.runtime.cancellation import cancelled_when

_TUNING_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
"""They concern ONNX Runtime's internals, and cannot change a result."""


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
        self._model_path = os.fsdecode(path_or_bytes) if is_path else None
        self._device: str | None = None
        self._options = SessionOptions() if sess_options is None else sess_options
        if not hasattr(self._options, "intra_op_num_threads"):
            raise InputError(f"sess_options must be SessionOptions, not {sess_options!r}")
        for name in unused.keys() - _TUNING_KEYWORDS:  # ONNX Runtime takes any keyword too.
            warnings.warn(f"InferenceSession has no argument {name!r}", stacklevel=2)
        self._adapters: Adapters | None = None
        self._workers: dict[int, Any] = {}
        """The executor of `run_async`, by process, for a forked child has none of its threads."""
        is_profiled = getattr(self._options, "enable_profiling", False)
        self._profile = Profile(self._options.profile_file_prefix) if is_profiled else None
        with self._profile.timing("session_initialization") if self._profile else nullcontext():
            self._model = with_options(path_or_bytes, self._options)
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
        self._strings = {
            port.name for port in source.inputs if port.dtype == object and not port.containers
        }

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Return the outputs that are named, or with None all of them."""
        if type(input_feed) is dict or isinstance(input_feed, Mapping):
            for fed in input_feed.values():
                if type(fed) is not np.ndarray:
                    input_feed = self._converted(input_feed)
                    break
        is_plain = run_options is None and self._profile is None
        try:
            if is_plain and output_names is None:
                return self._program._run(input_feed)
            if is_plain:
                results = self._program.run(input_feed)
            else:
                results = self._run_with_options(input_feed, run_options)
        except InputError:  # Only now, so that a call goes through its strings once.
            given = map(input_feed.get, self._strings) if isinstance(input_feed, Mapping) else ()
            if not any(isinstance(x, np.ndarray) and _has_other_objects(x) for x in given):
                raise
            return self.run(output_names, self._converted(input_feed), run_options)
        try:
            return [results[name] for name in output_names or self._output_names]
        except (KeyError, TypeError, ValueError):
            names = listed_names(output_names, "output_names")
        for name in names:
            if name not in results:
                raise InputError(f"unknown output {name!r}; the model has {list(results)}")
        return [results[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: object = None,
    ) -> list[OrtValue]:
        return [*map(OrtValue, self.run(output_names, input_dict_ort_values, run_options))]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: object = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error)`."""
        from concurrent.futures import ThreadPoolExecutor  # Slow to import.

        feeds = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # The caller is waiting for the callback.
                outputs, message = [], str(error) or type(error).__name__
            try:
                callback(outputs, user_data, message)
            except Exception as error:  # An executor would swallow it.
                sys.excepthook(type(error), error, error.__traceback__)

        self._workers.setdefault(os.getpid(), ThreadPoolExecutor()).submit(work)

    def end_profiling(self) -> str:
        """Write the times of the compile and of each run; return the file's name, or else ""."""
        path = self._profile.write() if self._profile else ""
        self._profile = None
        return path

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_ns if self._profile else 0

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if not isinstance(iobinding, IOBinding) or not iobinding._outputs:
            raise InputError("expected a planish.IOBinding with at least one output bound")
        if any("user_compute_stream" in each for each in self._provider_options.values()):
            iobinding.synchronize_inputs()  # That stream may still be writing them.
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

    def enable_fallback(self) -> None:
        """Do nothing: a run that fails is never tried again on another provider."""

    def _run_with_options(self, feeds: Mapping[str, Any], options: Any) -> dict[str, Any]:
        def is_terminated() -> bool:
            return bool(getattr(options, "terminate", False))

        if is_terminated():
            raise ExecutionError("the run's options say to terminate")
        if is_onnxruntime(options):
            self._adapters = self._adapters or Adapters(self._program._source.overridable)
            if adapted := self._adapters.feeds(options):
                feeds = {**feeds, **adapted}
        timing = self._profile.timing("model_run") if self._profile else nullcontext()
        with cancelled_when(is_terminated), timing:
            return self._program.run(feeds)

    def _converted(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """ONNX Runtime also takes OrtValues and nested lists, and skips an input that is None."""
        converted = {}
        for name, given in feeds.items():
            port, fed = self._ports.get(name), content_of(given)
            if fed is None and not (port and Container.optional in port.containers):
                continue
            if name in self._strings and isinstance(fed, np.ndarray | list | tuple):
                fed = _as_strings(fed)
            elif port and not port.containers and isinstance(fed, list | tuple):
                fed = _as_array(fed, port)
            converted[name] = fed
        return converted


def _has_other_objects(array: Any) -> bool:
    return bool(array.dtype.hasobject) and not all(isinstance(x, str | bytes) for x in array.flat)


def _as_strings(fed: Any) -> Any:
    """Any other object in a list or an object array, such as a table's NaN, stands for its text."""
    array = fed if isinstance(fed, np.ndarray) else np.array(fed, object)
    if not _has_other_objects(array):
        return array
    items = [x if isinstance(x, str | bytes) else str(x) for x in array.flat]
    return np.array(items, object).reshape(array.shape)


def _as_array(fed: Sequence[Any], port: Port) -> Any:
    try:
        return np.array(fed, port.dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"input {port.name!r} is not a tensor of {port.dtype}: {error}") from None
