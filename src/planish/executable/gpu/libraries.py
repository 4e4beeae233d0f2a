"""Calls to NVIDIA's libraries, cuBLASLt and cuDNN, that a candidate may make."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from planish.ir import dims
from planish.ir.dims import Dim, Shape
from planish.ir.dtypes import DType


@dataclass(frozen=True)
class View:
    """A strided tensor in one of a kernel's buffers or, in the slot after them, in scratch."""

    slot: int
    dtype: DType
    start: Dim
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class LibraryCall:
    name: ClassVar[str]
    out: View
    """Its elements are dense, but for a matmul's."""

    def at(self, sizes: Any) -> Self:
        """Return the call with numbers for its sizes."""

        def known(view: View) -> View:
            shape, strides = (
                [dims.evaluate(n, sizes) for n in x] for x in (view.shape, view.strides)
            )
            start = dims.evaluate(view.start, sizes)
            return View(view.slot, view.dtype, start, tuple(shape), tuple(strides))

        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        views: dict[str, Any] = {k: known(x) for k, x in parts.items() if isinstance(x, View)}
        return replace(self, **views)


@dataclass(frozen=True)
class Matmul(LibraryCall):
    """`left @ right * scale + bias + addend`, for each item of a batch, and then maybe a GELU."""

    name = "cuBLASLt matmul"
    left: View
    right: View
    scale: float = 1
    row_scales: View | None = None
    column_scales: View | None = None
    """float8 operands have both."""
    tf32: bool = False
    bias: View | None = None
    addend: View | None = None
    gelu: bool = False
    """In its form with tanh."""
    rank: int = 0
    """Which of the kernels that the library suggests to take, from 0."""


@dataclass(frozen=True)
class Convolution(LibraryCall):
    """The views have PyTorch's axes, and channels last in memory."""

    name = "cuDNN convolution"
    image: View
    filters: View
    padding: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class Attention(LibraryCall):
    """The views are [batch, heads, tokens, width]. Several query heads may share a key head."""

    name = "cuDNN attention"
    query: View
    key: View
    value: View
    scale: float
    causal: bool
