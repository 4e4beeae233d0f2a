"""An instruction set, as data. Every kernel is generated from this description."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from planish.ir.dtypes import DType


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    converts_float16: bool

    @staticmethod
    def describe(triple: str, cpu: str, features: str) -> Target:
        """`features` is LLVM's list, such as "+avx2,+fma"."""
        has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
        if not triple.startswith("x86_64"):
            return Target(triple, cpu, features, 16, 32, converts_float16=True)
        vector_bytes, registers = (
            (64, 32) if "avx512vl" in has else (32 if "avx" in has else 16, 16)
        )
        return Target(triple, cpu, features, vector_bytes, registers, "f16c" in has)

    def lanes(self, dtype: DType = DType.float32) -> int:
        return self.vector_bytes // dtype.itemsize


@cache
def host_target() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target.describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def usable_cores() -> int:
    """Return how many threads CPU affinity and the cgroup's quota allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(allowed or 1, _cgroup_quota(Path("/sys/fs/cgroup")))))


def _cgroup_quota(root: Path) -> float:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / name).read_text() for name in files).split())
        except (OSError, ValueError):  # No such cgroup version, or a quota of "max".
            continue
        if quota > 0:
            return quota / period
    return math.inf
