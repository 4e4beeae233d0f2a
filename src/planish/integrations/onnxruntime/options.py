"""The options of sessions and of runs. Most tune what planish does not have."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from planish.errors import InputError
from planish.integrations.onnxruntime.missing import Partial


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(kw_only=True)
class SessionOptions(Partial):
    """Only `intra_op_num_threads` has an effect."""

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


@dataclass(kw_only=True)
class RunOptions(Partial):
    """Only `terminate` has an effect: while it is set, no run starts."""

    terminate: bool = False
    log_severity_level: int = -1

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Do nothing."""


def set_default_logger_severity(severity: int) -> None:
    """Do nothing: planish writes no log."""
