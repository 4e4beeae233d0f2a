"""Compiles a draft without copying its weights."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from planish.frontends.files import Files
from planish.frontends.onnx.model import Model, Reader
from planish.frontends.onnx.source import OnnxSource
from planish.frontends.onnx.tensors import TensorReader
from planish.ir.dtypes import Array
from planish.jit.compiler import compile_source
from planish.jit.program import Program
from planish.quantization.onnx.draft import Draft
from planish.runtime.device import Device


class _Weights(TensorReader):
    """A tensor with no type stands for the draft's array of that name."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(Files(None), memoryview(b""))
        self._arrays = draft.weights

    def dense(self, tensor: TensorProto) -> Array:
        if tensor.data_type:
            return super().dense(tensor)
        return np.asarray(self._arrays[tensor.name], order="C")


def compile_draft(draft: Draft, device: Device) -> Program:
    proto = draft.finished(lambda name, _: TensorProto(name=name))
    reader = Reader(_Weights(draft))
    opsets = {each.domain: each.version for each in proto.opset_import}
    functions = {
        (f.domain, f.name, f.overload): reader.function(f, opsets) for f in proto.functions
    }
    model = Model(reader.graph(proto.graph), opsets, functions, Files(None), {})
    return compile_source(OnnxSource(model, {}, None), device)
