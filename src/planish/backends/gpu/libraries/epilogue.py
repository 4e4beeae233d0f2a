"""Where a library call writes its result, and the generated kernel that finishes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.libraries.views import Axis, strided
from planish.backends.gpu.offsets import narrow_guards
from planish.backends.gpu.schedules import rows
from planish.backends.kernel import Kernel, encoded, offset_of
from planish.executable.gpu.candidates import Candidate, Routine
from planish.executable.gpu.libraries import LibraryCall, View
from planish.ir import dims, row_major
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Check, Expr, Fault, Load, Value
from planish.ir.terms import rewrite, substitute, walk
from planish.numerics import narrow

LEAST_WORK = 1 << 29
"""Multiplications. With fewer, our kernels win by overlapping with their neighbours."""
LEAST_DYNAMIC_WORK = 1 << 33
"""Where sizes vary, it takes this many to pay for autotuning again."""


HALF = Index(-7, 2)
"""Which of a gate's two parts it is."""


def least_work(kernel: Kernel) -> int:
    return LEAST_DYNAMIC_WORK if kernel.symbols else LEAST_WORK


def may_round(kernel: Kernel, dtype: DType) -> bool:
    """Tell whether a sum may be rounded to 16 bits before the epilogue, as the model's own is.

    It may not where `precision=` narrowed the operands, for then it could overflow unseen.
    """
    checks = (term for term in walk(kernel.body) if isinstance(term, Check))
    is_narrowed = any(check.fault is Fault.overflow for check in checks)
    return kernel.target.value.dtype is narrow.storage(dtype) and not is_narrowed


class Epilogue:
    """A library call computes `parts` of a kernel's body, densely in the `order` of these indices.

    A part that is the whole body goes straight to the output, if that has the same layout or, with
    `any_strides`, is rows of any strides along those axes.
    """

    def __init__(
        self,
        job: KernelJob,
        parts: Sequence[Expr],
        order: Sequence[Index],
        dtype: DType,
        any_strides: Sequence[Axis] = (),
    ) -> None:
        self._job, self._parts, self._dtype = job, parts, dtype
        self._offset = row_major.flatten(order, [index.extent for index in order])
        self._size, target = dims.extent_of(order), job.kernel.target
        is_whole = encoded(parts[0], dtype) is job.kernel.body and target.mask is TRUE
        is_whole = is_whole and target.value.dtype is narrow.storage(dtype)
        if is_whole and any_strides and (strided(offset_of(target), any_strides) or [0])[-1] == 1:
            self._offset = offset_of(target)
        self.is_needed = not (is_whole and offset_of(target) == self._offset)

    def out(self, axes: Sequence[Axis]) -> View:
        form = strided(self._offset, axes)
        assert form is not None
        slot = len(self._job.kernel.buffers) if self.is_needed else 0
        return View(slot, self._dtype, form[0], tuple(map(dims.extent_of, axes)), tuple(form[1:]))

    def after(self, call: LibraryCall, *guards: Dim) -> Candidate:
        if not self.is_needed:
            return Candidate((), guards=guards, call=call)
        routines, narrow_offsets = self._routines
        return Candidate(
            routines,
            scratch_bytes=self._size * self._dtype.itemsize,
            guards=(*guards, *narrow_offsets),
            call=call,
        )

    @cached_property
    def _routines(self) -> tuple[tuple[Routine, ...], tuple[Dim, ...]]:
        kernel, dtype = self._job.kernel, self._dtype
        scratch = Value(
            narrow.storage(dtype), kernel.buffers[0].shape, f"buffer{len(kernel.buffers)}"
        )
        results: dict[object, Expr] = {
            part: narrow.decode(Load(scratch, (substitute(self._offset, {HALF: n}),), TRUE), dtype)
            for n, part in enumerate(self._parts)
        }
        body = rewrite(kernel.body, lambda term, _: results.get(term))
        rest = replace(kernel, body=body, buffers=(*kernel.buffers, scratch))
        first, *_ = rows.candidates(replace(self._job, kernel=rest))
        assert first.scratch_bytes == 0
        return first.routines, () if self._job.wide else narrow_guards(rest)
