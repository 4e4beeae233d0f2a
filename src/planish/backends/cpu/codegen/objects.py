"""From LLVM source to object code: from memory, else the cache, else a worker."""

from __future__ import annotations

import atexit
import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import llvmlite

from planish import progress
from planish.backends.cpu.codegen import half, worker
from planish.executable.cpu.target import Target
from planish.system.cache import Cache, cache_folder, key_of
from planish.system.cores import usable_cores
from planish.system.forks import no_fork

_WARM_WORKERS, _MOST_WORKERS = 2, 16
_SWITCH_SECONDS = 1e-4
_RECIPE = f"llvmlite {llvmlite.__version__}, recipe 2"
"""Part of each cache key. Change it when the worker compiles differently."""


class _Worker:
    def __init__(self) -> None:
        # Without `site` it starts sooner; it is told where llvmlite is instead.
        home = os.path.dirname(os.path.dirname(llvmlite.__file__))
        with no_fork:  # Popen waits for a pipe to close, which a forked child would hold open.
            self.process = subprocess.Popen(
                [sys.executable, "-S", "-P", worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": home},
                process_group=0,  # Ctrl-C is for the caller, which may want to go on.
            )

    def compile(self, request: bytes) -> bytes:
        assert self.process.stdin is not None and self.process.stdout is not None
        try:
            worker.send(self.process.stdin, request)
        except BrokenPipeError:
            return b""
        return worker.receive(self.process.stdout)

    def stop(self) -> str:
        """Return what it had to say."""
        return self.process.communicate()[1].decode(errors="replace")


class _Job:
    """The workers that are busy with one caller's sources."""

    def __init__(self) -> None:
        self.busy: set[_Worker] = set()
        self.is_abandoned = False

    def compile(self, chosen: _Worker, request: bytes) -> bytes:
        self.busy.add(chosen)
        try:
            return b"" if self.is_abandoned else chosen.compile(request)
        finally:
            self.busy.discard(chosen)

    def abandon(self) -> None:
        """Or Python would not exit until LLVM had finished."""
        self.is_abandoned = True
        for each in self.busy.copy():
            each.process.kill()


class _Workers:
    """The idle ones. They leave by themselves after a while."""

    def __init__(self) -> None:
        self.idle: list[_Worker] = []

    def compile(self, source: str, target: Target, job: _Job) -> bytes:
        request = "\n".join([target.triple, target.cpu, target.features, source]).encode()
        while True:
            try:
                chosen, is_new = self.idle.pop(), False
            except IndexError:
                chosen, is_new = _Worker(), True
            if code := job.compile(chosen, request):
                self.idle.append(chosen)
                return code
            complaint = chosen.stop()
            if is_new or job.is_abandoned:
                raise RuntimeError(f"LLVM could not compile a kernel:\n{complaint}")

    def stop(self) -> None:
        while self.idle:
            self.idle.pop().process.kill()


_workers = _Workers()
atexit.register(_workers.stop)
os.register_at_fork(after_in_child=_workers.idle.clear)

_compiled: dict[str, bytes] = {}


def _object_code(key: str, source: str, target: Target, job: _Job) -> bytes:
    cache = Cache("cpu")
    code = cache.get(key)
    if code is None:
        code = _workers.compile(source, target, job)
        cache.put(key, code)
    return code


def warm_up() -> None:
    """With no cache yet there is sure to be work, so let workers load LLVM meanwhile."""
    if not _workers.idle and not (cache_folder() / "cpu").exists():
        _workers.idle += [_Worker() for _ in range(min(usable_cores(), _WARM_WORKERS))]


def _completed(source: str, target: Target) -> str:
    lacks_half = target.triple.startswith("x86_64") and not target.has("f16c")
    return source + half.CONVERSIONS if lacks_half and "half" in source else source


def compile_all(sources: Iterable[str], target: Target) -> dict[str, bytes]:
    """Return each source's object code. Each is compiled while the next is made."""
    keys: dict[str, str] = {}
    pending: dict[str, Future[bytes]] = {}
    job = _Job()
    executor = ThreadPoolExecutor(min(usable_cores(), _MOST_WORKERS))
    # Or each step of a thread that feeds a worker waits 5 ms for the one that makes sources.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
    try:
        for source in sources:
            whole = _completed(source, target)
            key = keys[source] = key_of(_RECIPE, target.triple, target.cpu, target.features, whole)
            if key not in pending and key not in _compiled:
                pending[key] = executor.submit(_object_code, key, whole, target, job)
        for number, (key, future) in enumerate(pending.items(), 1):
            progress.report(f"compiling kernel {number} of {len(pending)}")
            _compiled[key] = future.result()
    finally:
        if interval > _SWITCH_SECONDS:
            sys.setswitchinterval(interval)
        executor.shutdown(wait=False, cancel_futures=True)
        job.abandon()
    return {source: _compiled[key] for source, key in keys.items()}
