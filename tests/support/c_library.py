"""Calls a C library that planish wrote, as a C program would."""

import ctypes
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_int64, c_uint32, c_uint64, c_void_p

import numpy as np
from support.onnx_text import parse

from planish.export.dlpack import data_type
from planish.export.library import write_library
from planish.frontends import read
from planish.ir.dtypes import DType

SUFFIX = ".dll" if sys.platform == "win32" else ".so"
WEIGHT = np.random.default_rng(0).integers(-3, 4, (4, 512)).astype(np.float32)
LAYER = parse(
    "g (float[n,4] x) => (float[n,512] y) { h = MatMul(x, w) y = Relu(h) }", w=WEIGHT
).SerializeToString()
CONTROL = parse(
    """g (float[n,4] x, int64[k] at) => (float[?,?,4] stack, float[?,4] grown, int64[2,?] found,
                                         float[n,4] same, float[?,4] chosen, float[k,4] picked) {
        yes = Constant <value = bool {1}> ()
        limit = Constant <value = int64 {40}> ()
        picked = Gather(x, at)
        found = NonZero(x)
        same = Identity(x)
        grown, stack = Loop(limit, yes, picked) <body = b (int64 i, bool go, float[?,4] rows)
                => (bool again, float[?,4] more, float[?,4] item) {
            step = Cast <to = 1> (i)
            item = Add(picked, step)
            more = Concat <axis = 0> (rows, item)
            last = Constant <value = int64 {20}> ()
            again = Less(i, last)
        }>
        total = ReduceSum <keepdims = 0> (x)
        zero = Constant <value = float {0}> ()
        positive = Greater(total, zero)
        chosen = If(positive) <
            then_branch = t () => (float[?,4] a) { a = Sin(x) },
            else_branch = e () => (float[?,4] b) { b = Identity(grown) }>
    }"""
).SerializeToString()
_DTYPES = {data_type(dtype): dtype for dtype in DType if dtype is not DType.string}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("dtype", c_uint32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Managed(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, c_void_p)),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


class CallError(Exception):
    """Its arguments are the result and the message."""


def described(x):
    shape = (c_int64 * x.ndim)(*x.shape)
    strides = (c_int64 * x.ndim)(*(n // x.itemsize for n in x.strides))
    return DLTensor(x.ctypes.data, (1, 0), x.ndim, data_type(DType.of(x.dtype)), shape, strides)


class Library:
    def __init__(self, path, threads=1):
        self._library, self._name = ctypes.CDLL(str(path)), path.stem.removeprefix("lib")
        self.function("error").restype = c_char_p
        self.function("output").restype = c_void_p
        self._count = next(n for n in range(10_000) if not self.function("output")(n))
        self._program = c_void_p()
        self._check(self.function("open")(c_int(threads), byref(self._program)))

    def function(self, name):
        return getattr(self._library, f"{self._name}_{name}")

    def _check(self, result):
        if result:
            raise CallError(result, self.function("error")().decode())

    def run(self, *inputs):
        return [*map(_taken, self.call(*inputs))]

    def call(self, *inputs):
        tensors = [x if isinstance(x, DLTensor) else described(x) for x in inputs]
        outputs = (POINTER(Managed) * self._count)()
        given = (DLTensor * len(tensors))(*tensors)
        result = self.function("run")(self._program, given, outputs)
        assert not (result and any(outputs))
        self._check(result)
        return outputs

    def close(self):
        self.function("close")(self._program)


def _taken(output):
    tensor = output.contents.tensor
    x = np.empty(tensor.shape[: tensor.ndim], _DTYPES[tensor.dtype].numpy)
    ctypes.memmove(x.ctypes.data, tensor.data, x.nbytes)
    output.contents.deleter(output)
    return x


def written(path, model, *targets, example=None):
    write_library(path, read(model, None, None), targets, example)
    return path


def assert_identical(found, expected):
    assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]
    assert [x.tobytes() for x in found] == [x.tobytes() for x in expected]
