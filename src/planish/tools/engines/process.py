"""Runs an engine in a child process, which isolates its crashes, memory and threads."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from planish.executable.signature import Feeds
from planish.frontends.formats import framework_of
from planish.system.versions import version_of
from planish.tools.engines.catalogue import ENGINES
from planish.tools.engines.job import EngineError, Job, Result

_LONGEST_REASON = 400


class EngineProcess:
    """Whatever goes wrong with a reference is an EngineError. Use it in a `with`."""

    def __init__(self, name: str, environment: Mapping[str, str] | None = None) -> None:
        self.name, self._engine = name, ENGINES[name]
        if not self._engine.is_installed:
            raise EngineError(f"{name} is not installed; try: pip install {self._engine.package}")
        self.version = version_of(self._engine.package)
        self.optimiser_failure: str | None = None
        """Why its optimisations are off. They stay so."""
        self.startup_seconds = 0.0
        self._environment = {"PYTHONPATH": os.pathsep.join(sys.path), **(environment or {})}
        self._child: _Child | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child is not None:
            self._child.stop()
            self._child = None

    def run(self, job: Job, feeds: Feeds) -> Result:
        """Load a model and run it once. If that fails, try again with optimisations off."""
        if self._engine.package != "planish" and framework_of(job.model) == "saved":
            raise EngineError(f"{self.name} cannot run a saved program")
        if job.optimise and self._engine.has_optimiser and self.optimiser_failure is None:
            try:
                return self._load(job, feeds)
            except EngineError as failure:
                result = self._load(replace(job, optimise=False), feeds)
                self.optimiser_failure = f"{failure}; it ran with its optimisations off"
                return result
        return self._load(replace(job, optimise=False), feeds)

    def time(self, seconds: float) -> list[float]:
        """Return the latencies of repeating the last run for about so long."""
        latencies: list[float] = self._ask("time", seconds)
        return latencies

    def peak_bytes(self) -> int:
        return int(self._ask("peak_bytes"))

    def _load(self, job: Job, feeds: Feeds) -> Result:
        answer: tuple[Result, float] = self._ask("load", self.name, job, dict(feeds))
        result, self.startup_seconds = answer
        return result

    def _ask(self, method: str, *arguments: Any) -> Any:
        child = self._child = self._child or _Child(self._environment)
        try:
            answer, error = child.ask((method, arguments))
        except (EOFError, OSError, pickle.UnpicklingError):
            answer, error = None, RuntimeError(child.last_words())
            self.__exit__()
        if error is None:
            return answer
        if self.name == "planish":
            raise error
        reason = " ".join(str(error).split())[:_LONGEST_REASON]
        raise EngineError(f"{self.name} could not run the model: {reason}")


class _Child:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "planish.tools.engines.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **environment},
        )

    def ask(self, request: object) -> Any:
        pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def last_words(self) -> str:
        code = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return ": ".join([f"its process crashed ({cause})", *lines[-1:]])

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()
