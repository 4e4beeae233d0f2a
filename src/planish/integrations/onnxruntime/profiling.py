"""A session's timings, in the Chrome trace format that ONNX Runtime writes."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from planish.errors import InputError
from planish.system.disk import replacing

_MOST_EVENTS = 1_000_000


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start_ns, self._origin = time.time_ns(), time.perf_counter()
        # The random part keeps apart the sessions that start in one second.
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(3).hex()}.json"
        self._events: list[dict[str, Any]] = []

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if len(self._events) < _MOST_EVENTS:
            self._events.append(
                {
                    "cat": "Session",
                    "name": name,
                    "ph": "X",
                    "pid": os.getpid(),
                    "tid": threading.get_native_id(),
                    "ts": round((start - self._origin) * 1e6),
                    "dur": round((time.perf_counter() - start) * 1e6),
                    "args": {},
                }
            )

    def write(self) -> str:
        try:
            with replacing(self._path) as file:
                file.write(json.dumps(self._events).encode())
        except OSError as error:
            raise InputError(f"cannot write the profile {self._path!r}: {error}") from None
        return self._path
