"""How many processors this process may use."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Return how many physical cores CPU affinity, every enclosing cgroup's quota and Ray allow."""
    return max(1, math.ceil(min([_physical_cores(root), *_quotas(root), *_grant()])))


def _physical_cores(root: Path) -> int:
    """Hyperthreads share a core's matmul units, so a second one adds waiting and little speed."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(root / siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})


def _grant() -> Iterator[int]:
    """Ray gives each task or actor a number of cores, and trusts it to use no more."""
    ray = sys.modules.get("ray")
    if ray is not None and hasattr(ray, "is_initialized") and ray.is_initialized():
        context = ray.get_runtime_context()
        if context.worker.mode == ray.WORKER_MODE:
            yield int(context.get_assigned_resources().get("CPU", 1))


def _quotas(root: Path) -> Iterator[float]:
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may be told its whole path, yet have its own group mounted as the root.
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            words = " ".join(_read(root / mount / folder / file) for file in files).split()
            if len(words) == 2 and all(map(str.isdecimal, words)):  # No quota is "max" or -1.
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
