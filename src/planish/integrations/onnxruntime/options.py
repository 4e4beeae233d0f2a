"""SessionOptions and RunOptions."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.integrations.onnxruntime.missing import Partial
from planish.integrations.onnxruntime.values import content_of, on_host
from planish.ir.dtypes import Array


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(kw_only=True, slots=True)
class SessionOptions(Partial):
    """The fields from `inter_op_num_threads` on tune ONNX Runtime's internals, and do nothing."""

    intra_op_num_threads: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: Any = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _shared: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _external: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _files: dict[str, memoryview] = field(default_factory=dict, init=False, repr=False)

    def add_initializer(self, name: str, value: Any) -> None:
        """Replace the initialiser of this name, in each model that has one, by an OrtValue."""
        self._shared[name] = _array_of(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Replace initialisers by OrtValues. Their files need not exist."""
        _check_lengths(names, values)
        self._external.update(zip(names, map(_array_of, values), strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Give the contents of a model's weights files."""
        _check_lengths(names, buffers, lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            contents = memoryview(buffer).cast("B")[:length].tobytes()
            self._files[os.path.normpath(name)] = memoryview(contents)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Do nothing: the code that is compiled serves every size."""


@dataclass(kw_only=True, slots=True)
class RunOptions(Partial):
    """While `terminate` is set, runs with these options stop with an error. The rest do nothing."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def config_entry(options: Any, key: str) -> str:
    """Return an entry of either library's SessionOptions, or "" if there is none."""
    try:
        return str(options.get_session_config_entry(key))
    except (AttributeError, InputError, RuntimeError):
        return ""


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise InputError(f"the options have no entry {key!r}")
    return entries[key]


def _array_of(value: Any) -> Array:
    """A copy, for a later compile must see the same weights as the first."""
    return np.array(on_host(content_of(value)))


def _check_lengths(*lists: Sequence[Any]) -> None:
    if len(lengths := {len(each) for each in lists}) > 1:
        raise InputError(f"the lists must have one length, not {sorted(lengths)}")


def set_default_logger_severity(severity: int) -> None:
    """Do nothing: planish writes no log."""
