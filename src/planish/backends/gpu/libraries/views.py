"""Describes a kernel's loads as strided tensors, where they are that simple."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from planish.backends.gpu.codegen.emitter import bare_load, is_size
from planish.backends.kernel import Kernel, offset_of
from planish.executable.gpu.libraries import View
from planish.ir import dims
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Expr
from planish.ir.terms import substitute, walk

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


def with_index_split(kernel: Kernel, x: Expr) -> Kernel:
    """Where `x` has `index // n`, make the quotient and the remainder indices of the kernel."""
    for index, count in (term.children for term in walk(x) if isinstance(term, dims.FloorDiv)):
        is_own = isinstance(index, Index) and index in kernel.indices
        if is_own and isinstance(count, int) and dims.mod(index.extent, count) == 0:
            return kernel.split(index, Index(-5, index.extent // count), Index(-6, count))
    return kernel


def is_even(offset: Dim, axis: Axis) -> bool:
    """Tell whether each of an axis's indices steps over all of the next one."""
    steps = [(index, dims.stride_along(offset, index)) for index in axis]
    return all(b is not None and a == b * i.extent for (_, a), (i, b) in pairwise(steps))


def strided(offset: Dim, axes: Sequence[Axis]) -> list[Dim] | None:
    """Return the start and then each axis's stride, if the offset is no more than that."""
    offset = dims.recombine(offset)
    form = [substitute(offset, {index: 0 for axis in axes for index in axis})]
    for axis in axes:
        stride = dims.stride_along(offset, axis[-1]) if axis else 0
        if stride is None or not is_even(offset, axis):
            return None
        form.append(stride)
    are_sizes = all(isinstance(x, int) or is_size(x) for x in form)
    return form if are_sizes else None
