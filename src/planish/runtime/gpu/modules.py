"""Loads Triton's compiled images onto a GPU, launches them, and unloads those that are unused."""

from __future__ import annotations

import contextlib
import ctypes
import json
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from planish.errors import DeviceError
from planish.executable.gpu.candidates import Matrix, TritonSource
from planish.executable.gpu.target import Target
from planish.runtime.gpu.triton_cache import our_cache
from planish.system.cache import key_of
from planish.system.host import host

_launchers: set[object] = set()
"""The signatures whose launchers this process has built."""
_NO_HOOKS = None, None, None


class Module:
    """One image on the GPU. A CUDA graph that launches it must keep it alive."""

    def __init__(self, kernel: Any, place: Any, unused: list[Any]) -> None:
        self._kernel, self._number = kernel, place.index
        self._current_stream = triton.runtime.driver.active.get_current_stream
        with torch.cuda.device(place), our_cache():
            kernel[1, 1, 1]  # Loads it, which cannot be done during a capture.
        # It may still be running when it is collected, or a capture may be under way.
        weakref.finalize(self, unused.append, kernel)

    def __call__(self, programs: int, tensors: Sequence[Any], rest: Sequence[int | Matrix]) -> None:
        """Triton's `kernel[grid]` and a change of device would each take as long as the launch."""
        if torch.cuda.current_device() != self._number:
            with torch.cuda.device(self._number):
                return self(programs, tensors, rest)
        kernel, stream = self._kernel, self._current_stream(self._number)
        code = kernel.function, kernel.packed_metadata, *_NO_HOOKS
        others = [_descriptor(x, tensors) if isinstance(x, Matrix) else x for x in rest]
        kernel.run(programs, 1, 1, stream, *code, *map(torch.Tensor.data_ptr, tensors), *others)
        return None


def _descriptor(matrix: Matrix, tensors: Sequence[Any]) -> Any:
    base = tensors[matrix.slot].view(-1)[matrix.start :]
    shape, strides = [matrix.rows, matrix.columns], [matrix.stride, 1]
    return TensorDescriptor(base, shape, strides, list(matrix.block))


def opened(image: bytes, target: Target, *, alone: bool = False) -> Any:
    """Return Triton's compiled kernel, which it can make only of files. This needs no GPU."""
    names = "kernel.json", "kernel.cubin" if target.backend == "cuda" else "kernel.hsaco"
    text, code = image.split(b"\0", 1)
    metadata = json.loads(text)
    if metadata["shared"] > target.shared_bytes:
        needed = f"{metadata['shared']} bytes of shared memory"
        raise DeviceError(f"a kernel needs {needed}, and this GPU has {target.shared_bytes}")
    if alone:
        metadata["shared"] = max(metadata["shared"], target.shared_bytes // 2 + 1024)
    source = SimpleNamespace(signature=metadata.pop("parameters"))
    with tempfile.TemporaryDirectory(prefix="planish-") as folder:
        for name, content in zip(names, (json.dumps(metadata).encode(), code), strict=True):
            Path(folder, name).write_bytes(content)
        files = {name: f"{folder}/{name}" for name in names}
        return CompiledKernel(source, files, key_of(text.decode()))


def unload(kernel: Any) -> None:
    """Later releases of Triton do it when the kernel is collected."""
    if not hasattr(kernel, "__del__") and kernel.metadata.target.backend == "cuda":
        ctypes.CDLL(host.CUDA_DRIVER).cuModuleUnload(ctypes.c_void_p(kernel.module))


def build_launchers(images: Mapping[TritonSource, bytes], target: Target) -> None:
    """Triton 3.6 builds a C module for each signature, all of one name.

    Threads that load two at once get them mixed up, so these are only for its cache.
    """
    signatures = {(len(x.pointers), x.sizes, len(x.blocks)): image for x, image in images.items()}
    new = [image for signature, image in signatures.items() if signature not in _launchers]
    launcher = triton.runtime.driver.active.launcher_cls

    def build(image: bytes) -> None:
        with contextlib.suppress(DeviceError):
            kernel = opened(image, target)
            launcher(kernel.src, kernel.metadata)

    if new:
        with our_cache(), ThreadPoolExecutor() as pool:
            list(pool.map(build, new))
        _launchers.update(signatures)
