"""Compiles generated source with Triton, in parallel, into a cache on disk.

Run as a program, it is a worker: it fills the cache with the sources that it is sent.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import cuda, libdevice
from triton.runtime import JITFunction

from planish.backends.cache import Cache, cache_folder, key_of
from planish.backends.gpu import lanes
from planish.backends.gpu.target import Target
from planish.backends.gpu.writer import Source
from planish.ir.dtypes import DType

_SOURCES_PER_WORKER = 3
"""A worker takes about as long to start as this many take to compile."""
_MOST_WORKERS = 32
_DESCRIPTOR = re.compile(r"(?:add\.s64|or\.b64)\s+%rd\d+, (%rd\d+), (-?\d{19});")
_redirecting = threading.Lock()


def define(source: Source, libraries: Mapping[str, Any]) -> Callable[..., None]:
    """Return the Python function, with its text where Triton looks for it."""
    filename = f"planish_{key_of(source.text)}.py"
    linecache.cache[filename] = len(source.text), None, source.text.splitlines(True), filename
    namespace: dict[str, Any] = {"__name__": "planish_kernel", "tl": tl, **libraries}
    exec(compile(source.text, filename, "exec"), namespace)
    function: Callable[..., None] = namespace["kernel"]
    return function


def compiled(source: Source, target: Target) -> Any:
    """Return Triton's compiled kernel. This needs no GPU."""
    function = JITFunction(define(source, {"libdevice": libdevice, "lanes": lanes, "cuda": cuda}))
    types = ["*" + _abbreviated(dtype) for dtype in source.pointers]
    types += map(_abbreviated, source.sizes)
    types += [f"tensordesc<{_abbreviated(dtype)}{list(block)}>" for dtype, block in source.blocks]
    # Every pointer is aligned but the last, the fault word. Nothing is said of sizes.
    aligned = {(slot,): [["tt.divisibility", 16]] for slot in range(len(source.pointers) - 1)}
    code = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), attrs=aligned)
    options = {
        "num_warps": source.warps,
        "launch_pdl": target.overlaps_launches,
        "enable_reflect_ftz": False,
        # Fused into x*scale - max(x*scale), a multiplication would keep its rounding error.
        "enable_fp_fusion": False,
        "sanitize_overflow": False,
    }
    gpu = GPUTarget(target.backend, target.arch, target.warp_size)
    for stages in range(source.stages, 0, -1):
        options["num_stages"] = stages
        kernel = triton.compile(code, gpu, options)
        if kernel.metadata.shared <= target.shared_bytes:
            break
    if misleads_ptxas(kernel.asm.get("ptx", "")):
        return triton.compile(code, gpu, options | {"ptx_options": "--opt-level 0"})
    return kernel


def misleads_ptxas(ptx: str) -> bool:
    """Tell whether one shared address is in wgmma descriptors of two different swizzles.

    The optimiser of ptxas 12.8 then makes the later descriptor from a register that it never set.
    """
    swizzles = {(base, int(bits) >> 62) for base, bits in _DESCRIPTOR.findall(ptx)}
    return len(swizzles) > len({base for base, _ in swizzles})


def _abbreviated(dtype: DType) -> str:
    if dtype is DType.bfloat16:
        return "bf16"
    return {"float": "fp", "int": "i", "uint": "u"}[dtype.kind] + str(dtype.bits)


def compile_all(sources: Sequence[Source], target: Target, load: Callable[[Any], Any]) -> list[Any]:
    """Return `load` of each compiled kernel.

    Triton holds the GIL for much of a compile, so processes do the work if there is enough.
    """
    seen = Cache("gpu")
    keys = {source: key_of(triton.__version__, repr(target), repr(source)) for source in sources}
    missing = sorted((s for s in sources if seen.get(keys[s]) is None), key=lambda s: len(s.text))
    cores = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    workers = min(cores, len(missing) // _SOURCES_PER_WORKER)
    with _our_cache(), ThreadPoolExecutor(cores) as pool:
        if workers > 2:
            shares = [missing[start::workers] for start in range(workers)]
            list(pool.map(partial(_compile_elsewhere, target), shares))
        kernels = list(pool.map(partial(compiled, target=target), sources))
        # Triton 3.6 builds a C module for each signature, all of one name. Threads that load two
        # at once get them mixed up, so threads only build them, and the real loads take turns.
        launcher = triton.runtime.driver.active.launcher_cls
        unlike = {
            (len(s.pointers), s.sizes, s.blocks): k for s, k in zip(sources, kernels, strict=True)
        }
        list(pool.map(lambda kernel: launcher(kernel.src, kernel.metadata), unlike.values()))
        loaded = [*map(load, kernels)]
    for source in missing:
        seen.put(keys[source], b"")
    return loaded


def _compile_elsewhere(target: Target, sources: Sequence[Source]) -> None:
    """If the worker fails, the caller compiles what is left, and so gets the error itself."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TRITON_CACHE_DIR": triton.knobs.cache.dir,
    }
    with contextlib.suppress(OSError):
        command = [sys.executable, "-P", "-m", __name__]
        job = pickle.dumps((sources, target))
        subprocess.run(command, input=job, env=environment, capture_output=True)


@contextlib.contextmanager
def _our_cache() -> Iterator[None]:
    folder = cache_folder() / "triton"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        folder = Path(_temporary_folder().name)
    with _redirecting, triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(folder)
        yield


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="planish-")


def _work() -> None:
    sources, target = pickle.load(sys.stdin.buffer)
    for source in sources:
        compiled(source, target)


if __name__ == "__main__":
    _work()
