"""Compiles generated source with Triton, in parallel, to images: bytes that can be stored.

Run as a program, it is a worker: it compiles the sources that it is sent, on every core.
"""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.language.extra import cuda, libdevice
from triton.runtime import JITFunction
from triton.runtime.cache import triton_key

from planish.backends.gpu.codegen import lanes
from planish.backends.gpu.codegen.conversions import FLOAT8_NAMES
from planish.executable.gpu.candidates import Source
from planish.executable.gpu.target import Target
from planish.ir.dtypes import DType
from planish.system.cache import cache_folder, key_of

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


def _described(source: Source) -> Any:
    function = JITFunction(define(source, {"libdevice": libdevice, "lanes": lanes, "cuda": cuda}))
    types = ["*" + _abbreviated(dtype) for dtype in source.pointers]
    types += map(_abbreviated, source.sizes)
    types += [f"tensordesc<{_abbreviated(dtype)}{list(block)}>" for dtype, block in source.blocks]
    # Every pointer is aligned but the last, the fault word. Nothing is said of sizes.
    aligned = {(slot,): [["tt.divisibility", 16]] for slot in range(len(source.pointers) - 1)}
    return ASTSource(function, dict(zip(function.arg_names, types, strict=True)), attrs=aligned)


def compiled(source: Source, target: Target) -> Any:
    """Return Triton's compiled kernel. This needs no GPU."""
    code = _described(source)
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
    if dtype in FLOAT8_NAMES:
        return f"fp8{FLOAT8_NAMES[dtype]}"
    return {"float": "fp", "int": "i", "uint": "u"}[dtype.kind] + str(dtype.bits)


def image_key(source: Source, target: Target) -> str:
    return key_of(_toolchain(), repr(target), repr(replace(source, alone=False)))


@cache
def _toolchain() -> str:
    texts = (Path(str(name)).read_text() for name in (__file__, lanes.__file__))
    return key_of(triton.__version__, *texts)


def compile_all(sources: Sequence[Source], target: Target) -> list[bytes]:
    """Triton holds the GIL for much of a compile, so processes do the work if there is enough."""
    if not sources:
        return []
    with tempfile.TemporaryDirectory(prefix="planish-") as folder, _triton_cache(folder):
        is_much = min(_cores(), len(sources) // _SOURCES_PER_WORKER) > 1
        if is_much and (images := _compile_elsewhere(sources, target, folder)):
            return images
        with ThreadPoolExecutor(_cores()) as pool:
            return [*pool.map(partial(_image, target=target), sources)]


def _image(source: Source, target: Target) -> bytes:
    """Triton's metadata, which is JSON, then a zero and the machine code."""
    kernel = compiled(source, target)
    [metadata] = (path for name, path in kernel.metadata_group.items() if name.endswith(".json"))
    return b"\0".join([Path(metadata).read_bytes(), kernel.kernel])


def _compile_elsewhere(sources: Sequence[Source], target: Target, folder: str) -> list[bytes]:
    """If the worker fails, the caller compiles, and so gets the error itself."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": folder}
    answer = Path(folder, "images")
    try:
        command = [sys.executable, "-P", "-m", __name__, str(answer)]
        job = pickle.dumps((sources, target))
        subprocess.run(command, input=job, env=environment, capture_output=True, check=True)
        images: list[bytes] = pickle.loads(answer.read_bytes())
    except (OSError, subprocess.CalledProcessError):
        return []
    return images


def opened(source: Source, image: bytes, target: Target) -> Any:
    """Return Triton's compiled kernel, which it can make only of files. This needs no GPU."""
    names = "kernel.json", "kernel.cubin" if target.backend == "cuda" else "kernel.hsaco"
    text, code = image.split(b"\0", 1)
    metadata = json.loads(text)
    if source.alone:
        metadata["shared"] = max(metadata["shared"], target.shared_bytes // 2 + 1024)
    with tempfile.TemporaryDirectory(prefix="planish-") as folder:
        for name, content in zip(names, (json.dumps(metadata).encode(), code), strict=True):
            Path(folder, name).write_bytes(content)
        files = {name: f"{folder}/{name}" for name in names}
        return CompiledKernel(_described(source), files, image_key(source, target))


def build_launchers(kernels: Sequence[Any]) -> None:
    """Triton 3.6 builds a C module for each signature, all of one name.

    Threads that load two at once get them mixed up, so these are only for its cache.
    """
    launcher = triton.runtime.driver.active.launcher_cls
    unlike = {tuple(map(_as_in_c, k.src.signature.values())): k for k in kernels}
    with ThreadPoolExecutor(_cores()) as pool:
        list(pool.map(lambda kernel: launcher(kernel.src, kernel.metadata), unlike.values()))


def _as_in_c(parameter: str) -> str:
    return "*" if parameter.startswith("*") else parameter.partition("<")[0]


@contextlib.contextmanager
def our_cache() -> Iterator[None]:
    """Have Triton keep the C modules that it builds with planish's cache."""
    folder = cache_folder() / "triton"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _triton_cache(str(folder) if os.access(folder, os.W_OK) else _temporary_folder().name):
        yield


@contextlib.contextmanager
def _triton_cache(folder: str) -> Iterator[None]:
    with _redirecting, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        yield


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="planish-")


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def _work() -> None:
    sources, target = pickle.load(sys.stdin.buffer)
    triton_key()  # It hashes all of Triton, which each fork would otherwise do again.
    longest_first = sorted(sources, key=lambda source: -len(source.text))
    with ProcessPoolExecutor(min(_cores(), len(sources)), get_context("fork")) as pool:
        images = pool.map(partial(_image, target=target), longest_first)
        done = dict(zip(longest_first, images, strict=True))
    Path(sys.argv[1]).write_bytes(pickle.dumps([done[source] for source in sources]))


if __name__ == "__main__":
    _work()
