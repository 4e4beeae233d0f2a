"""Runs the parts of a dataset on a Ray cluster, which need not share this machine's disk."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray

from planish.errors import DeviceError, ExecutionError, InputError, PlanishError
from planish.ir.dtypes import Array
from planish.jit.pickling import pack, unpack
from planish.jit.program import Program

_PARTS_PER_WORKER = 4
"""How many are under way. The ones that wait are also what makes an autoscaler add nodes."""
_PARTS_PER_COUNT = 64
"""How often the workers are counted again."""
_MOST_RETRIES = 10
_CONNECT_SECONDS = 20


@contextlib.contextmanager
def cluster(
    address: str, program: Program, device: str, threads: int | None, note: Callable[[str], None]
) -> Iterator[_Workers]:
    """With no address, join the cluster that Ray finds, or else start one on this machine.

    Each worker gets `threads` cores, and a GPU if the device is one.
    """
    if device not in ("cpu", "cuda"):
        raise InputError(f"on Ray the device is 'cpu' or 'cuda', not {device!r}")
    needs = {"CPU": threads or 1} | ({"GPU": 1} if device == "cuda" else {})
    try:
        if not (has_joined := _join(address or os.environ.get("RAY_ADDRESS"))):
            _start()
        if not _capacity(needs):
            wanted = " and ".join(f"{count} {kind}" for kind, count in needs.items())
            if not has_joined:
                raise DeviceError(f"a worker needs {wanted}, which this machine does not have")
            note(f"waiting for the cluster to get a node with {wanted}")
        yield _Workers(program, device, needs)
    finally:
        ray.shutdown()


def _join(address: str | None) -> bool:
    if address == "local":  # Ray's word for a new cluster.
        return False
    try:
        place = urlsplit(f"//{(address or '').removeprefix('ray://')}")
        if place.hostname and place.port:  # Ray would try a wrong address for many minutes.
            socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
        ray.init(address or "auto", logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        if address is None and isinstance(error, ConnectionError):
            return False
        raise DeviceError(f"cannot reach Ray at {address or 'auto'!r}: {error}") from None
    return True


def _start() -> None:
    """Start a cluster that listens on loopback alone, and speaks to nobody else."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        patch.dict(os.environ, quiet),
        # Ray read that variable when it was imported.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False, create=True),
        # With no dashboard and no statistics, this server would only ask which cloud it is in.
        patch("ray._private.node.Node.start_api_server", create=True),
    ):
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR)


class _Workers:
    def __init__(self, program: Program, device: str, needs: Mapping[str, int]) -> None:
        self._packed, self._device, self._needs = ray.put(pack(program.save)), device, needs
        self._task = ray.remote(
            num_cpus=needs["CPU"],
            num_gpus=needs.get("GPU", 0),
            max_calls=0,  # Or Ray would start a new process for each task that has a GPU.
            max_retries=_MOST_RETRIES,
        )(_run)

    def __call__(self, parts: Iterable[Any]) -> Iterator[Any]:
        """Yield `part.run(program)` for each, in order. Ray repeats those of a worker that dies."""
        tasks = (self._task.remote(self._packed, self._device, part) for part in parts)
        pending: deque[Any] = deque()
        for done in itertools.count():
            if done % _PARTS_PER_COUNT == 0:
                most = max(_capacity(self._needs), 1) * _PARTS_PER_WORKER
            pending.extend(itertools.islice(tasks, max(most - len(pending), 0)))
            if not pending:
                return
            yield _result(pending.popleft())


def _capacity(needs: Mapping[str, int]) -> int:
    """Return how many workers the nodes can hold now."""
    nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return sum(min(int(has.get(kind, 0)) // n for kind, n in needs.items()) for has in nodes)


def _run(packed: Array, device: str, part: Any) -> Any:
    return part.run(unpack(Program, packed, device))


def _result(task: Any) -> Any:
    try:
        return ray.get(task)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, PlanishError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise ExecutionError(f"Ray could not finish the job: {error}") from None
