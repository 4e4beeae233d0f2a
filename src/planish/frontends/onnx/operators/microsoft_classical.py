"""Decoders of the com.microsoft operators that converters and PyTorch's exporter write."""

from __future__ import annotations

from collections.abc import Sequence

from planish.errors import ModelError
from planish.frontends.onnx.operators.microsoft_fused import microsoft
from planish.frontends.onnx.operators.padding import trilu
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice
from planish.ops.classical import estimators, hashing
from planish.ops.core import parts, strings
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.elimination import inverse

microsoft("Trilu")(trilu)
microsoft("Inverse")(inverse)


@microsoft("UnfoldTensor")
def unfold(x: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    if min(size, step) < 1:
        raise ModelError("size and step must be positive")
    return parts.frames(x, dim, size, step)


@microsoft("CDist")
def distances(a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    takes_root = choice("metric", metric, {"sqeuclidean": False, "euclidean": True})
    squares = estimators.squared_distances(a, b)
    return pointwise(lambda x: expr.apply(Op.sqrt, x), squares) if takes_root else squares


@microsoft("MurmurHash3", strings=True)
def murmur_hash(x: Tensor, *, positive: int = 1, seed: int = 0) -> Tensor:
    return cast(hashing.murmur3(x, seed % (1 << 32)), DType.uint32 if positive else DType.int32)


@microsoft("Tokenizer", strings=True)
def tokenizer(
    x: Tensor,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Tensor:
    if bool(separators) == bool(tokenexp) or mincharnum < 1:
        raise ModelError("it needs either separators or tokenexp, and a positive mincharnum")
    if tokenexp == "." or list(separators) == [""]:
        separators, tokenexp = (), "(?s)."
    return strings.tokenize(x, tokenexp, separators, mincharnum, pad_value, mark=bool(mark))
