"""Launches matmuls in the cuBLASLt that PyTorch has loaded.

PyTorch's own functions will not do. They take TF32 and 16-bit sums from global switches, and their
workspace, which a captured graph goes on using, is freed when any other graph is.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch

from planish.executable.gpu.candidates import ALIGNMENT
from planish.executable.gpu.libraries import Matmul
from planish.ir.dtypes import DType
from planish.system.host import host

# The numbers are those of cublasLt.h.
_TYPES = {DType.float32: 0, DType.float16: 2, DType.bfloat16: 14, DType.float8_e4m3fn: 28}
_COMPUTE_32F, _COMPUTE_TF32 = 68, 77
_TRANSA, _TRANSB, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_A_SCALE_POINTER, _B_SCALE_POINTER, _SCALE_MODES, _SCALE_BY_VECTOR = 17, 18, (31, 32), 3
_EPILOGUE_DEFAULT, _EPILOGUE_BIAS, _EPILOGUE_GELU = 1, 4, 32
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _MIN_ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCTION_IN_COMPUTE_TYPE = 2

_MOST_WORKSPACE_BYTES = 32 << 20


class _Suggestion(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int32),
        ("reserved", c_int32 * 5),
    )


@cache
def _library() -> Any:
    try:
        return ctypes.CDLL(host.CUBLAS_LT.format(torch.version.cuda.partition(".")[0]))
    except OSError as error:
        raise RuntimeError(error) from None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cublasLt{name} failed with status {status}")


@cache
def _handle(_place: Any) -> c_void_p:
    _call("Create", byref(handle := c_void_p()))
    return handle


class _Object:
    """One of the library's descriptions."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", self._as_parameter_)

    def __setitem__(self, attribute: int, value: Any) -> None:
        size = c_size_t(ctypes.sizeof(value))
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), size)


def _layout(view: Any) -> tuple[_Object, bool]:
    """The library's matrices are column-major, so it sees a row-major one transposed.

    The flag tells that it does not.
    """
    (items, rows, columns), (step, down, along) = view.shape, view.strides
    height, width, lead = (columns, rows, down) if along == 1 else (rows, columns, along)
    lead = lead if width > 1 else height
    if lead < height or step < 0:
        raise RuntimeError("the rows of a matrix overlap")
    sizes = c_uint64(height), c_uint64(width), c_int64(lead)
    layout = _Object("MatrixLayout", _TYPES[view.dtype], *sizes)
    if items > 1:
        layout[_BATCH_COUNT], layout[_BATCH_STRIDE] = c_int32(items), c_int64(step)
    return layout, along != 1


class MatmulStep:
    """Computes the transpose, `right.T @ left.T`. Raises RuntimeError if the library cannot."""

    def __init__(self, call: Matmul, place: Any) -> None:
        self._call, self._place = call, place
        self._views: list[Any] = [call.right, call.left, call.addend or call.out, call.out]
        self._layouts, flags = zip(*map(_layout, self._views), strict=True)
        vectors = (
            (_BIAS_POINTER, call.bias),
            (_A_SCALE_POINTER, call.column_scales),
            (_B_SCALE_POINTER, call.row_scales),
        )
        self._vectors: dict[int, Any] = {attribute: view for attribute, view in vectors if view}
        views = *self._views, *self._vectors.values()
        if any(view.start * view.dtype.itemsize % ALIGNMENT for view in views):
            raise RuntimeError("an operand is not aligned")
        compute = _COMPUTE_TF32 if call.tf32 else _COMPUTE_32F
        self._operation = operation = _Object("MatmulDesc", compute, _TYPES[DType.float32])
        operation[_TRANSA], operation[_TRANSB] = map(c_int32, flags[:2])
        epilogue = _EPILOGUE_BIAS * bool(call.bias) + _EPILOGUE_GELU * call.gelu
        operation[_EPILOGUE] = c_int32(epilogue or _EPILOGUE_DEFAULT)
        for attribute in _SCALE_MODES if call.row_scales else ():
            operation[attribute] = c_int32(_SCALE_BY_VECTOR)
        for attribute in self._vectors:
            operation[attribute] = c_void_p(ALIGNMENT)  # Only its alignment counts so far.
        limits = _Object("MatmulPreference")
        limits[_MAX_WORKSPACE] = c_uint64(_MOST_WORKSPACE_BYTES)
        limits[_REDUCTION_SCHEMES] = c_int32(_REDUCTION_IN_COMPUTE_TYPE)
        for attribute in _MIN_ALIGNMENTS:
            limits[attribute] = c_int32(ALIGNMENT)
        found, count = (_Suggestion * (call.rank + 1))(), c_int32()
        with torch.cuda.device(place):
            problem = _handle(place), operation, *self._layouts, limits
            _call("MatmulAlgoGetHeuristic", *problem, len(found), found, byref(count))
        self._kernel = found[call.rank]
        if count.value <= call.rank or self._kernel.status:
            raise RuntimeError("cuBLASLt suggests no such kernel")

    def __call__(self, tensors: Sequence[Any]) -> None:
        def address(view: Any) -> c_void_p:
            return c_void_p(tensors[view.slot].data_ptr() + view.start * view.dtype.itemsize)

        call, count = self._call, self._kernel.workspace_bytes
        for attribute, view in self._vectors.items():
            self._operation[attribute] = address(view)
        a, b, c, d = zip(map(address, self._views), self._layouts, strict=True)
        alpha, beta = byref(c_float(call.scale)), byref(c_float(bool(call.addend)))
        workspace = torch.empty(count, dtype=torch.uint8, device=self._place)
        stream = c_void_p(torch.cuda.current_stream(self._place).cuda_stream)
        how = byref(self._kernel), c_void_p(workspace.data_ptr()), c_size_t(count), stream
        with torch.cuda.device(self._place):
            operands = alpha, *a, *b, beta, *c, *d
            _call("Matmul", _handle(self._place), self._operation, *operands, *how)
