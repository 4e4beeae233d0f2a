"""Matmuls by cuBLASLt, which can also scale, add a bias and a residual, and apply a GELU."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from planish.backends.gpu.codegen.arithmetic import without_scale
from planish.backends.gpu.codegen.emitter import stand_in
from planish.backends.gpu.job import Job
from planish.backends.gpu.libraries.epilogue import Epilogue, least_work, may_round
from planish.backends.gpu.libraries.views import HALVES, Axis, view_of
from planish.backends.kernel import Kernel, by_falling_stride
from planish.executable.gpu.candidates import Candidate
from planish.executable.gpu.libraries import Matmul
from planish.ir import dims
from planish.ir.dtypes import DType
from planish.ir.expr import Apply, Expr
from planish.ir.reductions import Dot, reductions_in
from planish.ir.scalar import Op
from planish.ir.terms import swapped, walk
from planish.ops.nn.activations import gelu_tanh

_RANKS = 3
"""The library's first suggestion is often not its fastest."""
_FEWEST_ROWS = 64
_LEAST_DEPTH = 1024
"""With shorter sums, an epilogue's pass over memory costs more than the library can gain."""


def candidates(job: Job, anchor: Dot) -> list[Candidate]:
    kernel, dtype = job.kernel, anchor.precision
    dots = [x for x in reductions_in(kernel.body) if isinstance(x, Dot)]
    batch, rows, columns = anchor.roles(kernel.indices)
    work = dims.extent_of(kernel.indices) * anchor.extent * dtype.itemsize**2 // 4
    guards = work - least_work(kernel), dims.extent_of(rows) - _FEWEST_ROWS
    if dtype not in (*HALVES, DType.float32) or anchor.dtype is not DType.float32:
        return []
    if not columns or any(isinstance(guard, int) and guard < 0 for guard in guards):
        return []
    # Rows that are not evenly spaced, as those of a slice of each item, count as batch.
    for cut in range(len(rows)):
        axes = (*batch, *rows[:cut]), rows[cut:], columns
        if all(operands := [_operands(kernel, dot, *axes) for dot in dots]):
            break
    else:
        return []
    stored = dtype if may_round(kernel, dtype) else DType.float32
    parts, options = zip(*(_fused(kernel, dot, stored, axes) for dot in dots), strict=True)
    epilogue = Epilogue(job, parts, [*batch, *rows, *columns], stored)
    if epilogue.is_needed and dims.estimate(anchor.extent, _LEAST_DEPTH) < _LEAST_DEPTH:
        return []
    calls = [
        Matmul(epilogue.out(axes, n), *operands[n], **options[n]) for n in range(len(operands))
    ]
    ranks = range(1 if kernel.symbols else _RANKS)
    return [epilogue.after([replace(x, rank=rank) for x in calls], *guards) for rank in ranks]


def _operands(kernel: Kernel, dot: Dot, batch: Axis, rows: Axis, columns: Axis) -> list[Any]:
    """Return both views, or none. Each must be contiguous along one side."""
    depth = by_falling_stride(dot.over, dot.left)
    left = view_of(kernel, dot.left, dot.precision, [batch, rows, depth])
    right = view_of(kernel, dot.right, dot.precision, [batch, depth, columns])
    return [left, right] if all(x and 1 in x.strides[1:] for x in (left, right)) else []


def _fused(
    kernel: Kernel, dot: Dot, stored: DType, axes: tuple[Axis, ...]
) -> tuple[Expr, dict[str, Any]]:
    """Return as much of the body around `dot` as the library can compute, and how it does."""
    terms = [term for term in walk(kernel.body) if isinstance(term, Apply)]

    def holds_every_use(larger: Expr) -> bool:
        return dot not in reductions_in(swapped(kernel.body, larger, stand_in(dot.dtype)))

    def user_of(part: Expr) -> Apply | None:
        return next((x for x in terms if part in x.operands and holds_every_use(x)), None)

    part: Expr = dot
    options: dict[str, Any] = {}
    while (user := user_of(part)) is not None and without_scale(user)[0] is dot:
        part, options["scale"] = user, without_scale(user)[1]
    while (user := user_of(part)) is not None and user.op is Op.add:
        other = user.operands[user.operands[0] is part]
        bias = view_of(kernel, other, stored, axes[2:])
        name, view = ("bias", bias) if bias else ("addend", view_of(kernel, other, stored, axes))
        if view is None or name in options or view.strides[-1] != 1 or 0 in view.strides[1:]:
            break
        part, options[name] = user, view
    # The library's tanh is exact enough for bfloat16 alone.
    is_gelu = stored is DType.bfloat16 and gelu_tanh(part) in terms and "addend" not in options
    if is_gelu and holds_every_use(gelu_tanh(part)):
        return gelu_tanh(part), options | {"gelu": True}
    return part, options
