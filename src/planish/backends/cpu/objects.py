"""From LLVM source to an address: through the cache, else a worker, and then the linker."""

from __future__ import annotations

import atexit
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from planish import progress
from planish.backends.cache import Cache, key_of
from planish.backends.cpu import abi, worker
from planish.backends.cpu.target import Target, usable_cores

_MOST_WORKERS = 16
_RECIPE = f"llvmlite {llvmlite.__version__}, recipe 1"
"""Part of each cache key. Change it when the worker compiles differently."""


class _Worker:
    def __init__(self) -> None:
        # Without `site` it starts sooner; it is told where llvmlite is instead.
        home = os.path.dirname(os.path.dirname(llvmlite.__file__))
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-P", worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": home},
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


class _Workers:
    """The idle ones. They leave by themselves after a while."""

    def __init__(self) -> None:
        self.idle: list[_Worker] = []

    def compile(self, source: str, target: Target) -> bytes:
        request = "\n".join([target.triple, target.cpu, target.features, source]).encode()
        while True:
            try:
                chosen, is_new = self.idle.pop(), False
            except IndexError:
                chosen, is_new = _Worker(), True
            if code := chosen.compile(request):
                self.idle.append(chosen)
                return code
            complaint = chosen.stop()
            if is_new:
                raise RuntimeError(f"LLVM could not compile a kernel:\n{complaint}")

    def stop(self) -> None:
        while self.idle:
            self.idle.pop().process.kill()


class _Linker:
    """Code stays linked for the life of the process, as a pool thread may be running it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.addresses: dict[str, int] = {}
        self._jit: Any = None

    def link(self, key: str, code: bytes) -> int:
        with self.lock:
            if key not in self.addresses:
                if self._jit is None:
                    llvm.initialize_native_target()
                    llvm.initialize_native_asmprinter()
                    self._jit = llvm.create_lljit_compiler(use_jit_link=True)
                library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
                linked = library.export_symbol(abi.KERNEL_NAME).link(self._jit, key)
                self.addresses[key] = linked[abi.KERNEL_NAME]
                linked.detach()
            return self.addresses[key]


_workers, _linker = _Workers(), _Linker()
atexit.register(_workers.stop)


def _after_fork() -> None:
    _workers.idle = []
    _linker.lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


def object_code(source: str, target: Target) -> bytes:
    cache, key = Cache("cpu"), _key(source, target)
    code = cache.get(key)
    if code is None:
        code = _workers.compile(source, target)
        cache.put(key, code)
    return code


def _key(source: str, target: Target) -> str:
    return key_of(_RECIPE, target.triple, target.cpu, target.features, source)


def load(sources: Iterable[str], target: Target) -> dict[str, int]:
    """Return the address of each source's function. Each is compiled while the next is made."""
    keys: dict[str, str] = {}
    pending: dict[str, Future[bytes]] = {}
    executor = ThreadPoolExecutor(min(usable_cores(), _MOST_WORKERS))
    try:
        for source in sources:
            key = keys[source] = _key(source, target)
            if key not in pending and key not in _linker.addresses:
                pending[key] = executor.submit(object_code, source, target)
        for number, (key, future) in enumerate(pending.items(), 1):
            progress.report(f"compiling kernel {number} of {len(pending)}")
            _linker.link(key, future.result())
    finally:
        executor.shutdown(cancel_futures=True)
    return {source: _linker.addresses[key] for source, key in keys.items()}
