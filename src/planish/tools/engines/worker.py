"""Serves the requests of an `EngineProcess`, in its child process."""

from __future__ import annotations

import re
import resource
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

from planish.errors import PlanishError
from planish.executable.signature import Feeds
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
        """On Linux `getrusage` would count what the parent held when it started this process."""
        status = Path("/proc/self/status")
        peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
        return int(peak[1]) << 10 if peak else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def serve(parent: Connection) -> None:
    """Answer each request with a result and None, or None and an error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    worker = Worker()
    while True:
        try:
            method, arguments = parent.recv()
        except EOFError:
            return
        try:
            parent.send((getattr(worker, method)(*arguments), None))
        except PlanishError as error:
            parent.send((None, error))
        except Exception as error:  # An engine's own errors may not survive pickling.
            parent.send((None, RuntimeError(f"{type(error).__name__}: {error}".strip())))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
