"""ONNX's element types."""

from __future__ import annotations

import onnx

from planish.errors import ModelError
from planish.ir.dtypes import DType


def dtype_of(element_type: int) -> DType:
    try:
        return DType.of(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise ModelError(f"element type {element_type} is not supported") from None
