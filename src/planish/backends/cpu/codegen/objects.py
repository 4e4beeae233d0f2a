"""Turns LLVM source into object code, which comes from the cache or else from a worker."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import llvmlite

from planish import progress
from planish.backends.cpu.codegen import half, workers
from planish.backends.cpu.codegen.linker import link
from planish.executable.cpu.code import Image
from planish.executable.cpu.target import Target
from planish.system.cache import Cache, cache_folder, key_of
from planish.system.cores import usable_cores
from planish.system.targets import llvm_target

_WARM_WORKERS, _MOST_WORKERS = 2, 16
_SWITCH_SECONDS = 1e-4
_RECIPE = f"llvmlite {llvmlite.__version__}, recipe 2"
"""Part of each cache key. Change it when the worker compiles differently."""


def _object_code(key: str, source: str, target: Target, compilation: workers.Compilation) -> bytes:
    cache = Cache("cpu")
    code = cache.get(key)
    if code is None:
        triple, features = llvm_target(target.triple, target.features)
        code = compilation.compile("\n".join([triple, target.cpu, features, source]).encode())
        if code:
            cache.put(key, code)
    return code


def warm_up() -> None:
    """With no cache yet there is sure to be work, so let workers load LLVM meanwhile."""
    if not workers.idle and not (cache_folder() / "cpu").exists():
        started = (workers.start() for _ in range(min(usable_cores(), _WARM_WORKERS)))
        workers.idle.extend(filter(None, started))


def _completed(source: str, target: Target) -> str:
    lacks_half = target.triple.startswith("x86_64") and not target.has("f16c")
    return source + half.CONVERSIONS if lacks_half and "half" in source else source


def compile_all(sources: Iterable[str], target: Target) -> dict[str, bytes]:
    """Return each source's object code. Each is compiled while the next is made."""
    pending: dict[str, Future[bytes]] = {}
    compilation, code = workers.Compilation(), {}
    executor = ThreadPoolExecutor(min(usable_cores(), _MOST_WORKERS))
    # Or each step of a thread that feeds a worker waits 5 ms for the one that makes sources.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
    try:
        for source in sources:
            if source not in pending:
                whole = _completed(source, target)
                key = key_of(_RECIPE, target.triple, target.cpu, target.features, whole)
                pending[source] = executor.submit(_object_code, key, whole, target, compilation)
        for number, (source, future) in enumerate(pending.items(), 1):
            progress.report(f"compiling kernel {number} of {len(pending)}")
            code[source] = future.result()
    finally:
        if interval > _SWITCH_SECONDS:
            sys.setswitchinterval(interval)
        executor.shutdown(wait=False, cancel_futures=True)
        compilation.abandon()
    return code


def compile_function(source: str, target: Target) -> tuple[Image, int]:
    """Return an image of one function, and its offset there."""
    [code] = compile_all([source], target).values()
    image, offsets = link([code], target)
    return image, offsets[code]
