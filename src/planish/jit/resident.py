"""Calls a program on state that is checked once, and not on every call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from planish.jit.program import Program
from planish.runtime.straight import Run

_REMEMBERED_SHAPES = 256


class Resident:
    """For one caller at a time, who owns the state and makes the other inputs as ports want them.

    The state is the program's last inputs, and its new values are the last outputs. Checking and
    placing the dozens of tensors of a KV cache would take a tenth of a small model's step.
    """

    def __init__(self, program: Program, state: Mapping[str, Any]) -> None:
        self._program, self.state = program, {**state}
        self._calls: dict[object, Run | None] = {}

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        """Take the other inputs, in the ports' order, and return the other outputs."""
        key = tuple([x.shape for x in feeds.values()])
        if key not in self._calls:
            if len(self._calls) >= _REMEMBERED_SHAPES:
                self._calls.clear()
            self._calls[key] = self._program._updating({**feeds, **self.state}, self.state.keys())
        if call := self._calls[key]:
            return call([*feeds.values()])[: -len(self.state)]
        results = self._program._run({**feeds, **self.state}, self.state)
        self.state = dict(zip(self.state, results[-len(self.state) :], strict=True))
        self._calls = {key: None}  # The others are for tensors that may have been replaced.
        return results[: -len(self.state)]
