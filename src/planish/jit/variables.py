"""Holds a model's variables between calls. Each call is given them, and returns new ones."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from planish.ir.dtypes import Array
from planish.runtime.device import Device

Held = dict[str, Any]
"""The variables' present values, on the device."""


class Variables:
    def __init__(self, initial: Mapping[str, Array], device: Device) -> None:
        self.tensors = {name: device.upload(x) for name, x in initial.items()}
        self._device = device
        self._locks: dict[int, threading.Lock] = {}
        """By process, for a forked child must not wait for a thread that it lacks."""

    def update(self, call: Callable[[Held], list[Any]]) -> list[Any]:
        """Make a call whose last results are the new values. Calls take turns."""
        with self._lock():
            results = call(self.tensors)
            self.tensors = dict(zip(self.tensors, results[-len(self.tensors) :], strict=True))
        return results[: -len(self.tensors)]

    def snapshot(self) -> dict[str, Array]:
        with self._lock():
            return {name: self._device.download(x).copy() for name, x in self.tensors.items()}

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())
