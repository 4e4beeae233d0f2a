"""Describes a kernel's loads as strided tensors, where they are that simple."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from planish.backends.gpu.codegen.emitter import bare_load, is_size
from planish.backends.kernel import Kernel, offset_of
from planish.executable.gpu.libraries import View
from planish.ir import dims
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Expr
from planish.ir.terms import substitute

Axis = Sequence[Index]
"""The indices that count through one axis of a view, outermost first."""

HALVES = (DType.float16, DType.bfloat16)


def view_of(kernel: Kernel, x: Expr, dtype: DType, axes: Sequence[Axis]) -> View | None:
    """Return None unless `x` is an unmasked element, stored as `dtype`."""
    load = bare_load(x, dtype)
    if load is None or load.mask is not TRUE or (form := strided(offset_of(load), axes)) is None:
        return None
    start, *strides = form
    shape = tuple(map(dims.extent_of, axes))
    return View(kernel.buffers.index(load.value), dtype, start, shape, tuple(strides))


def with_index_split(kernel: Kernel, index: Dim, count: Dim) -> Kernel | None:
    """Make indices of the quotient and the remainder of one of a kernel's, if it divides evenly."""
    if not (isinstance(index, Index) and index in kernel.indices and isinstance(count, int)):
        return None
    if dims.mod(index.extent, count) != 0:
        return None
    high, low = Index(-5, index.extent // count), Index(-6, count)
    at, spread = kernel.indices.index(index), {index: high * count + low}
    indices = (*kernel.indices[:at], high, low, *kernel.indices[at + 1 :])
    target, body = substitute(kernel.target, spread), substitute(kernel.body, spread)
    return replace(kernel, indices=indices, target=target, body=body)


def strided(offset: Dim, axes: Sequence[Axis]) -> list[Dim] | None:
    """Return the start and then each axis's stride, if the offset is no more than that."""
    offset = dims.recombine(offset)
    form = [substitute(offset, {index: 0 for axis in axes for index in axis})]
    for axis in axes:
        steps = [(index, dims.stride_along(offset, index)) for index in axis]
        known = [(index, step) for index, step in steps if step is not None]
        if known != steps or any(a != b * i.extent for (_, a), (i, b) in pairwise(known)):
            return None
        form.append(known[-1][1] if known else 0)
    are_sizes = all(isinstance(x, int) or is_size(x) for x in form)
    return form if are_sizes else None
