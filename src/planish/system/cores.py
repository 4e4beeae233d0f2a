"""How many processors, and how much memory, this process may use."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from planish.system.host import host


def usable_cores(root: Path = Path("/")) -> int:
    """Return how many physical cores CPU affinity, every enclosing cgroup's quota and Ray allow."""
    return max(1, math.ceil(min([_physical_cores(root), *_quotas(root), *_grant()])))


def _physical_cores(root: Path) -> int:
    """Hyperthreads share a core's matmul units, so a second one adds waiting and little speed."""
    if sys.platform == "win32":
        return host.physical_cores()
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


def usable_memory(root: Path = Path("/")) -> int:
    """Return the machine's bytes, or fewer if an enclosing cgroup has a limit."""
    limits = _limits(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([host.physical_memory(), *(x for [x] in limits)])


def _quotas(root: Path) -> Iterator[float]:
    limits = _limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return (numbers[0] / numbers[1] for numbers in limits if len(numbers) == 2)


def _limits(root: Path, controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """Yield the numbers in these files of each enclosing cgroup that sets a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", v2
        elif controller in controllers.split(","):
            mount, files = f"sys/fs/cgroup/{controller}", v1
        else:
            continue
        # A container may be told its whole path, yet have its own group mounted as the root.
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            words = " ".join(_read(root / mount / folder / file) for file in files).split()
            if words and all(map(str.isdecimal, words)):  # No limit is "max" or -1.
                yield [*map(int, words)]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
