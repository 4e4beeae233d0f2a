"""Compiles generated source with Triton, in parallel, to images: bytes that can be stored.

Run as a program, it is a worker: it compiles the sources that it is sent, on every core.
"""

from __future__ import annotations

import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import cuda, libdevice
from triton.runtime import JITFunction
from triton.runtime.cache import triton_key

from planish.backends.gpu.codegen import lanes
from planish.backends.gpu.codegen.conversions import FLOAT8_NAMES
from planish.executable.gpu.candidates import TritonSource
from planish.executable.gpu.target import Target
from planish.ir.dtypes import DType
from planish.runtime.gpu.triton_cache import triton_cache
from planish.system.cache import key_of
from planish.system.cores import usable_cores

_SOURCES_PER_WORKER = 3
"""A worker takes about as long to start as this many take to compile."""
_MOST_WORKERS = 32
_DESCRIPTOR = re.compile(r"(?:add\.s64|or\.b64)\s+%rd\d+, (%rd\d+), (-?\d{19});")
_MODULES = {"tl": tl, "libdevice": libdevice, "lanes": lanes, "cuda": cuda}


def _described(source: TritonSource) -> Any:
    function = JITFunction(source.function(_MODULES))
    types = ["*" + _abbreviated(dtype) for dtype in source.pointers]
    types += map(_abbreviated, source.sizes)
    types += [f"tensordesc<{_abbreviated(dtype)}{list(block)}>" for dtype, block in source.blocks]
    # Every pointer is aligned but the last, the fault word. Nothing is said of sizes.
    aligned = {(slot,): [["tt.divisibility", 16]] for slot in range(len(source.pointers) - 1)}
    return ASTSource(function, dict(zip(function.arg_names, types, strict=True)), attrs=aligned)


def compiled(source: TritonSource, target: Target) -> Any:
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
    return _mixes_swizzles(ptx) or _chains_a_negation(ptx)


def _chains_a_negation(ptx: str) -> bool:
    """Tell whether a negated integer may end up in a minimum or a maximum of three.

    ptxas 12.8 and 12.9 make one instruction of that from sm_90 on, and drop the negation.
    """
    negated = set(re.findall(r"neg\.s32\s+(%r\d+)", ptx))
    found = re.findall(r"(m(?:in|ax)\.[su]32)\s+(%r\d+), (\S+), (\S+);", ptx)
    used = {(name, operand) for name, _, *operands in found for operand in operands}
    return any(
        not negated.isdisjoint((a, b)) and (a[0] == b[0] == "%" or (name, result) in used)
        for name, result, a, b in found
    )


def _mixes_swizzles(ptx: str) -> bool:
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


def image_key(source: TritonSource, target: Target) -> str:
    return key_of(_toolchain(), repr(target), repr(source))


@cache
def _toolchain() -> str:
    texts = (Path(str(name)).read_text() for name in (__file__, lanes.__file__))
    return key_of(triton.__version__, *texts)


def compile_all(sources: Sequence[TritonSource], target: Target) -> list[bytes]:
    """Triton holds the GIL for much of a compile, so processes do the work if there is enough."""
    if not sources:
        return []
    with tempfile.TemporaryDirectory(prefix="planish-") as folder, triton_cache(folder):
        is_much = min(_cores(), len(sources) // _SOURCES_PER_WORKER) > 1
        if is_much and (images := _compile_elsewhere(sources, target, folder)):
            return images
        with ThreadPoolExecutor(_cores()) as pool:
            return [*pool.map(partial(_image, target=target), sources)]


def _image(source: TritonSource, target: Target) -> bytes:
    kernel = compiled(source, target)
    [metadata] = (path for name, path in kernel.metadata_group.items() if name.endswith(".json"))
    facts = json.loads(Path(metadata).read_bytes()) | {"parameters": kernel.src.signature}
    return b"\0".join([json.dumps(facts).encode(), kernel.kernel])


def _compile_elsewhere(sources: Sequence[TritonSource], target: Target, folder: str) -> list[bytes]:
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


def _cores() -> int:
    return min(usable_cores(), _MOST_WORKERS)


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
