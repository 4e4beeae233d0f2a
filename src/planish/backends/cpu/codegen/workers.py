"""Keeps the processes that run LLVM, and replaces those that die."""

from __future__ import annotations

import atexit
import os
import subprocess

import llvmlite

from planish.backends.cpu.codegen import worker
from planish.errors import PlanishError
from planish.system.forks import at_fork, no_fork
from planish.system.host import host
from planish.system.interpreter import python_executable

_MOST_DEATHS = 3


class _Worker:
    def __init__(self, python: str) -> None:
        # Without `site` it starts sooner; it is told where llvmlite is instead.
        home = os.path.dirname(os.path.dirname(llvmlite.__file__))
        with no_fork:  # Popen waits for a pipe to close, which a forked child would hold open.
            self.process = subprocess.Popen(
                [python, "-S", "-P", worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": home},
                **host.DETACHED,  # Ctrl-C is for the caller, which may want to go on.
            )

    def compile(self, request: bytes) -> bytes:
        assert self.process.stdin is not None and self.process.stdout is not None
        try:
            worker.send(self.process.stdin, request)
        except OSError:  # It has gone. Windows calls that an invalid argument.
            return b""
        return worker.receive(self.process.stdout)


idle: list[_Worker] = []
"""They leave by themselves after a while."""


def start() -> _Worker | None:
    """Return None where there is no Python to start, as in a frozen application."""
    python = python_executable()
    try:
        return _Worker(python) if python and os.path.isfile(worker.__file__) else None
    except OSError:
        return None


class Compilation:
    """One caller's requests, which it may abandon."""

    def __init__(self) -> None:
        self._busy: set[_Worker] = set()
        self._is_abandoned = False

    def compile(self, request: bytes) -> bytes:
        deaths = 0
        while deaths < _MOST_DEATHS:
            try:
                chosen, is_new = idle.pop(), False
            except IndexError:
                if (started := start()) is None:
                    return _compile_here(request)
                chosen, is_new = started, True
            self._busy.add(chosen)
            code = b"" if self._is_abandoned else chosen.compile(request)
            self._busy.discard(chosen)
            if code:
                idle.append(chosen)
                return code
            complaint = chosen.process.communicate()[1].decode(errors="replace")
            if self._is_abandoned:
                return b""
            if host.crash_of(chosen.process.returncode):
                raise RuntimeError(f"LLVM could not compile a kernel:\n{complaint}")
            if is_new and chosen.process.returncode >= 0:
                return _compile_here(request)  # It could not start, or raised what this will.
            deaths += is_new
        raise PlanishError("the processes that run LLVM keep being killed; memory may be short")

    def abandon(self) -> None:
        """Kill the busy workers, or Python would not exit until LLVM had finished."""
        self._is_abandoned = True
        for each in self._busy.copy():
            each.process.kill()


def _compile_here(request: bytes) -> bytes:
    with no_fork:
        return worker.object_code(request)


@atexit.register
def _stop() -> None:
    while idle:
        idle.pop().process.kill()


at_fork(after_in_child=idle.clear)
