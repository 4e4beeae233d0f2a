"""Serves the requests of an `EngineProcess`, in its child process."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import time
from typing import BinaryIO

from planish.errors import PlanishError
from planish.executable.signature import Feeds
from planish.system.host import host
from planish.system.timing import rounds_for, seconds_of
from planish.tools.engines.catalogue import ENGINES
from planish.tools.engines.job import Job, Result

_FEWEST_CALLS = 2


class Worker:
    def load(self, engine: str, job: Job, feeds: Feeds) -> tuple[Result, float]:
        """Return the first result, and the seconds from the file to it."""
        self._session, self._feeds = None, feeds
        start = time.perf_counter()
        self._session = ENGINES[engine].open(job)
        return self._session(feeds), time.perf_counter() - start

    def time(self, seconds: float) -> list[float]:
        """Return the latency of each call in about so long. The first wakes threads and caches."""
        assert self._session is not None
        self._session(self._feeds)
        rounds = rounds_for(seconds, _FEWEST_CALLS)
        return [seconds_of(self._session, self._feeds) for _ in rounds]

    def peak_bytes(self) -> int:
        return host.peak_memory()


def serve(requests: BinaryIO, answers: BinaryIO) -> None:
    """Answer each request with a result and None, or None and an error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    host.quiet_crashes()
    worker = Worker()
    while True:
        try:
            method, arguments = pickle.load(requests)
        except EOFError:
            return
        try:
            answer = pickle.dumps((getattr(worker, method)(*arguments), None))
        except PlanishError as error:
            answer = pickle.dumps((None, error))
        except Exception as error:  # An engine's own errors may not survive pickling.
            answer = pickle.dumps((None, RuntimeError(f"{type(error).__name__}: {error}".strip())))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    with open(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # What an engine prints goes to the log.
        serve(sys.stdin.buffer, pipe)
